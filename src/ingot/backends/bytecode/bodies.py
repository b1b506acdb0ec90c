"""Lowers a kernel's body to instructions for the generic kernels, one node at a time."""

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
from ingot.ir.hot import HotOp
from ingot.ir.plan import Kernel, can_fail
from ingot.ir.primitives import (
    COPY,
    Argselect,
    Argsort,
    Cast,
    Check,
    Concat,
    Elementwise,
    Full,
    Gather,
    Indexed,
    Insert,
    Iota,
    Pointwise,
    Reduce,
    Scan,
    Scatter,
    View,
)
from ingot.ir.sizes import Shape, Size, Symbol


def lower_body(kernel: Kernel, objects: Mapping[int, Instance]) -> list[Instruction]:
    """`objects` has the parameters that are handles of objects, by position."""
    return _BodyLowering(kernel, objects).run()


class _BodyLowering:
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
        self.terms: dict[Value, Term] = {value: self.places[value] for value in body.params}
        # Generic kernels have no chains, so the results of its stages are stored whole.
        for value in kernel.windows:
            self.places[value] = self.emitter.temporary(
                value.dtype, value.shape, self.orders[value]
            )
        # One result may replace a parameter that another is still to be computed from.
        self.writes_last = kernel.overwrites and len(body.results) > 1

    def run(self) -> list[Instruction]:
        body = self.kernel.body
        if node := self.kernel.custom_node:
            call_custom(self.emitter, node, [self.places[x] for x in node.inputs + node.outputs])
            return self.emitter.instructions
        for node in body.nodes:
            self.emitter.node = node
            self.terms[node.output] = self._term(node, node.output)
            if self._is_written_in_place(node.output):
                self._write_result(node.output)
            elif node.output in body.results or can_fail(node):
                self.terms[node.output] = self._materialize(node.output)
        if self.writes_last:
            for result in body.results:
                self._write_result(result)
        return self.emitter.instructions

    def _is_written_in_place(self, value: Value) -> bool:
        is_result = value in self.kernel.body.results
        return value in self.kernel.windows or (is_result and not self.writes_last)

    def _write_result(self, value: Value) -> None:
        """Writes a result to its operand, unless it is there already."""
        if self.terms[value] != self.places[value]:
            self._store(value, self.places[value])
            self.terms[value] = self.places[value]

    def _materialize(self, value: Value) -> Stored:
        """Computes a value now, into memory that no result will overwrite."""
        if isinstance(term := terms.latest(self.terms[value]), Pending) or not self.writes_last:
            return self._stored(value)
        copy = self.emitter.temporary(term.dtype, value.shape, self.orders[value])
        self._store(value, copy)
        return copy

    def _store(self, value: Value, target: Stored) -> None:
        self.emitter.store(self.terms[value], target, value.shape, self.orders[value])

    def _stored(self, value: Value) -> Stored:
        """The value in memory, at an address that strides describe."""
        found = self.emitter.stored(self.terms[value], value.shape, self.orders[value])
        self.terms[value] = found
        return found

    def _in_memory(self, value: Value) -> Stored:
        """Like `_stored`, but it allows an address that strides cannot describe."""
        term = terms.latest(self.terms[value])
        return term if isinstance(term, Stored) else self._stored(value)

    def _target(self, value: Value) -> Stored:
        """Where to compute a value: a result in its operand, and all else in a temporary."""
        if self._is_written_in_place(value):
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
                return self._concat(node, axis)
            case Insert(index=index):
                return self._insert(node.inputs[0], index, value)
            case Reduce(combiner, axes):
                return self._reduce(node, combiner, axes)
            case Scan() as op:
                return self._scan(op, node)
            case Argsort(axis, keep):
                return self._ranking("argsort", node, axis, keep)
            case Argselect(axis, rank):
                return self._ranking("argselect", node, axis, rank)
            case Gather() | Scatter() as op:
                return self._indexed(op, node)
            case HotOp():
                return self._hot_call(node)
        raise InvalidIRError(f"{node.op} has no generic form")

    def _cast(self, term: Term, shape: Shape, dtype: DType) -> Term:
        if term.dtype is dtype:
            return term
        return self.emitter.apply(MapLoop(Cast(dtype), term.dtype), shape, term)

    def _elementwise(self, op: Elementwise, node: Node) -> Term:
        first, dtype = node.inputs[0], node.inputs[-1].dtype
        if op == COPY or (not isinstance(op, Pointwise | Check) and node.output.dtype is dtype):
            return self.terms[first]
        operands = (
            term if isinstance(term := terms.latest(self.terms[x]), Pending) else self._stored(x)
            for x in node.inputs
        )
        loop = kernel_table.CHECK if isinstance(op, Check) else MapLoop(op, dtype)
        return self.emitter.apply(loop, first.shape, *operands)

    def _concat(self, node: Node, axis: int) -> Stored:
        whole, target = node.output, self._target(node.output)
        for piece in access.pieces(node):
            shape = piece.value.shape
            index = indexing.shifted(indexing.axes(shape), axis, piece.start)
            if 0 not in shape:
                part = _at(target, whole.shape, index)
                self.emitter.store(self.terms[piece.value], part, shape, self.orders[whole])
        return target

    def _insert(self, part: Value, index: Shape, whole: Value) -> Stored:
        self._store(part, _at(self.places[whole], whole.shape, index))
        return self.places[whole]

    def _reduce(self, node: Node, combiner: Combiner, axes: Sequence[int]) -> Term:
        """Reduces axes that are not adjacent in memory one after another, outermost first."""
        source, result = node.inputs[0], node.output
        shape, stored, target = source.shape, self._stored(source), self._target(result)
        kept = [axis for axis in range(source.rank) if axis not in axes]
        final = _at(target, result.shape, tuple(indexing.axes(shape)[axis] for axis in kept))
        order = list(self.orders[source])
        runs = list(_runs(stored, shape, [axis for axis in order if axis in axes])) or [[]]
        for run in runs:
            order = [axis for axis in order if axis not in run]
            to = final if run is runs[-1] else self.emitter.temporary(stored.dtype, shape, order)
            addresses = [to.address, stored.address]
            outer = StridedLoops.of(shape, order, addresses)
            strides = StridedLoops.of(shape, run, addresses).strides[1]
            step = strides[-1] if strides else 0
            grid = _with_row(outer, sizes.product(shape[x] for x in run), (0, step))
            loop = KernelUse(RowLoop("reduce", combiner, stored.dtype), node)
            self.emitter.emit_on("fold", grid, [loop], [to, stored])
            stored = to
        return target

    def _scan(self, op: Scan, node: Node) -> Term:
        (source,), result = node.inputs, node.output
        loop = KernelUse(RowLoop("scan", op.combiner, op.accumulator or result.dtype), node)
        if not op.accumulator:
            return self._along(
                "fold", node, op.axis, loop, self._stored(source), self._target(result)
            )
        widened = self._cast(self._stored(source), source.shape, op.accumulator)
        stored = self.emitter.stored(widened, source.shape, self.orders[source])
        totals = self.emitter.temporary(op.accumulator, result.shape, self.orders[result])
        self._along("fold", node, op.axis, loop, stored, totals)
        return self._cast(totals, result.shape, result.dtype)

    def _ranking(self, kernel: str, node: Node, axis: int, argument: Size) -> Stored:
        keys, positions = self._stored(node.inputs[0]), self._target(node.output)
        return self._along(kernel, node, axis, argument, keys, positions)

    def _along(
        self,
        kernel: str,
        node: Node,
        axis: int,
        argument: Size | KernelUse,
        stored: Stored,
        target: Stored,
    ) -> Stored:
        """Emits a scan or a sort along an axis. `argument` is the size that follows the grid."""
        source, result = node.inputs[0], node.output
        order = [*(each for each in self.orders[source] if each != axis), axis]
        to, given = (
            StridedLoops.of(x.shape, order, [y.address])
            for x, y in ((result, target), (source, stored))
        )
        grid = StridedLoops(given.extents, to.starts + given.starts, to.strides + given.strides)
        self.emitter.emit_on(kernel, grid.merged(keeps_last=True), [argument], [target, stored])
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
        """The indices as int64 positions, checked against `limit`."""
        wraps, shape = wraps and indices.dtype not in UNSIGNED, indices.shape
        wide = self._cast(self.terms[indices], shape, DType.int64)
        loop, size = kernel_table.LOCATE_WRAPPING if wraps else kernel_table.LOCATE, Number(limit)
        checked = self.emitter.apply(loop, shape, wide, Stored(size, DType.int64))
        return self.emitter.stored(checked, shape, self.orders[indices])

    def _hot_call(self, node: Node) -> Stored:
        call, target = hot_calls.describe(node, self.orders), self._target(node.output)
        assert self.orders[node.output] == layout.row_major(node.output.shape)
        kernel = Generic(call.record.name, call.weights_dtype)
        operands = [replace(self.places[value], address=start) for value, start in call.operands]
        arguments = [node.output.shape[-1], *call.numbers]
        self.emitter.emit(kernel, arguments, [replace(target, address=0), *operands])
        return target


def _at(tensor: Stored, shape: Shape, index: Shape) -> Stored:
    """The view of a tensor of this shape at an index."""
    return replace(tensor, address=indexing.compose((tensor.address,), shape, index)[0])


def _runs(tensor: Stored, shape: Shape, axes: Sequence[int]) -> Iterator[list[int]]:
    """Groups adjacent axes that a single stride can walk."""
    (strides,), start = StridedLoops.of(shape, axes, [tensor.address]).strides, 0
    for end in range(1, len(axes) + 1):
        if end == len(axes) or strides[end - 1] != strides[end] * shape[axes[end]]:
            yield list(axes[start:end])
            start = end


def _with_row(outer: StridedLoops, length: Size, steps: Shape) -> StridedLoops:
    """Adds an innermost loop, with one of `steps` as the stride of each tensor."""
    strides = tuple((*each, step) for each, step in zip(outer.strides, steps, strict=True))
    return StridedLoops((*outer.extents, length), outer.starts, strides).merged(keeps_last=True)
