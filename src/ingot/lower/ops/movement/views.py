"""Operators that only rearrange elements, and the scatters that write such views back."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.graph import Value
from ingot.ir.indexing import Index
from ingot.ir.primitives import Scatter
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, Lowering, SizeOrRuntime, Table
from ingot.lower.ops.common import axis_of, demand_at_most, replaced
from ingot.lower.ops.indexing import positions
from ingot.lower.ops.rule_helpers import assert_all, aten
from ingot.lower.policy.registry import Category


def remap(
    builder: Builder, source: Value, axis: int, length: Size, position: Callable[[Size], Size]
) -> Value:
    """Gives one axis a new length. `position` maps each new position to an old one."""
    shape = replaced(source.shape, axis, length)
    index = indexing.axes(shape)
    return builder.view(source, shape, replaced(index, axis, position(index[axis])))


def flip(builder: Builder, source: Value, axes: Sequence[int]) -> Value:
    pairs = enumerate(zip(indexing.axes(source.shape), source.shape, strict=True))
    index = tuple(size - 1 - at if axis in axes else at for axis, (at, size) in pairs)
    return builder.view(source, source.shape, index)


def swap(builder: Builder, source: Value, first: int, second: int) -> Value:
    order = list(range(source.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return builder.permute(source, order)


def move(builder: Builder, source: Value, axis: int, destination: int) -> Value:
    order = list(range(source.rank))
    order.insert(destination % source.rank, order.pop(axis))
    return builder.permute(source, order)


def repeat_each(builder: Builder, source: Value, axis: int, times: Size) -> Value:
    """Repeats each element of an axis in place: 0, 0, 1, 1 and so on."""
    return remap(builder, source, axis, source.shape[axis] * times, lambda at: at // times)


def _from_end(position: Size, size: Size) -> Size:
    """Wraps a negative position. It does not branch, since the sign may be dynamic."""
    return position + size * sizes.clamp(-position, 0, 1)


def _position(builder: Builder, position: Size, size: Size) -> Size:
    builder.demand(
        sizes.minimum(size - 1 - position, size + position),
        f"the index {position} lies in an axis of size {size}",
    )
    return _from_end(position, size)


def _span(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The start and the length of a slice."""
    first = 0 if start is None else sizes.clamp(_from_end(start, size), 0, size)
    last = size if end is None else sizes.clamp(_from_end(end, size), 0, size)
    return first, sizes.ceil_divide(sizes.maximum(last - first, 0), step)


def _reshape(context: Context, source: Value, *_: object) -> Value:
    return context.builder.reshape(source, context.result.shape)


def _squeeze(context: Context, source: Value, dims: int | Sequence[int] | None = None) -> Value:
    dims = range(source.rank) if dims is None else dims
    listed = (dims,) if isinstance(dims, int) else dims
    for size in (source.shape[dim] for dim in listed if source.rank):
        if size != 1:
            text = f"{size} != 1 (squeeze would give a result of another rank)"
            context.builder.demand(sizes.maximum(size - 2, -size), text)
    return _reshape(context, source)


def _expand(context: Context, source: Value, *_: object, **__: object) -> Value:
    return context.builder.broadcast(source, context.result.shape)


def _broadcast_in_dim(context: Context, source: Value, shape: Shape, dims: Sequence[int]) -> Value:
    placed = dict(zip(dims, source.shape, strict=True))
    spaced = tuple(placed.get(axis, 1) for axis in range(len(shape)))
    return context.builder.broadcast(context.builder.reshape(source, spaced), shape)


def _permute(context: Context, source: Value, dims: Sequence[int]) -> Value:
    return context.builder.permute(source, [axis_of(dim, source.rank) for dim in dims])


