"""Finds how to divide a loop so that its body gets simpler.

A `Cut` is index-set splitting: with a loop for each piece of a concatenation, the body no longer
selects among them. A `Split` is strip-mining by the factor that an index divides the counter by,
which removes that division.
"""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import count

from ingot.ir import access, indexing, layout, sizes
from ingot.ir.graph import Node, Value
from ingot.ir.hot import HotOp
from ingot.ir.indexing import Index
from ingot.ir.layout import Orders
from ingot.ir.primitives import Concat, Iota
from ingot.ir.sizes import Quotient, Size, Symbol

_MOST_VISITS = 4096


@dataclass(frozen=True)
class Cut:
    concat: Node
    edges: tuple[Size, ...]
    """In rising order, from 0 to the loop's extent."""


@dataclass(frozen=True)
class Split:
    factor: Size
    """The extent of the inner loop."""


def refinement(
    counter: Symbol, reads: Iterable[tuple[Value, Index]], orders: Orders, done: Set[Node]
) -> Cut | Split | None:
    """Chooses how to divide the loop of `counter`. It has been cut already for those in `done`."""
    split = None
    for value, index in _dependent_reads(counter, reads):
        formula: Size = 0
        if value.node is None:
            formula = layout.offset(value, index, orders)
        elif isinstance(value.op, Iota):
            (formula,) = indexing.compose((value.op.formula,), value.shape, index)
        elif isinstance(value.op, Concat) and len(access.pieces_at(value.node, index)) > 1:
            formula = index[value.op.axis]
            if value.node not in done and (cut := _cut(counter, value.node, formula)):
                return cut
        split = split or _split(counter, formula)
    return split


def _dependent_reads(
    counter: Symbol, reads: Iterable[tuple[Value, Index]]
) -> Iterator[tuple[Value, Index]]:
    pending, numbers = list(reads), count()
    seen: set[tuple[Value, Index]] = set()

    def fresh(axis: int, extent: Size) -> Size:
        return 0 if extent == 1 else sizes.counter(f"probe{next(numbers)}", extent)

    while pending and len(seen) < _MOST_VISITS:
        value, index = read = pending.pop()
        if read in seen or not any(counter in sizes.symbols(at) for at in index):
            continue
        seen.add(read)
        yield read
        if value.node and not isinstance(value.op, HotOp):
            operands = access.operand_indices(value.node, index, fresh)
            pending += ((operand, at) for operand, at in operands if at is not None)


def _cut(counter: Symbol, concat: Node, position: Size) -> Cut | None:
    extent, line = counter.extent, sizes.linear_in(position, counter)
    assert extent is not None
    if line is None:
        return None
    slope, start = line
    moves_otherwise = any(symbol.extent is not None for symbol in sizes.symbols(start))
    if not isinstance(slope, int) or slope == 0 or moves_otherwise:
        return None
    pieces = access.pieces(concat)
    edges = [piece.start for piece in pieces[1:]]
    if position != counter or extent != pieces[-1].stop:
        if slope > 0:
            edges = [sizes.ceil_divide(edge - start, slope) for edge in edges]
        else:
            edges = [(start - edge) // -slope + 1 for edge in reversed(edges)]
        edges = [sizes.clamp(edge, 0, extent) for edge in edges]
    return Cut(concat, (0, *edges, extent))


def _split(counter: Symbol, formula: Size) -> Split | None:
    extent = counter.extent
    assert extent is not None
    for atom in sizes.atoms(formula):
        if isinstance(atom, Quotient) and counter in atom.symbols:
            numerator, divisor = atom.operands
            line = sizes.linear_in(numerator, counter)
            if line is None or not sizes.at_most(1, line[0]) or divisor % line[0] != 0:
                continue
            factor = divisor // line[0]
            steady = all(symbol.extent is None for symbol in sizes.symbols(factor))
            if steady and factor not in (1, extent) and extent % factor == 0:
                return Split(factor)
    return None
