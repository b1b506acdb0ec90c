"""Spells a kernel's body as instructions for the generic kernels, a node at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ingot.backends.bytecode import kernel_table, terms
from ingot.backends.bytecode.custom_calls import call_custom, literal_bits
from ingot.backends.bytecode.emitter import Emitter
from ingot.backends.bytecode.kernel_table import Generic, MapLoop, RowLoop
from ingot.backends.bytecode.terms import (
    Instruction,
    KernelUse,
    Number,
    Pending,
    Stored,
    StridedLoops,
    Term,
)
from ingot.backends.c import hot_calls
from ingot.ir import access, indexing, layout, sizes
from ingot.ir.custom import Instance
from ingot.ir.dtypes import UNSIGNED, DType
from ingot.ir.functions import Combiner
from ingot.ir.graph import InvalidIRError, Node, Value
from ingot.ir.hot_ops import HotOp, Product
from ingot.ir.plan import Kernel, can_fail
from ingot.ir.primitives import (
    COPY,
    Argsort,
    Cast,
    Check,
    Concat,
    Elementwise,
    Full,
    Gather,
    Indexed,
    Iota,
    Pointwise,
    Reduce,
    Scan,
    Scatter,
    View,
)
from ingot.ir.quantized import Quantized
from ingot.ir.sizes import Shape, Size, Symbol
from ingot.ir.text import op_name


def spell_body(kernel: Kernel, objects: Mapping[int, Instance]) -> list[Instruction]:
    """`objects` has the parameters that are handles, by position."""
    return _Speller(kernel, objects).run()


class _Speller:
    def __init__(self, kernel: Kernel, objects: Mapping[int, Instance]) -> None:
        self.kernel, self.orders, body = kernel, kernel.orders, kernel.body
        operands = body.params + body.results
        self.emitter = Emitter([value.type for value in operands], body.nodes[0])
        self.places = {
            value: Stored(
                objects.get(at, at),
                value.dtype,
                layout.offset(value, indexing.axes(value.shape), self.orders),
            )
            for at, value in enumerate(operands)
        }
        self.held: dict[Value, Term] = {value: self.places[value] for value in body.params}
        # One result may replace a parameter that another is still to be computed from.
        self.writes_last = kernel.overwrites and len(body.results) > 1

    def run(self) -> list[Instruction]:
        body = self.kernel.body
        if node := self.kernel.custom_node:
            call_custom(self.emitter, node, [self.places[x] for x in node.inputs + node.outputs])
            return self.emitter.instructions
        for node in body.nodes:
            self.emitter.node = node
            self.held[node.output] = self._term(node, node.output)
            if node.output in body.results and not self.writes_last:
                self._deliver(node.output)
            elif node.output in body.results or can_fail(node):
                self.held[node.output] = self._own_copy(node.output)
        for result in body.results if self.writes_last else ():
            self._deliver(result)
        return self.emitter.instructions

    def _deliver(self, value: Value) -> None:
        if self.held[value] != self.places[value]:
            self._store(value, self.places[value])
            self.held[value] = self.places[value]

    def _own_copy(self, value: Value) -> Stored:
        if isinstance(term := terms.latest(self.held[value]), Pending) or not self.writes_last:
            return self._stored(value)
        copy = self.emitter.temporary(term.dtype, value.shape, self.orders[value])
        self._store(value, copy)
        return copy

    def _store(self, value: Value, target: Stored) -> None:
        self.emitter.store(self.held[value], target, value.shape, self.orders[value])

    def _stored(self, value: Value) -> Stored:
        found = self.emitter.stored(self.held[value], value.shape, self.orders[value])
        self.held[value] = found
        return found

    def _in_memory(self, value: Value) -> Stored:
        """Unlike `_stored`, it allows an address that strides cannot describe."""
        term = terms.latest(self.held[value])
        return term if isinstance(term, Stored) else self._stored(value)

    def _target(self, value: Value) -> Stored:
        if value in self.kernel.body.results and not self.writes_last:
            return self.places[value]
        return self.emitter.temporary(value.dtype, value.shape, self.orders[value])

    def _term(self, node: Node, value: Value) -> Term:
        match node.op:
            case Full(value=number):
                return Stored(Number(literal_bits(number, value.dtype)), value.dtype)
            case Iota(formula=formula):
                counted = self.emitter.computed(formula, value.shape, {})
                return self._cast(counted, value.shape, value.dtype)
            case View(index=index):
                source = self._in_memory(node.inputs[0])
                return _at(source, node.inputs[0].shape, index)
            case Elementwise() as op:
                return self._elementwise(op, node)
            case Concat(axis):
                return self._join(node, axis)
            case Reduce(combiner, axes):
                return self._reduce(node, combiner, axes)
            case Scan(combiner, axis):
                loop = KernelUse(RowLoop("scan", combiner, value.dtype), node)
                return self._along("fold", node, axis, loop)
            case Argsort(axis, keep):
                return self._along("argsort", node, axis, keep)
            case Gather() | Scatter() as op:
                return self._indexed(op, node)
            case HotOp() as op:
                return self._library(op, node)
        raise InvalidIRError(f"{node.op} has no generic form")

    def _cast(self, term: Term, shape: Shape, dtype: DType) -> Term:
        if term.dtype is dtype:
            return term
        return self.emitter.apply(MapLoop(Cast(dtype), term.dtype), shape, term)

    def _elementwise(self, op: Elementwise, node: Node) -> Term:
        first, dtype = node.inputs[0], node.inputs[-1].dtype
        if op == COPY or (not isinstance(op, Pointwise | Check) and node.output.dtype is dtype):
            return self.held[first]
        operands = (
            term if isinstance(term := terms.latest(self.held[x]), Pending) else self._stored(x)
            for x in node.inputs
        )
        loop = kernel_table.CHECK if isinstance(op, Check) else MapLoop(op, dtype)
        return self.emitter.apply(loop, first.shape, *operands)

    def _join(self, node: Node, axis: int) -> Stored:
        whole, target = node.output, self._target(node.output)
        for piece in access.pieces(node):
            shape = piece.value.shape
            index = tuple(
                at + piece.start if each == axis else at
                for each, at in enumerate(indexing.axes(shape))
            )
            if 0 not in shape:
                part = _at(target, whole.shape, index)
                self.emitter.store(self.held[piece.value], part, shape, self.orders[whole])
        return target

    def _reduce(self, node: Node, combiner: Combiner, axes: Sequence[int]) -> Term:
        """Axes that do not adjoin in memory are reduced one after another, outermost first."""
        source, result = node.inputs[0], node.output
        shape, held, target = source.shape, self._stored(source), self._target(result)
        kept = [axis for axis in range(source.rank) if axis not in axes]
        final = _at(target, result.shape, tuple(indexing.axes(shape)[axis] for axis in kept))
        order = list(self.orders[source])
        runs = list(_runs(held, shape, [axis for axis in order if axis in axes])) or [[]]
        for run in runs:
            order = [axis for axis in order if axis not in run]
            to = final if run is runs[-1] else self.emitter.temporary(held.dtype, shape, order)
            addresses = [to.address, held.address]
            outer = StridedLoops.of(shape, order, addresses)
            steps = StridedLoops.of(shape, run, addresses).strides[1]
            grid = _with_row(outer, sizes.product(shape[x] for x in run), (0, *(steps or [0])[-1:]))
            loop = KernelUse(RowLoop("reduce", combiner, held.dtype), node)
            self.emitter.emit_on("fold", grid, [loop], [to, held])
            held = to
        return target

    def _along(self, kernel: str, node: Node, axis: int, own: Size | KernelUse) -> Stored:
        source, result = node.inputs[0], node.output
        held, target = self._stored(source), self._target(result)
        order = [*(each for each in self.orders[source] if each != axis), axis]
        to, given = (
            StridedLoops.of(x.shape, order, [y.address])
            for x, y in ((result, target), (source, held))
        )
        grid = StridedLoops(given.extents, to.starts + given.starts, to.strides + given.strides)
        self.emitter.emit_on(kernel, grid.merged(keeps_last=True), [own], [target, held])
        return target

    def _indexed(self, op: Indexed, node: Node) -> Stored:
        source, shape = node.inputs[0], node.inputs[1].shape
        tensors = iter(node.inputs[len(node.inputs) - op.picks.count(None) :])
        positions: dict[Symbol, Term] = {}
        index: list[Size] = []
        for pick, limit in zip(op.picks, source.shape, strict=True):
            if pick is None:
                pick = sizes.counter(f"p{len(index)}", limit)
                positions[pick] = self._located(next(tensors), limit, op.wraps)
            index.append(pick)
        if isinstance(op, Scatter):
            target, updates = self.places[node.output], self._stored(node.inputs[1])
            function = op.combiner and Pointwise(op.combiner.function)
            more: list[Size | KernelUse] = (
                [1, KernelUse(MapLoop(function, target.dtype), node)] if function else [0]
            )
            table, order = _at(target, source.shape, tuple(index)), layout.row_major(shape)
            self.emitter.index("scatter", updates, table, positions, shape, order, more)
            return target
        table = _at(self._in_memory(source), source.shape, tuple(index))
        target = self._target(node.output)
        self.emitter.index("gather", target, table, positions, shape, self.orders[node.output])
        return target

    def _located(self, indices: Value, limit: Size, wraps: bool) -> Stored:
        wraps, shape = wraps and indices.dtype not in UNSIGNED, indices.shape
        wide = self._cast(self.held[indices], shape, DType.int64)
        loop, size = kernel_table.LOCATE_WRAPPING if wraps else kernel_table.LOCATE, Number(limit)
        checked = self.emitter.apply(loop, shape, wide, Stored(size, DType.int64))
        return self.emitter.stored(checked, shape, self.orders[indices])

    def _library(self, op: HotOp, node: Node) -> Stored:
        call, target = hot_calls.describe(node, self.orders), self._target(node.output)
        assert self.orders[node.output] == layout.row_major(node.output.shape)
        dtype = node.inputs[1].dtype
        if isinstance(op, Quantized) and dtype is DType.uint8:
            dtype = DType.int8
        kernel = Generic(op_name(op), dtype if isinstance(op, Product | Quantized) else None)
        operands = [replace(self.places[x[0]], address=x[1]) for x in call.operands if x]
        own = [node.output.shape[-1], *hot_calls.numbers(call.shape)]
        self.emitter.emit(kernel, own, [replace(target, address=0), *operands])
        return target


def _at(tensor: Stored, shape: Shape, index: Shape) -> Stored:
    return replace(tensor, address=indexing.compose((tensor.address,), shape, index)[0])


def _runs(tensor: Stored, shape: Shape, axes: Sequence[int]) -> Iterator[list[int]]:
    """Groups neighbouring axes that one stride can walk."""
    (strides,), start = StridedLoops.of(shape, axes, [tensor.address]).strides, 0
    for end in range(1, len(axes) + 1):
        if end == len(axes) or strides[end - 1] != strides[end] * shape[axes[end]]:
            yield list(axes[start:end])
            start = end


def _with_row(outer: StridedLoops, length: Size, steps: Shape) -> StridedLoops:
    strides = tuple((*each, step) for each, step in zip(outer.strides, steps, strict=True))
    return StridedLoops((*outer.extents, length), outer.starts, strides).merged(keeps_last=True)
