"""The intermediate form of `bodies`: lazy tensors (terms), instructions, and strided loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ingot.backends.bytecode.kernel_table import MapLoop, TableEntry
from ingot.ir import indexing, sizes
from ingot.ir.custom import Instance
from ingot.ir.dtypes import DType
from ingot.ir.graph import Node
from ingot.ir.plan import Buffer
from ingot.ir.sizes import Quotient, Shape, Size, Symbol

_MAX_SPLITS = 8


@dataclass(frozen=True)
class Number:
    """A tensor of one element: the low bytes of a size. A literal is held as its bits."""

    bits: Size


Source: TypeAlias = int | Buffer | Number | Instance
"""A parameter of the kernel by its position, or a temporary tensor, a number or an object."""


@dataclass(frozen=True)
class Stored:
    """A tensor in memory."""

    source: Source
    dtype: DType
    address: Size = 0
    """The offset of each element, in elements, as a formula of the counters of the axes."""


@dataclass(eq=False)
class Pending:
    """A pointwise result that is not computed yet, so that it can be fused into its user's map."""

    loop: MapLoop
    operands: tuple[Term, ...]
    node: Node
    stored: Stored | None = None
    """Where it lies, once something has needed it in memory."""

    @property
    def dtype(self) -> DType:
        return self.loop.result


Term: TypeAlias = Stored | Pending


@dataclass(frozen=True)
class KernelUse:
    entry: TableEntry
    node: Node
    """The node to blame if a runtime lacks the entry."""


@dataclass(frozen=True)
class Instruction:
    kernel: KernelUse
    sizes: tuple[Size | KernelUse, ...]
    operands: tuple[Stored, ...]
    """Each `address` here is that of the first element."""


def postorder(term: Term) -> list[Term]:
    """The terms that must be read or computed for a term, in postorder."""
    found: dict[Term, None] = {}

    def visit(each: Term) -> None:
        if each not in found:
            for operand in each.operands if isinstance(each, Pending) else ():
                visit(latest(operand))
            found[each] = None

    visit(latest(term))
    return list(found)


def latest(term: Term) -> Term:
    """The term in memory if it has been stored by now, or else the term itself."""
    return term.stored if isinstance(term, Pending) and term.stored else term


def varying(term: Term, shape: Shape) -> set[int]:
    """The axes along which the elements may differ."""
    leaves = (x for x in postorder(term) if isinstance(x, Stored))
    used = {symbol for leaf in leaves for symbol in sizes.symbols(leaf.address)}
    return {axis for axis, counter in enumerate(indexing.axes(shape)) if counter in used}


@dataclass(frozen=True)
class StridedLoops:
    """A nest of loops, outermost first, with a start and strides for each of several tensors."""

    extents: Shape
    starts: Shape
    strides: tuple[Shape, ...]

    @staticmethod
    def of(shape: Shape, order: Sequence[int], addresses: Sequence[Size]) -> StridedLoops:
        places = [indexing.as_strides(address, shape) for address in addresses]
        found = [place for place in places if place]
        assert len(found) == len(places)
        strides = tuple(tuple(each[axis] for axis in order) for _, each in found)
        return StridedLoops(
            tuple(shape[axis] for axis in order), tuple(x for x, _ in found), strides
        )

    def merged(self, keeps_last: bool = False) -> StridedLoops:
        """Merges loops that walk memory contiguously, and pads to a grid's minimum of two."""
        loops: list[tuple[Size, Shape]] = []
        for axis, loop in enumerate(zip(self.extents, zip(*self.strides), strict=True)):  # noqa: B905
            (extent, steps), is_kept = loop, keeps_last and axis == len(self.extents) - 1
            if loops and not is_kept and loops[-1][1] == tuple(x * extent for x in steps):
                loops[-1] = loops[-1][0] * extent, steps
            elif extent != 1 or is_kept:
                loops.append(loop)
        loops[:0] = [(1, (0,) * len(self.starts))] * (2 - len(loops))
        strides = tuple(zip(*(steps for _, steps in loops), strict=True))
        return StridedLoops(tuple(extent for extent, _ in loops), self.starts, strides)

    @property
    def sizes(self) -> Shape:
        """The grid, as a generic kernel's sizes encode it."""
        strides = (stride for each in self.strides for stride in each)
        return (len(self.extents), len(self.starts), *self.extents, *strides)


def has_strides(address: Size, shape: Shape) -> bool:
    """Whether an address is affine, with strides that do not depend on a loop counter."""
    found = indexing.as_strides(address, shape)
    used = (symbol for stride in (found[1] if found else ()) for symbol in sizes.symbols(stride))
    return found is not None and all(symbol.extent is None for symbol in used)


def split_until_strided(
    shape: Shape, order: Sequence[int], addresses: Sequence[Size]
) -> StridedLoops | None:
    """Splits axes until every address is affine, or returns None.

    A reshape of a permuted tensor has strides once the axes that it merged are split again.
    """
    for _ in range(_MAX_SPLITS):
        if all(has_strides(address, shape) for address in addresses):
            return StridedLoops.of(shape, order, addresses)
        if not (found := _next_split(shape, addresses)):
            break
        axis, factor = found
        finer = (*shape[:axis], shape[axis] // factor, *shape[axis + 1 :], factor)
        *point, within = indexing.axes(finer)
        point[axis] = point[axis] * factor + within
        addresses = indexing.compose(tuple(addresses), shape, tuple(point))
        order = [x for each in order for x in ((each, len(shape)) if each == axis else (each,))]
        shape = finer
    return None


def _next_split(shape: Shape, addresses: Sequence[Size]) -> tuple[int, Size] | None:
    """Finds an axis, and a factor to split it by, that removes a division from an address."""
    atoms = (atom for address in addresses for atom in sizes.atoms(address))
    for numerator, divisor in (atom.operands for atom in atoms if isinstance(atom, Quotient)):
        for axis, counter in enumerate(indexing.axes(shape)):
            line = sizes.linear_in(numerator, counter) if isinstance(counter, Symbol) else None
            if line is None or not isinstance(slope := line[0], int) or slope == 0:
                continue
            factor = divisor // math.gcd(slope, divisor) if isinstance(divisor, int) else divisor
            if factor not in (1, shape[axis]) and shape[axis] % factor == 0:
                return axis, factor
    return None
