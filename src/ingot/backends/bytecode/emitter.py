"""Emits instructions that compute terms: maps for pointwise work, and gathers for odd addresses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from ingot.backends.bytecode import kernel_table, terms
from ingot.backends.bytecode.formulas import double_bits, products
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
"""An innermost loop shorter than this is mostly overhead."""
_MAX_MAP_REGISTERS = 24
"""The operands and loops of one map. A patch of each should fit in L1."""


class Emitter:
    def __init__(self, parameters: Sequence[TensorType], node: Node) -> None:
        self.instructions: list[Instruction] = []
        self.node = node
        """The node being lowered, which errors are attributed to."""
        self._parameters = parameters
        self._iotas: dict[Size, Buffer] = {}

    def emit(
        self, kernel: TableEntry, arguments: Sequence[Size | KernelUse], operands: Sequence[Stored]
    ) -> None:
        self.instructions.append(
            Instruction(KernelUse(kernel, self.node), tuple(arguments), tuple(operands))
        )

    def emit_on(
        self,
        kernel: str,
        grid: StridedLoops,
        arguments: Sequence[Size | KernelUse],
        tensors: Sequence[Stored],
    ) -> None:
        """Emits a generic kernel whose sizes are a grid, followed by `arguments`."""
        operands = [replace(x, address=at) for x, at in zip(tensors, grid.starts, strict=True)]
        self.emit(Generic(kernel), [*grid.sizes, *arguments], operands)

    def temporary(self, dtype: DType, shape: Shape, order: Sequence[int]) -> Stored:
        """A new tensor with its axes in `order`. It is broadcast along any other axes."""
        buffer = Buffer(TensorType(dtype, tuple(shape[axis] for axis in order)), Space.ARENA)
        strides = indexing.dense_strides(shape, order)
        return Stored(buffer, dtype, indexing.address(indexing.axes(shape), strides))

    def apply(self, loop: MapLoop, shape: Shape, *operands: Term) -> Pending:
        """Applies a loop lazily.

        A pending operand is stored first if the map is full, or if it varies along fewer axes than
        the result, since its work would otherwise be repeated.
        """
        spans = [terms.varying(operand, shape) for operand in operands]
        is_full = len({part for x in operands for part in terms.postorder(x)}) >= _MAX_MAP_REGISTERS
        ready = (
            self.stored(x, shape)
            if isinstance(terms.latest(x), Pending) and (is_full or span < set().union(*spans))
            else x
            for x, span in zip(operands, spans, strict=True)
        )
        return Pending(loop, tuple(self._strided(x, shape) for x in ready), self.node)

    def stored(self, term: Term, shape: Shape, order: Sequence[int] | None = None) -> Stored:
        """Puts a term in memory that strides describe. A new tensor has its axes in `order`."""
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
        """Writes a term to `target`, which is broadcast along the axes that `order` leaves out."""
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
        parts = terms.postorder(term)
        tensors = [target, *(x for x in parts if isinstance(x, Stored))]
        loops = [x for x in parts if isinstance(x, Pending)]
        registers: list[Term] = [*tensors[1:], *loops]
        arguments: list[Size | KernelUse] = [*(x.dtype.value for x in tensors), len(loops)]
        for loop in loops:
            arguments.append(KernelUse(loop.loop, loop.node))
            arguments += (1 + registers.index(terms.latest(x)) for x in loop.operands)
        grid = StridedLoops.of(shape, [*others, *order], [x.address for x in tensors])
        self.emit_on("map", _once(grid, others).merged(), arguments, tensors)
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
        """Emits a gather or a scatter. The table's address may hold the symbols of `positions`.

        The affine part of that address becomes strides, and the rest is computed as offsets.
        """
        parts = [c * sizes.product(atoms) for atoms, c in sizes.terms(table.address).items()]
        affine = sizes.total(x for x in parts if _is_affine(x, shape, positions))
        offsets = self.stored(self.computed(table.address - affine, shape, positions), shape, order)
        others = [axis for axis in range(len(shape)) if axis not in order]
        grid = StridedLoops.of(
            shape, [*others, *order], [elements.address, offsets.address, affine]
        )
        arguments = [table.dtype.value, self._length(table), *more]
        self.emit_on(kernel, _once(grid, others).merged(), arguments, [elements, offsets, table])

    def computed(self, formula: Size, shape: Shape, positions: Mapping[Symbol, Term]) -> Term:
        """Evaluates a formula of the axes and of `positions` for each element, as int64."""
        counters = indexing.binding(shape, shape)

        def combined(function: str, operands: Sequence[Term]) -> Term:
            # Operands with few axes are combined first, so that little is computed at full size.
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
            return combined("add", [combined("mul", list(map(of, x))) for x in products(size)])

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
    """Makes a short last axis the outermost, if a broadcast keeps it from merging with the next."""
    lengths = [sizes.typical(shape[axis]) for axis in order[-2:]]
    if len(lengths) < 2 or not lengths[1] < _SHORT <= lengths[0]:
        return list(order)
    spans = (terms.varying(x, shape) for x in terms.postorder(term) if isinstance(x, Stored))
    is_broadcast = any(0 < len(span.intersection(order[-2:])) < 2 for span in spans)
    return [order[-1], *order[:-1]] if is_broadcast else list(order)


def _once(grid: StridedLoops, outer: Sequence[int]) -> StridedLoops:
    """Cuts the grid's first loops, one for each of `outer`, to at most one iteration."""
    count = len(outer)
    few = (sizes.minimum(extent, 1) for extent in grid.extents[:count])
    return replace(grid, extents=(*few, *grid.extents[count:]))


def _is_affine(part: Size, shape: Shape, positions: Mapping[Symbol, Term]) -> bool:
    """Whether a term of an address is an axis times a stride."""
    if not sizes.symbols(part).isdisjoint(positions) or not terms.has_strides(part, shape):
        return False
    found = indexing.as_strides(part, shape)
    return found is not None and found[0] == 0