def _slice(
    context: Context, source: Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> Value:
    axis = axis_of(dim, source.rank)
    return context.builder.slice(source, axis, *_span(source.shape[axis], start, end, step), step)


def _narrow(context: Context, source: Value, dim: int, start: Size, length: Size) -> Value:
    builder, axis = context.builder, axis_of(dim, source.rank)
    first = _from_end(start, source.shape[axis])
    demand_at_most(builder, 0, sizes.minimum(first, length), "narrow")
    demand_at_most(builder, first + length, source.shape[axis], "narrow")
    return builder.slice(source, axis, first, length)


def _select(context: Context, source: Value, dim: int, position: Size) -> Value:
    builder, axis = context.builder, axis_of(dim, source.rank)
    return builder.select(source, axis, _position(builder, position, source.shape[axis]))


def _split(context: Context, source: Value, _: object, dim: int) -> list[Value]:
    """Slices into a fixed number of pieces, so each call must have sizes that give as many."""
    builder, axis = context.builder, axis_of(dim, source.rank)
    lengths = [result.shape[axis] for result in context.results if result]
    builder.demand_equal(sizes.total(lengths), source.shape[axis])
    for length in lengths:
        demand_at_most(builder, 0, length, "the length of a piece of a split")
    starts = accumulate(lengths, initial=0)
    return [builder.slice(source, axis, *span) for span in zip(starts, lengths, strict=False)]


def _unbind(context: Context, source: Value, dim: int) -> list[Value]:
    builder, axis = context.builder, axis_of(dim, source.rank)
    builder.demand_equal(source.shape[axis], len(context.results))
    return [builder.select(source, axis, at) for at in range(len(context.results))]


def _unfold(context: Context, source: Value, dim: int, length: Size, step: Size) -> Value:
    builder, axis = context.builder, axis_of(dim, source.rank)
    if not source.rank:
        return _reshape(context, source)
    demand_at_most(builder, length, source.shape[axis], "unfold's window fits its input")
    shape = (*replaced(source.shape, axis, (source.shape[axis] - length) // step + 1), length)
    *index, tap = indexing.axes(shape)
    return builder.view(source, shape, replaced(index, axis, index[axis] * step + tap))


def _diagonal_map(source: Value, offset: int, dim1: int, dim2: int) -> tuple[Shape, Index]:
    starts = {dim1 % source.rank: max(-offset, 0), dim2 % source.rank: max(offset, 0)}
    length = sizes.minimum(*(source.shape[axis] - start for axis, start in starts.items()))
    kept = (size for axis, size in enumerate(source.shape) if axis not in starts)
    shape = (*kept, sizes.maximum(length, 0))
    *others, at = indexing.axes(shape)
    rest = iter(others)
    return shape, tuple(starts[a] + at if a in starts else next(rest) for a in range(source.rank))


def _diagonal(context: Context, source: Value, offset: int, dim1: int, dim2: int) -> Value:
    return context.builder.view(source, *_diagonal_map(source, offset, dim1, dim2))


def _flip(context: Context, source: Value, dims: Sequence[int]) -> Value:
    return flip(context.builder, source, [axis_of(dim, source.rank) for dim in dims])


def _roll(context: Context, source: Value, shifts: Shape, dims: Sequence[int]) -> Value:
    """Concatenates two slices. Unlike an index with a remainder, they can be read as vectors."""
    builder = context.builder
    rolled = source if dims and source.rank else builder.reshape(source, (source.type.numel,))
    for shift, dim in zip(shifts, dims or (0,), strict=True):
        axis = axis_of(dim, rolled.rank)
        size = rolled.shape[axis]
        moved = shift % sizes.maximum(size, 1)
        spans = (size - moved, moved), (0, size - moved)
        rolled = builder.concat([builder.slice(rolled, axis, *span) for span in spans], axis)
    return builder.reshape(rolled, source.shape)


def _repeat(context: Context, source: Value, repeats: Shape) -> Value:
    added = len(repeats) - source.rank
    shape = (*repeats[:added], *(n * k for n, k in zip(source.shape, repeats[added:], strict=True)))
    pairs = zip(indexing.axes(shape)[added:], source.shape, strict=True)
    return context.builder.view(source, shape, tuple(at % size for at, size in pairs))


def _repeat_interleave(
    context: Context, source: Value, times: Size, dim: int | None, **_: object
) -> Value:
    if dim is None or not source.rank:
        source = context.builder.reshape(source, (source.type.numel,))
    return repeat_each(context.builder, source, axis_of(dim or 0, source.rank), times)


def _as_update(context: Context, update: Value, shape: Shape) -> Value:
    return context.builder.broadcast(context.tensor(update, context.result.dtype), shape)


def write(builder: Builder, base: Value, update: Value, index: Index) -> Value:
    """Writes `update` into `base` at `index`, a formula of `indexing.axes(update.shape)`."""
    return base if 0 in update.shape else builder.apply(Scatter(index, wraps=False), base, update)


def _splice(builder: Builder, base: Value, update: Value, axis: int, start: Size) -> Value:
    end = start + update.shape[axis]
    before = builder.slice(base, axis, 0, start)
    after = builder.slice(base, axis, end, base.shape[axis] - end)
    return builder.concat([before, update, after], axis)


def _slice_scatter(
    context: Context,
    base: Value,
    update: Value,
    dim: int,
    start: Size | None,
    end: Size | None,
    step: Size,
) -> Value:
    builder, axis = context.builder, axis_of(dim, base.rank)
    first, length = _span(base.shape[axis], start, end, step)
    update = _as_update(context, update, replaced(base.shape, axis, length))
    if step == 1:
        return _splice(builder, base, update, axis, first)
    index = indexing.axes(update.shape)
    return write(builder, base, update, replaced(index, axis, first + step * index[axis]))


def _select_scatter(context: Context, base: Value, update: Value, dim: int, at: Size) -> Value:
    builder, axis = context.builder, axis_of(dim, base.rank)
    update = _as_update(context, update, replaced(base.shape, axis))
    update = builder.reshape(update, replaced(base.shape, axis, 1))
    return _splice(builder, base, update, axis, _position(builder, at, base.shape[axis]))


def _diagonal_scatter(
    context: Context, base: Value, update: Value, offset: int, dim1: int, dim2: int
) -> Value:
    shape, index = _diagonal_map(base, offset, dim1, dim2)
    return write(context.builder, base, _as_update(context, update, shape), index)


def _swapping(*dims: int) -> Lowering:
    return lambda context, source, *given: swap(context.builder, source, *(given or dims))


TABLE: Table = {
    "view view_copy _unsafe_view reshape unsqueeze unsqueeze_copy flatten.using_ints"
    " unflatten.int view_as reshape_as prims::reshape prims::collapse prims::collapse_view"
    " _reshape_copy prims::split_dim prims::squeeze": _reshape,
    "squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim squeeze_copy.dims": _squeeze,
    "expand expand_copy expand_as broadcast_to": _expand,
    "prims::broadcast_in_dim": _broadcast_in_dim,
    "permute permute_copy prims::transpose": _permute,
    "transpose.int transpose_copy.int t t_copy": _swapping(0, -1),
    "slice.Tensor slice_copy.Tensor": SizeOrRuntime(_slice, positions.slice_),
    "narrow narrow_copy": SizeOrRuntime(_narrow, positions.narrow),
    "select.int select_copy.int": SizeOrRuntime(_select, positions.select),
    "split.Tensor split.sizes split_copy.Tensor split_with_sizes split_with_sizes_copy chunk"
    " unsafe_split.Tensor unsafe_split_with_sizes unsafe_chunk": _split,
    "unbind.int unbind_copy.int": _unbind,
    "unfold unfold_copy": _unfold,
    "diagonal diagonal_copy": _diagonal,
    "flip prims::rev": _flip,
    "roll": _roll,
    "repeat": _repeat,
    "repeat_interleave.self_int": _repeat_interleave,
    "slice_scatter": SizeOrRuntime(_slice_scatter, positions.slice_scatter),
    "select_scatter": SizeOrRuntime(_select_scatter, positions.select_scatter),
    "diagonal_scatter": _diagonal_scatter,
}

RULES = Category(
    "shape",
    curated="""
        _chunk_cat _unsafe_view alias_copy block_diag channel_shuffle col2im diag_embed
        diagonal_copy expand_copy im2col narrow_copy permute_copy pixel_shuffle pixel_unshuffle roll
        rot90 split split_with_sizes_copy squeeze_copy stack t t_copy transpose_copy unbind
        unbind_copy unfold_copy unsafe_split unsafe_split_with_sizes unsqueeze_copy view_copy
    """,
)


@RULES.rule(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None) -> Tensor:
    """Computes, for each position, the number of runs that end at or before it."""
    if output_size is None:
        output_size = cast(int, repeats.sum().item())
        torch._check(output_size >= 0)  # type: ignore[no-untyped-call,unused-ignore]
    fits = (repeats >= 0).all() & (repeats.sum() == output_size)
    assert_all(fits, "the repeats must not be negative, and must add up to output_size")
    ends = repeats.cumsum(0).clamp(0, output_size)
    ended = repeats.new_zeros(output_size + 1).scatter_add(0, ends, torch.ones_like(repeats))
    return ended.narrow(0, 0, output_size).cumsum(0, dtype=repeats.dtype)


@RULES.rule(aten.nonzero_static.default)
def nonzero_static(source: Tensor, *, size: int, fill_value: int) -> Tensor:
    if not source.ndim or not source.numel():
        return source.new_full((size, source.ndim), fill_value, dtype=torch.int64)
    found = source.reshape(-1).bool()
    # Zeros, and non-zeros beyond the first `size`, are written to a dummy place at the end.
    places = torch.where(found, found.cumsum(0) - 1, size).clamp(max=size)
    indices = torch.arange(found.shape[0], device=source.device)
    flat = indices.new_full((size + 1,), -1).scatter(0, places, indices)[:size]
    rest, columns = flat, list[Tensor]()
    for extent in reversed(source.shape):
        columns.insert(0, rest % extent)
        rest = rest // extent
    return torch.stack(columns, -1).masked_fill((flat < 0).unsqueeze(-1), fill_value)


GRADIENTS = Category(
    "backward",
    curated="""
        diagonal_backward select_backward slice_backward unfold_backward
    """,
)
