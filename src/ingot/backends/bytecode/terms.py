"""Tensors while a kernel's body is being spelt for the generic kernels, and the instructions."""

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

_MOST_SPLITS = 8


@dataclass(frozen=True)
class Number:
    """The low bytes of a size, as a tensor of one element. Any literal is held so, by its bits."""

    bits: Size


Source: TypeAlias = int | Buffer | Number | Instance
"""A parameter of the kernel by its position, or a temporary tensor, a number or an object."""


@dataclass(frozen=True)
class Stored:
    source: Source
    dtype: DType
    address: Size = 0
    """Of each element, in the counters of the tensor's axes. It counts elements."""


@dataclass(eq=False)
class Pending:
    """A pointwise result that has not been computed, so that its user may take it along."""

    loop: MapLoop
    operands: tuple[Term, ...]
    node: Node
    stored: Stored | None = None

    @property
    def dtype(self) -> DType:
        return self.loop.result


Term: TypeAlias = Stored | Pending


@dataclass(frozen=True)
class KernelUse:
    offer: TableEntry
    node: Node
    """What to blame if a runtime lacks it."""


@dataclass(frozen=True)
class Instruction:
    kernel: KernelUse
    sizes: tuple[Size | KernelUse, ...]
    operands: tuple[Stored, ...]
    """Each `address` here is that of the first element."""


def unfolded(term: Term) -> list[Term]:
    """All that must be read or computed for a term, operands first."""
    found: dict[Term, None] = {}

    def visit(each: Term) -> None:
        if each not in found:
            for operand in each.operands if isinstance(each, Pending) else ():
                visit(latest(operand))
            found[each] = None

    visit(latest(term))
    return list(found)


def latest(term: Term) -> Term:
    return term.stored or term if isinstance(term, Pending) else term


def varying(term: Term, shape: Shape) -> set[int]:
    """The axes along which the elements may differ."""
    leaves = (x for x in unfolded(term) if isinstance(x, Stored))
    used = {symbol for leaf in leaves for symbol in sizes.symbols(leaf.address)}
    return {axis for axis, counter in enumerate(indexing.axes(shape)) if counter in used}


@dataclass(frozen=True)
class StridedLoops:
    """Loops, outermost first, over several tensors that have strides."""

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
        """With two loops at least, and no two that one loop could replace."""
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
        strides = (stride for each in self.strides for stride in each)
        return (len(self.extents), len(self.starts), *self.extents, *strides)


def has_strides(address: Size, shape: Shape) -> bool:
    """Strides may not change from one round of a loop to the next."""
    found = indexing.as_strides(address, shape)
    used = (symbol for stride in (found[1] if found else ()) for symbol in sizes.symbols(stride))
    return found is not None and all(symbol.extent is None for symbol in used)


def split_until_strided(
    shape: Shape, order: Sequence[int], addresses: Sequence[Size]
) -> StridedLoops | None:
    """A reshape of a permuted tensor has strides once the axes that it joined are parted."""
    for _ in range(_MOST_SPLITS):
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
