"""Index maps: which element of an operand each element of a result is.

An index has a size for each axis of the operand, written in the counters that `axes` gives for the
result's shape. Maps compose by substitution.
"""

from collections.abc import Sequence
from typing import TypeAlias

from ingot.ir import sizes
from ingot.ir.sizes import Shape, Size, Symbol

Index: TypeAlias = tuple[Size, ...]


def axes(shape: Shape, prefix: str = "i") -> Index:
    """The index of any element of `shape`: a counter for each axis, or 0 where it has size 1."""
    return tuple(
        0 if size == 1 else sizes.counter(f"{prefix}{axis}", size)
        for axis, size in enumerate(shape)
    )


def binding(shape: Shape, position: Index) -> dict[Symbol, Size]:
    """Maps each counter of `shape` to its value at `position`."""
    pairs = zip(axes(shape), position, strict=True)
    return {axis: at for axis, at in pairs if isinstance(axis, Symbol)}


def compose(index: Index, shape: Shape, position: Index) -> Index:
    """The value of `index`, a map from `shape`, at `position`."""
    replacements = binding(shape, position)
    return tuple(sizes.substitute(part, replacements) for part in index)


def shifted(index: Index, axis: int, distance: Size) -> Index:
    return (*index[:axis], index[axis] + distance, *index[axis + 1 :])


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of a buffer without gaps whose axes lie in `order`, outermost first."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def address(index: Index, strides: Shape) -> Size:
    return sizes.total(at * stride for at, stride in zip(index, strides, strict=True))


def unflatten(offset: Size, shape: Shape, order: Sequence[int] | None = None) -> Index:
    """The index of the element at `offset` in a dense buffer."""
    index: list[Size] = [0] * len(shape)
    order = [axis for axis in (range(len(shape)) if order is None else order) if shape[axis] != 1]
    for axis in reversed(order[1:]):
        offset, index[axis] = offset // shape[axis], offset % shape[axis]
    if order:
        index[order[0]] = offset
    return tuple(index)


def reshaped(source: Shape, result: Shape) -> Index:
    return unflatten(address(axes(result), dense_strides(result)), source)


def as_strides(offset: Size, shape: Shape) -> tuple[Size, Shape] | None:
    """The start and strides of an address that is affine in the axes of `shape`, if it is."""
    counters = {axis for axis in axes(shape) if isinstance(axis, Symbol)}
    strides: list[Size] = []
    for axis in axes(shape):
        split = sizes.linear_in(offset, axis) if isinstance(axis, Symbol) else (0, offset)
        if split is None or sizes.symbols(split[0]) & counters:
            return None
        stride, offset = split
        strides.append(stride)
    return offset, tuple(strides)
