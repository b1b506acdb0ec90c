"""Pooling, as a view of the windows and a reduction over their taps; and its gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS
from ingot.ir.functions import COMBINERS, Scalar
from ingot.ir.graph import Value
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, Lowered, Lowering, Table
from ingot.lower.ops.common import demand_at_most, finish, operand, per_axis, rounded
from ingot.lower.ops.image.windows import WindowAxis, sliding, windows
from ingot.lower.ops.reduction.reductions import position_dtype
from ingot.lower.ops.rule_helpers import (
    assert_all,
    aten,
    backward_of,
    ceil_divide,
    in_float32,
    index_axis,
    move_last_axis,
    scalar,
    statically,
)
from ingot.lower.ops.terms import Term, where
from ingot.lower.policy.registry import Category


def _spatial(builder: Builder, source: Value, rank: int) -> Shape:
    for size in source.shape[-rank:]:
        demand_at_most(builder, 1, size, "pooling needs an element")
    return source.shape[-rank:]


def _taps(x: Term, windowed: Sequence[WindowAxis], fill: Scalar) -> tuple[Term, range]:
    """Returns a view of the windows, and the axes of their taps."""
    viewed = windows(x.builder, x.value, windowed, fill)
    return Term(x.builder, viewed), range(x.value.rank, viewed.rank)


def _maximum(context: Context, source: Value, windowed: Sequence[WindowAxis]) -> Lowered:
    """Returns the maxima and, if wanted, their positions: the first maximum, or the last NaN."""
    builder, x = context.builder, operand(context, source)
    taps, axes = _taps(x, windowed, COMBINERS["max"].identity(x.dtype))
    peak = taps.reduce("max", axes, keep_axes=False)
    if len(context.results) == 1:
        return finish(context, peak)
    spatial = source.shape[-len(windowed) :]
    count, flat = sizes.product(spatial), indexing.reshaped((sizes.product(spatial),), spatial)[0]
    positions = Term(builder, builder.iota(spatial, flat, position_dtype(count)))
    at, _ = _taps(positions, windowed, -1)
    is_peak = taps.equals(peak.reshape((*peak.shape, *(1,) * len(axes)))) & (at >= 0)
    first = where(is_peak, at, count).reduce("min", axes, keep_axes=False)
    last_nan = where(taps.is_nan(), at, -1).reduce("max", axes, keep_axes=False)
    return rounded(context, peak, where(peak.is_nan(), last_nan, first))


def _average(context: Context, taps: Term, axes: range, divisor: Size) -> Value:
    """Sums the taps and divides by `divisor`, a formula of the result's axes."""
    total = taps.reduce("add", axes, keep_axes=False)
    counts = Term(context.builder, context.builder.iota(total.shape, divisor, total.dtype))
    return finish(context, total.map("div" if total.dtype in FLOATS else "trunc_divide", counts))


def _slide(
    builder: Builder, spatial: Shape, settings: Sequence[Shape], ceil_mode: bool
) -> list[WindowAxis]:
    """Makes each axis's windows. `settings` holds the taps, steps, padding and dilations."""
    columns = zip(spatial, *(per_axis(row, len(spatial)) for row in settings), strict=True)
    return [
        sliding(builder, size, taps, step, dilation, (padding, padding), ceil_mode)
        for size, taps, step, padding, dilation in columns
    ]


def _max_pool(rank: int) -> Lowering:
    def lower(
        context: Context,
        source: Value,
        taps: Shape,
        steps: Shape,
        padding: Shape,
        dilations: Shape,
        ceil_mode: bool,
    ) -> Lowered:
        spatial = _spatial(context.builder, source, rank)
        settings = taps, steps or taps, padding, dilations
        return _maximum(context, source, _slide(context.builder, spatial, settings, ceil_mode))

    return lower


def _average_pool(rank: int) -> Lowering:
    def lower(
        context: Context,
        source: Value,
        taps: Shape,
        steps: Shape,
        padding: Shape,
        ceil_mode: bool,
        counts_padding: bool,
        divisor: Size | None = None,
    ) -> Value:
        spatial = _spatial(context.builder, source, rank)
        windowed = _slide(context.builder, spatial, (taps, steps or taps, padding, (1,)), ceil_mode)
        viewed, axes = _taps(operand(context, source), windowed, 0)

        def counted(axis: WindowAxis, size: Size, window: Size) -> Size:
            """Counts a window's taps. The overhang of `ceil_mode` is never included."""
            start = axis.position(window, 0) - axis.before
            margin = axis.before if counts_padding else 0
            return sizes.minimum(start + axis.taps, size + margin) - sizes.maximum(start, -margin)

        if divisor is None:
            position = indexing.axes(viewed.shape[: source.rank])[-rank:]
            divisor = sizes.product(map(counted, windowed, spatial, position))
        return _average(context, viewed, axes, divisor)

    return lower


