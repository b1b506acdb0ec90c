"""Concatenation, padding, and the gradients of padding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.graph import Value
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, Lowering, Number, Table
from ingot.lower.ops.common import axis_of, demand_at_most, replaced
from ingot.lower.ops.movement.views import remap
from ingot.lower.ops.rule_helpers import accumulate, backward_of, in_float32
from ingot.lower.policy.registry import Category

Padder = Callable[[Builder, Value, int, Size, Size], Value]
"""Pads one axis of a tensor, before and after. A negative amount crops."""


def _cat(context: Context, pieces: Sequence[Value], dim: int) -> Value:
    # A piece of shape (0,) is allowed among pieces of any rank.
    rank, dtype = len(context.result.shape), context.result.dtype
    kept = [context.tensor(piece, dtype) for piece in pieces if piece.shape != (0,)]
    return context.builder.concat(kept, axis_of(dim, rank))


def _stack(context: Context, pieces: Sequence[Value], dim: int) -> Value:
    builder, axis = context.builder, axis_of(dim, len(context.result.shape))
    shapes = ((*piece.shape[:axis], 1, *piece.shape[axis:]) for piece in pieces)
    return _cat(context, list(map(builder.reshape, pieces, shapes)), axis)


def _crop(
    builder: Builder, source: Value, axis: int, before: Size, after: Size
) -> tuple[Value, Size, Size]:
    """Applies the negative amounts, and returns the tensor with the padding that remains."""
    start, end = sizes.maximum(-before, 0), sizes.maximum(-after, 0)
    demand_at_most(builder, start + end, source.shape[axis], "negative padding fits its input")
    cropped = builder.slice(source, axis, start, source.shape[axis] - start - end)
    return cropped, before + start, after + end


def _constant_padder(fill: Value) -> Padder:
    def pad(builder: Builder, source: Value, axis: int, before: Size, after: Size) -> Value:
        source, before, after = _crop(builder, source, axis, before, after)
        head, tail = (
            builder.broadcast(fill, replaced(source.shape, axis, n)) for n in (before, after)
        )
        return builder.concat([head, source, tail], axis)

    return pad


def _reflect(builder: Builder, source: Value, axis: int, before: Size, after: Size) -> Value:
    last = source.shape[axis] - 1
    demand_at_most(builder, sizes.maximum(before, after), last, "reflection stays in its input")

    def position(at: Size) -> Size:
        mirrored = sizes.maximum(at - before, before - at)
        return sizes.minimum(mirrored, 2 * last - mirrored)

    return remap(builder, source, axis, _padded(builder, last + 1, before, after), position)


def _replicate(builder: Builder, source: Value, axis: int, before: Size, after: Size) -> Value:
    size = source.shape[axis]
    demand_at_most(builder, 1, size, "replication needs an element")
    length = _padded(builder, size, before, after)
    return remap(builder, source, axis, length, lambda at: sizes.clamp(at - before, 0, size - 1))


def _padded(builder: Builder, size: Size, before: Size, after: Size) -> Size:
    demand_at_most(builder, 0, size + before + after, "negative padding fits its input")
    return size + before + after


def _circular(builder: Builder, source: Value, axis: int, before: Size, after: Size) -> Value:
    source, before, after = _crop(builder, source, axis, before, after)
    size = source.shape[axis]
    demand_at_most(builder, sizes.maximum(before, after), size, "padding wraps around only once")
    return remap(builder, source, axis, size + before + after, lambda at: (at - before) % size)


_PADDERS = {"reflect": _reflect, "replicate": _replicate, "circular": _circular}


def _pad(context: Context, source: Value, amounts: Shape, mode: str, fill: Number | None) -> Value:
    constant = _constant_padder(context.tensor(0 if fill is None else fill, source.dtype))
    padder = _PADDERS.get(mode, constant)
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        source = padder(context.builder, source, source.rank - 1 - back, before, after)
    return source


def _padding(mode: str) -> Lowering:
    return lambda context, source, amounts, fill=None: _pad(context, source, amounts, mode, fill)


TABLE: Table = {
    "cat concat concatenate prims::cat": _cat,
    "stack _stack": _stack,
    "pad": _pad,
    "constant_pad_nd": _padding("constant"),
    "reflection_pad1d reflection_pad2d reflection_pad3d": _padding("reflect"),
    "replication_pad1d replication_pad2d replication_pad3d": _padding("replicate"),
    "_pad_circular": _padding("circular"),
}


RULES = Category(
    "padding",
    curated="""
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d
    """,
)


GRADIENTS = Category("backward")


def _padding_backward(source_index: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    """`source_index` maps a padded position, and the last valid one, to the element it reads."""

    @in_float32
    def backward(gradient: Tensor, source: Tensor, amounts: list[int]) -> Tensor:
        for back, before in enumerate(amounts[::2], 1):
            size, at = source.shape[-back], torch.arange(gradient.shape[-back]) - before
            gradient = accumulate(gradient, source_index(at, size - 1), -back, size)
        return gradient

    return backward


_reflect_backward = _padding_backward(lambda at, end: end - (end - at.abs()).abs())
_replicate_backward = _padding_backward(lambda at, end: at.clamp(0, end))
for _n in (1, 2, 3):
    GRADIENTS.rule(backward_of(f"reflection_pad{_n}d"))(_reflect_backward)
    GRADIENTS.rule(backward_of(f"replication_pad{_n}d"))(_replicate_backward)
