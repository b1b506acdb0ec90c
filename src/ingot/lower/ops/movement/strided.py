"""Views given by strides. Values have no strides, so these are resolved from eager's layouts."""

import torch

from ingot.ir import indexing, sizes
from ingot.ir.graph import Value
from ingot.ir.indexing import Index
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, EagerLayout, RefusedError, Table
from ingot.lower.ops.common import demand_at_most
from ingot.lower.ops.movement.views import write

_REMEDY = "call .contiguous() first, or use slicing, unfold or expand in place of as_strided"


def _dense_order(layout: EagerLayout) -> list[int] | None:
    """Returns the axes, outermost first, or None if the layout has gaps or overlaps."""
    shape = layout.value.shape
    order = sorted(range(len(shape)), key=lambda axis: -sizes.typical(layout.strides[axis]))
    rows = zip(shape, layout.strides, indexing.dense_strides(shape, order), strict=True)
    return order if all(size == 1 or given == dense for size, given, dense in rows) else None


def _locate(
    context: Context, owner: EagerLayout, shape: Shape, strides: Shape, offset: Size
) -> Index:
    """Maps each element of a strided view to its index in the tensor that owns the storage."""
    order = _dense_order(owner)
    if owner.value.dtype is not context.result.dtype:
        raise RefusedError("it addresses memory as another dtype; call .clone() first")
    if order is None:
        raise RefusedError(f"it addresses the memory of a tensor that is not dense; {_REMEDY}")
    first = offset - owner.offset
    last = first + indexing.address(tuple(size - 1 for size in shape), strides)
    count = owner.value.type.numel
    if sizes.at_most(first, -1) or sizes.at_most(count, last):
        raise RefusedError(f"it addresses memory outside of its tensor; {_REMEDY}")
    margin = sizes.minimum(first, count - 1 - last)
    margin = sizes.maximum(margin, -sizes.product(shape))  # An empty view is always in bounds.
    demand_at_most(context.builder, 0, margin, "as_strided is in bounds")
    address = first + indexing.address(indexing.axes(shape), strides)
    return indexing.unflatten(address, owner.value.shape, order)


def _as_strided(
    context: Context, source: Value, shape: Shape, strides: Shape, offset: Size | None = None
) -> Value:
    own = context.layout(0)
    offset = own.offset if offset is None else offset
    if (shape, strides, offset) == (source.shape, own.strides, own.offset):
        return source
    owner = context.base(0)
    return context.builder.view(owner.value, shape, _locate(context, owner, shape, strides, offset))


def _as_strided_scatter(
    context: Context, base: Value, update: Value, shape: Shape, strides: Shape, offset: Size | None
) -> Value:
    builder, own, owner = context.builder, context.layout(0), context.base(0)
    if 0 in shape:
        return base
    index = _locate(context, owner, shape, strides, own.offset if offset is None else offset)
    update = builder.broadcast(builder.cast(update, base.dtype), shape)
    written = write(builder, owner.value, update, index)
    return builder.view(
        written, base.shape, _locate(context, owner, base.shape, own.strides, own.offset)
    )


def _resize(context: Context, source: Value, _: object, *, memory_format: object) -> Value:
    """Views the same memory with a new shape, which must fit in it."""
    shape = context.result.shape
    if shape == source.shape and memory_format is None:
        return source
    if memory_format not in (None, torch.contiguous_format):
        raise RefusedError("it resizes to a memory format; use slicing or reshape")
    return _as_strided(context, source, shape, indexing.dense_strides(shape))


TABLE: Table = {
    "as_strided as_strided_copy _reshape_alias _reshape_alias_copy prims::as_strided": _as_strided,
    "as_strided_scatter prims::as_strided_scatter": _as_strided_scatter,
    "resize resize_as": _resize,
}
