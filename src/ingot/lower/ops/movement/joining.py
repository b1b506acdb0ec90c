"""Concatenation and padding."""

from collections.abc import Callable, Sequence

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.graph import Value
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, Lowering, Number
from ingot.lower.ops.common import axis_of, demand_at_most, replaced, table
from ingot.lower.ops.movement.views import remap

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
    """Applies the negative amounts, and gives back the padding that remains."""
    start, end = sizes.maximum(-before, 0), sizes.maximum(-after, 0)
    demand_at_most(builder, start + end, source.shape[axis], "negative padding fits its input")
    cropped = builder.slice(source, axis, start, source.shape[axis] - start - end)
    return cropped, before + start, after + end


def constant_padder(fill: Value) -> Padder:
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
    constant = constant_padder(context.tensor(0 if fill is None else fill, source.dtype))
    padder = _PADDERS.get(mode, constant)
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        source = padder(context.builder, source, source.rank - 1 - back, before, after)
    return source


def _padding(mode: str) -> Lowering:
    return lambda context, source, amounts, fill=None: _pad(context, source, amounts, mode, fill)


TABLE = table(
    {
        "cat concat concatenate prims::cat": _cat,
        "stack _stack": _stack,
        "pad": _pad,
        "constant_pad_nd": _padding("constant"),
        "reflection_pad1d reflection_pad2d reflection_pad3d": _padding("reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": _padding("replicate"),
        "_pad_circular": _padding("circular"),
    }
)