def _bin(size: Size, count: Size, window: Size) -> tuple[Size, Size]:
    """The start and the length of one of `count` adaptive windows."""
    start = window * size // count
    return start, sizes.ceil_divide((window + 1) * size, count) - start


def _adaptive(size: Size, count: Size) -> WindowAxis:
    """Gives every window as many taps as the longest. A shorter one repeats its last element."""
    if size % count == 0:
        return WindowAxis(count, size // count, lambda window, tap: window * (size // count) + tap)

    def position(window: Size, tap: Size) -> Size:
        start, length = _bin(size, count, window)
        return start + sizes.minimum(tap, length - 1)

    longest = sizes.ceil_divide(size, count) + 1
    if isinstance(size, int) and isinstance(count, int):
        longest = max(sizes.typical(_bin(size, count, window)[1]) for window in range(count))
    return WindowAxis(count, longest, position)


def _adaptive_max_pool(rank: int) -> Lowering:
    def lower(context: Context, source: Value, counts: Shape) -> Lowered:
        spatial = _spatial(context.builder, source, rank)
        return _maximum(context, source, list(map(_adaptive, spatial, per_axis(counts, rank))))

    return lower


def _adaptive_average_pool(rank: int) -> Lowering:
    def lower(context: Context, source: Value, counts: Shape) -> Value:
        builder, counts = context.builder, per_axis(counts, rank)
        if counts == (1,) * rank and any(map(sizes.from_data, source.shape[-rank:])):
            # Eager takes a mean for this, which is NaN if there is no element.
            pooled = range(source.rank - rank, source.rank)
            return finish(context, operand(context, source).mean(pooled))
        spatial = _spatial(builder, source, rank)
        taps, axes = _taps(operand(context, source), list(map(_adaptive, spatial, counts)), 0)
        index = indexing.axes(taps.shape)
        bins = map(_bin, spatial, counts, index[source.rank - rank : source.rank])
        lengths = [length for _, length in bins]
        for length, tap in zip(lengths, index[source.rank :], strict=True):
            if not sizes.at_most(tap + 1, length):
                taps = where(Term(builder, builder.iota(taps.shape, length - tap)) > 0, taps, 0)
        return _average(context, taps, axes, sizes.product(lengths))

    return lower


_RANKS = (1, 2, 3)

TABLE: Table = {
    **{f"max_pool{n}d max_pool{n}d_with_indices": _max_pool(n) for n in _RANKS},
    **{f"avg_pool{n}d": _average_pool(n) for n in _RANKS},
    **{f"adaptive_max_pool{n}d": _adaptive_max_pool(n) for n in _RANKS},
    **{f"adaptive_avg_pool{n}d": _adaptive_average_pool(n) for n in _RANKS},
    **{f"_adaptive_avg_pool{n}d": _adaptive_average_pool(n) for n in _RANKS[1:]},
}

RULES = Category("pooling", curated="_adaptive_avg_pool2d")


@RULES.rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(source: Tensor, indices: Tensor, lengths: list[int], *_: list[int]) -> Tensor:
    """Scatters within each plane, so that an index past its own plane is an error."""
    rank = len(lengths)
    planes = source.new_zeros(*source.shape[:-rank], math.prod(lengths))
    filled = planes.scatter(-1, indices.flatten(-rank), source.flatten(-rank))
    return filled.reshape(*source.shape[:-rank], *lengths)


def _fractional_starts(samples: Tensor, size: int, taps: int, count: int) -> Tensor:
    """Computes where the windows start along one axis, from a random sample for each plane."""
    at, offsets = torch.arange(count), samples[..., None]
    step = scalar(size - taps, samples.dtype) / scalar(count - 1, samples.dtype).clamp(min=1)
    starts = ((at.to(samples.dtype) + offsets) * step).long() - (offsets * step).long()
    starts = torch.where(at == count - 1, size - taps, starts)
    is_valid = (starts >= 0) & (starts <= size - taps)
    assert_all(is_valid, "a sample of a pooling is not within [0, 1)")
    return starts


@RULES.rule(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(
    source: Tensor, taps: Sequence[int], counts: Sequence[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    rank = len(taps)
    images = source if source.ndim == rank + 2 else source[None]
    batch, channels, *spatial = images.shape
    # Eager reads the samples of two axes from last to first, and those of three in order.
    samples = samples[:batch].flip(-1) if rank == 2 else samples[:batch]
    at = torch.zeros(batch, channels, 1, 1, dtype=torch.int64)
    for axis, (size, width, count) in enumerate(zip(spatial, taps, counts, strict=True)):
        starts = _fractional_starts(samples[..., axis], size, width, count)
        reached = starts[..., None] + torch.arange(width)
        at = at[..., :, None, :, None] * size + reached[..., None, :, None, :]
        at = at.flatten(4).flatten(2, 3)
    gathered = images.flatten(2).gather(2, at.flatten(2)).reshape(at.shape)
    peaks, places = aten.max_pool2d_with_indices(gathered, [1, math.prod(taps)])
    shape = (*source.shape[:-rank], *counts)
    return peaks.reshape(shape), at.flatten(2).gather(2, places.flatten(2)).reshape(shape)


GRADIENTS = Category("backward")


def _max_pool_backward(rank: int) -> Callable[..., Tensor]:
    @in_float32
    def backward(gradient: Tensor, source: Tensor, *others: Any) -> Tensor:
        """The last argument holds the positions of the maxima."""
        planes = gradient.new_zeros(*source.shape[:-rank], math.prod(source.shape[-rank:]))
        filled = planes.scatter_add(-1, others[-1].flatten(-rank), gradient.flatten(-rank))
        return filled.reshape(source.shape)

    return backward


def _repeated(gradient: Tensor, dim: int, times: int) -> Tensor:
    """Repeats each element along `dim`: the gradient of windows that tile their input."""
    shape = list(gradient.unsqueeze(dim).shape)
    shape[dim] = times
    return gradient.unsqueeze(dim).expand(shape).flatten(dim - 1, dim)


def _sum_windows(gradient: Tensor, dim: int, first: Tensor, last: Tensor, most: int) -> Tensor:
    """Sums, for each element, the windows `first` to `last`. Unlike a scatter, it is parallel."""
    final = gradient.shape[dim] - 1
    indices = first + torch.arange(most)[:, None]
    shares = index_axis(gradient, indices.clamp(max=final), dim)
    covers = move_last_axis(indices <= last.clamp(max=final), dim)
    return torch.where(covers, shares, 0).sum(dim - 1)


def _average_pool_backward(rank: int) -> Callable[..., Tensor]:
    @in_float32
    def backward(
        gradient: Tensor,
        source: Tensor,
        taps: list[int],
        steps: list[int],
        padding: list[int],
        ceil_mode: bool,
        counts_padding: bool,
        divisor: int | None,
    ) -> Tensor:
        settings = (per_axis(row, rank) for row in (taps, steps or taps, padding))
        for dim, width, step, margin in zip(range(-rank, 0), *settings, strict=True):
            size, count = source.shape[dim], gradient.shape[dim]
            if divisor is None:
                starts = torch.arange(count) * step - margin
                counted = margin if counts_padding else 0
                lengths = (starts + width).clamp(max=size + counted) - starts.clamp(min=-counted)
                gradient = gradient / move_last_axis(lengths, dim)
            if step == width and margin == 0 and statically(size == count * step):
                gradient = _repeated(gradient, dim, step)
            else:
                at = torch.arange(size) + margin
                first = ((at - width) // step + 1).clamp(min=0)
                gradient = _sum_windows(gradient, dim, first, at // step, ceil_divide(width, step))
        return gradient if divisor is None else gradient / divisor

    return backward


def _adaptive_average_pool_backward(rank: int) -> Callable[..., Tensor]:
    @in_float32
    def backward(gradient: Tensor, source: Tensor) -> Tensor:
        for dim in range(-rank, 0):
            size, count = source.shape[dim], gradient.shape[dim]
            if statically(count == 1) or statically(size % count == 0):
                gradient = _repeated(gradient / (size // count), dim, size // count)
                continue
            window, at = torch.arange(count), torch.arange(size)
            lengths = ((window + 1) * size + count - 1) // count - window * size // count
            covering = at * count // size, ((at + 1) * count - 1) // size
            shares = gradient / move_last_axis(lengths, dim)
            gradient = _sum_windows(shares, dim, *covering, ceil_divide(count, size) + 1)
        return gradient

    return backward


for _n in (2, 3):
    _maxima = f"max_pool{_n}d_with_indices", f"adaptive_max_pool{_n}d", f"fractional_max_pool{_n}d"
    GRADIENTS.rule(*map(backward_of, _maxima))(_max_pool_backward(_n))
    GRADIENTS.rule(backward_of(f"avg_pool{_n}d"))(_average_pool_backward(_n))
    GRADIENTS.rule(backward_of(f"_adaptive_avg_pool{_n}d"))(_adaptive_average_pool_backward(_n))
