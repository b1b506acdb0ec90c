"""Which elements of its operands a node reads. Fusion and code generation both walk by this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from ingot.ir import indexing, sizes
from ingot.ir.graph import Node, Value
from ingot.ir.indexing import Index
from ingot.ir.primitives import Concat, Gather, Reduce, View
from ingot.ir.sizes import Size


@dataclass(frozen=True)
class Piece:
    """An operand of a concatenation, which fills the result from `start` up to `stop`."""

    value: Value
    start: Size
    stop: Size


def pieces(node: Node) -> list[Piece]:
    assert isinstance(node.op, Concat)
    edges = _edges(tuple(value.shape[node.op.axis] for value in node.inputs))
    return list(map(Piece, node.inputs, edges, edges[1:]))


@lru_cache(maxsize=256)
def _edges(lengths: tuple[Size, ...]) -> tuple[Size, ...]:
    return 0, *accumulate(lengths)


def pieces_at(node: Node, index: Index) -> list[tuple[Piece, Index]]:
    """The pieces that may hold an element of a concatenation, each with the index into it.

    If there are several, each index is clamped to its piece, so that all can be read and one kept.
    """
    assert isinstance(node.op, Concat)
    axis, found = node.op.axis, []
    for piece in _candidates(pieces(node), index[axis]):
        offset, last = index[axis] - piece.start, piece.stop - piece.start - 1
        if sizes.at_most(0, offset) and sizes.at_most(offset, last):
            return [(piece, (*index[:axis], offset, *index[axis + 1 :]))]
        if not sizes.at_most(offset, -1) and not sizes.at_most(last + 1, offset):
            inside = sizes.clamp(offset, 0, last)
            found.append((piece, (*index[:axis], inside, *index[axis + 1 :])))
    return found


def _candidates(every: list[Piece], position: Size) -> list[Piece]:
    """Finds the piece that a loop runs over just once, without proofs about all the others."""
    for counter in sizes.symbols(position):
        if counter.extent is not None:
            start = position - counter
            span = start, start + counter.extent
            if found := [piece for piece in every if (piece.start, piece.stop) == span]:
                return found
    return every


def reduced_index(node: Node, index: Index, counter: Callable[[int, Size], Size]) -> Index:
    """The index into a reduction's operand. `counter` makes one for an axis of a given size."""
    assert isinstance(node.op, Reduce)
    kept = iter(index)
    return tuple(
        counter(axis, size) if axis in node.op.axes else next(kept)
        for axis, size in enumerate(node.inputs[0].shape)
    )


def operand_indices(
    node: Node, index: Index, counter: Callable[[int, Size], Size]
) -> Iterator[tuple[Value, Index | None]]:
    """The operand elements that the element at `index` reads. A data-dependent index is None."""
    match node.op:
        case View(shape, view_index):
            yield node.inputs[0], indexing.compose(view_index, shape, index)
        case Concat():
            yield from ((piece.value, at) for piece, at in pieces_at(node, index))
        case Reduce():
            yield node.inputs[0], reduced_index(node, index, counter)
        case Gather():
            yield node.inputs[0], None
            yield from ((value, index) for value in node.inputs[1:])
        case _:
            yield from ((value, index) for value in node.inputs)
