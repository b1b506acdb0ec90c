"""How tensors lie in memory. Buffers are dense, so a layout is an order of the axes."""

from collections.abc import Mapping
from typing import TypeAlias

from ingot.ir import indexing, sizes
from ingot.ir.graph import Value
from ingot.ir.indexing import Index
from ingot.ir.primitives import Reduce, View
from ingot.ir.sizes import Shape, Size

Order: TypeAlias = tuple[int, ...]
"""The axes that are not of size 1, outermost first."""

Orders: TypeAlias = Mapping[Value, Order]

LARGE_REDUCTION = 1 << 17
"""A reduction of this many terms in all is worth a kernel of its own."""
_SHORT_AXIS = 8


def row_major(shape: Shape) -> Order:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def is_long(size: Size) -> bool:
    return sizes.typical(size) >= _SHORT_AXIS


def runs_along_rows(reduction: Reduce, source: Value, orders: Orders) -> bool:
    """Whether the innermost long axis is reduced. If not, whole rows are combined with others."""
    long = [axis for axis in orders[source] if is_long(source.shape[axis])]
    return not long or long[-1] in reduction.axes


def offset(value: Value, index: Index, orders: Orders) -> Size:
    """Where an element would lie if `value` were stored."""
    return indexing.address(index, indexing.dense_strides(value.shape, orders[value]))


def beneath(value: Value) -> tuple[Value, Index]:
    """The tensor that `value` is a view of, or `value` itself, and the index map to it."""
    if isinstance(value.op, View):
        return value.operands[0], value.op.index
    return value, indexing.axes(value.shape)


def placement(value: Value, orders: Orders) -> tuple[Size, Shape] | None:
    """The start and strides of `value` in the buffer beneath it, if strides can describe it."""
    return indexing.as_strides(offset(*beneath(value), orders), value.shape)
