"""Computes terms with instructions: maps for pointwise work, gathers where strides will not do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from ingot.backends.bytecode import kernel_table, terms
from ingot.backends.bytecode.formulas import double_bits
from ingot.backends.bytecode.kernel_table import Generic, MapLoop, TableEntry
from ingot.backends.bytecode.terms import (
    Instruction,
    KernelUse,
    Number,
    Pending,
    Stored,
    StridedLoops,
    Term,
)
from ingot.ir import indexing, sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Node, TensorType
from ingot.ir.plan import Buffer, Space
from ingot.ir.sizes import Atom, Extreme, Scaled, Shape, Size, Symbol

_SHORT = 8
_MOST_IN_A_MAP = 24
"""Operands and loops. Their patches should fit the first cache."""


class Emitter:
    def __init__(self, parameters: Sequence[TensorType], node: Node) -> None:
        self.instructions: list[Instruction] = []
        self.node = node
        """The one that is being spelt."""
        self._parameters = parameters
        self._iotas: dict[Size, Buffer] = {}

    def emit(
        self, kernel: TableEntry, own: Sequence[Size | KernelUse], operands: Sequence[Stored]
    ) -> None:
        self.instructions.append(
            Instruction(KernelUse(kernel, self.node), tuple(own), tuple(operands))
        )

    def emit_on(
        self,
        kernel: str,
        grid: StridedLoops,
        own: Sequence[Size | KernelUse],
        tensors: Sequence[Stored],
    ) -> None:
        operands = [replace(x, address=at) for x, at in zip(tensors, grid.starts, strict=True)]
        self.emit(Generic(kernel), [*grid.sizes, *own], operands)

    def temporary(self, dtype: DType, shape: Shape, order: Sequence[int]) -> Stored:
        """Along the axes that `order` leaves out, all its elements are one."""
        buffer = Buffer(TensorType(dtype, tuple(shape[axis] for axis in order)), Space.ARENA)
        strides = indexing.dense_strides(shape, order)
        return Stored(buffer, dtype, indexing.address(indexing.axes(shape), strides))

    def apply(self, loop: MapLoop, shape: Shape, *operands: Term) -> Pending:
        """An operand that varies along fewer axes is stored, or its work would be repeated."""
        spans = [terms.varying(operand, shape) for operand in operands]
        crowded = len({part for x in operands for part in terms.unfolded(x)}) >= _MOST_IN_A_MAP
        ready = (
            self.stored(x, shape)
            if isinstance(terms.latest(x), Pending) and (crowded or span < set().union(*spans))
            else x
            for x, span in zip(operands, spans, strict=True)
        )
        return Pending(loop, tuple(self._strided(x, shape) for x in ready), self.node)

    def stored(self, term: Term, shape: Shape, order: Sequence[int] | None = None) -> Stored:
        """The term in memory, with strides. `order` is for the axes of a new tensor."""
        term = terms.latest(term)
        if isinstance(term, Stored) and terms.has_strides(term.address, shape):
            return term
        spanned = terms.varying(term, shape)
        axes = [x for x in (range(len(shape)) if order is None else order) if x in spanned]
        axes = _long_last(term, shape, axes)
        target = self.temporary(term.dtype, shape, axes)
        self._store(term, target, shape, axes)
        return target

    def store(self, term: Term, target: Stored, shape: Shape, order: Sequence[int]) -> None:
        self._store(terms.latest(term), target, shape, _long_last(term, shape, order))

    def _store(self, term: Term, target: Stored, shape: Shape, order: Sequence[int]) -> None:
        """Along each axis that `order` leaves out, it writes one element, unless that is empty."""
        others = [axis for axis in range(len(shape)) if axis not in order]
        if isinstance(term, Stored):
            grid = terms.split_until_strided(
                shape, [*others, *order], [target.address, term.address]
            )
            if grid is None:
                self.index("gather", target, term, {}, shape, order)
                return
            codes = [term.dtype.value] * 2
            self.emit_on("map", _once(grid, others).merged(), [*codes, 0], [target, term])
            return
        parts = terms.unfolded(term)
        tensors = [target, *(x for x in parts if isinstance(x, Stored))]
        loops = [x for x in parts if isinstance(x, Pending)]
        registers: list[Term] = [*tensors[1:], *loops]
        own: list[Size | KernelUse] = [*(x.dtype.value for x in tensors), len(loops)]
        for loop in loops:
            own.append(KernelUse(loop.loop, loop.node))
            own += (1 + registers.index(terms.latest(x)) for x in loop.operands)
        grid = StridedLoops.of(shape, [*others, *order], [x.address for x in tensors])
        self.emit_on("map", _once(grid, others).merged(), own, tensors)
        term.stored = target

    def index(
        self,
        kernel: str,
        elements: Stored,
        table: Stored,
        positions: Mapping[Symbol, Term],
        shape: Shape,
        order: Sequence[int],
        more: Sequence[Size | KernelUse] = (),
    ) -> None:
        """Gathers or scatters. The table's address may hold the symbols of `positions`."""
        parts = [c * sizes.product(atoms) for atoms, c in sizes.terms(table.address).items()]
        even = sizes.total(x for x in parts if _is_even(x, shape, positions))
        offsets = self.stored(self.computed(table.address - even, shape, positions), shape, order)
        others = [axis for axis in range(len(shape)) if axis not in order]
        grid = StridedLoops.of(shape, [*others, *order], [elements.address, offsets.address, even])
        own = [table.dtype.value, self._length(table), *more]
        self.emit_on(kernel, _once(grid, others).merged(), own, [elements, offsets, table])

    def computed(self, formula: Size, shape: Shape, positions: Mapping[Symbol, Term]) -> Term:
        """A formula of the axes and of `positions`, as int64."""
        counters = indexing.binding(shape, shape)

        def combined(function: str, operands: Sequence[Term]) -> Term:
            # Those of few axes meet first, so that little is computed at full size.
            ranked = sorted(operands, key=lambda x: len(terms.varying(x, shape)))
            return reduce(
                lambda a, b: self.apply(kernel_table.on_int64(function), shape, a, b), ranked
            )

        def of(size: Size) -> Term:
            if all(x not in counters and x not in positions for x in sizes.symbols(size)):
                return Stored(Number(size), DType.int64)
            if isinstance(size, Symbol):
                return positions.get(size) or Stored(self._iota(counters[size]), DType.int64, size)
            if isinstance(size, Scaled):
                factor = of(double_bits(size.factor))
                return self.apply(kernel_table.SCALE, shape, of(size.operands[0]), factor)
            if isinstance(size, Extreme):
                return combined("max" if size.largest else "min", list(map(of, size.operands)))
            if isinstance(size, Atom):
                top, bottom = of(size.operands[0]), of(sizes.maximum(size.operands[1], 1))
                return self.apply(kernel_table.on_int64("floor_divide"), shape, top, bottom)
            products = [
                combined("mul", [*map(of, atoms), *[of(c)] * (c != 1 or not atoms)])
                for atoms, c in sizes.terms(size).items()
            ]
            return combined("add", products)

        return of(formula)

    def _strided(self, term: Term, shape: Shape) -> Term:
        term = terms.latest(term)
        return self.stored(term, shape) if isinstance(term, Stored) else term

    def _iota(self, length: Size) -> Buffer:
        if length not in self._iotas:
            made = self._iotas[length] = Buffer(TensorType(DType.int64, (length,)), Space.ARENA)
            self.emit(Generic("iota"), [length], [Stored(made, DType.int64)])
        return self._iotas[length]

    def _length(self, tensor: Stored) -> Size:
        if isinstance(tensor.source, int):
            return self._parameters[tensor.source].numel
        return tensor.source.type.numel if isinstance(tensor.source, Buffer) else 1


def _long_last(term: Term, shape: Shape, order: Sequence[int]) -> list[int]:
    """A short last axis goes first if an operand is broadcast, since loops then cannot merge."""
    if len(order) < 2 or not sizes.typical(shape[order[-1]]) < _SHORT <= sizes.typical(
        shape[order[-2]]
    ):
        return list(order)
    spans = (terms.varying(x, shape) for x in terms.unfolded(term) if isinstance(x, Stored))
    is_broadcast = any(0 < len(span.intersection(order[-2:])) < 2 for span in spans)
    return [order[-1], *order[:-1]] if is_broadcast else list(order)


def _once(grid: StridedLoops, outer: Sequence[int]) -> StridedLoops:
    """The grid, with at most one round of its first loops."""
    count = len(outer)
    few = (sizes.minimum(extent, 1) for extent in grid.extents[:count])
    return replace(grid, extents=(*few, *grid.extents[count:]))


def _is_even(part: Size, shape: Shape, positions: Mapping[Symbol, Term]) -> bool:
    """Whether a term of an address is an axis times a stride."""
    if not sizes.symbols(part).isdisjoint(positions) or not terms.has_strides(part, shape):
        return False
    found = indexing.as_strides(part, shape)
    return found is not None and found[0] == 0
