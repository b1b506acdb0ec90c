"""Pooling: a view of the windows, then a reduction over their taps."""

from collections.abc import Sequence

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS
from ingot.ir.functions import COMBINERS, Scalar
from ingot.ir.graph import Value
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, Lowered, Lowering
from ingot.lower.ops.common import demand_at_most, finish, operand, per_axis, rounded, table
from ingot.lower.ops.image.windows import WindowAxis, sliding, windows
from ingot.lower.ops.reduction.reductions import position_dtype
from ingot.lower.ops.terms import Term, where


def _spatial(builder: Builder, source: Value, rank: int) -> Shape:
    for size in source.shape[-rank:]:
        demand_at_most(builder, 1, size, "pooling needs an element")
    return source.shape[-rank:]


def _taps(x: Term, sweeps: Sequence[WindowAxis], fill: Scalar) -> tuple[Term, range]:
    """The windows, and the axes of their taps."""
    viewed = windows(x.builder, x.value, sweeps, fill)
    return Term(x.builder, viewed), range(x.value.rank, viewed.rank)


def _maximum(context: Context, source: Value, sweeps: Sequence[WindowAxis]) -> Lowered:
    """The maxima, with their positions if the operator has those: the first, or the last NaN."""
    builder, x = context.builder, operand(context, source)
    taps, axes = _taps(x, sweeps, COMBINERS["max"].identity(x.dtype))
    peak = taps.reduce("max", axes, keep_axes=False)
    if len(context.results) == 1:
        return finish(context, peak)
    spatial = source.shape[-len(sweeps) :]
    count, flat = sizes.product(spatial), indexing.reshaped((sizes.product(spatial),), spatial)[0]
    at, _ = _taps(Term(builder, builder.iota(spatial, flat, position_dtype(count))), sweeps, -1)
    is_peak = taps.equals(peak.reshape((*peak.shape, *(1,) * len(axes)))) & (at >= 0)
    first = where(is_peak, at, count).reduce("min", axes, keep_axes=False)
    last_nan = where(taps.is_nan(), at, -1).reduce("max", axes, keep_axes=False)
    return rounded(context, peak, where(peak.is_nan(), last_nan, first))


def _average(context: Context, taps: Term, axes: range, divisor: Size) -> Value:
    """`divisor` is a formula of the result's axes."""
    total = taps.reduce("add", axes, keep_axes=False)
    counts = Term(context.builder, context.builder.iota(total.shape, divisor, total.dtype))
    return finish(context, total.map("div" if total.dtype in FLOATS else "trunc_divide", counts))


def _sweeps(
    builder: Builder, spatial: Shape, settings: Sequence[Shape], ceil_mode: bool
) -> list[WindowAxis]:
    """`settings` holds the taps, the steps, the padding and the dilations."""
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
        return _maximum(context, source, _sweeps(context.builder, spatial, settings, ceil_mode))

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
        sweeps = _sweeps(context.builder, spatial, (taps, steps or taps, padding, (1,)), ceil_mode)
        viewed, axes = _taps(operand(context, source), sweeps, 0)

        def counted(sweep: WindowAxis, size: Size, window: Size) -> Size:
            """The overhang of `ceil_mode` never counts."""
            start, margin = sweep.position(window, 0) - sweep.before, sweep.before * counts_padding
            return sizes.minimum(start + sweep.taps, size + margin) - sizes.maximum(start, -margin)

        if divisor is None:
            position = indexing.axes(viewed.shape[: source.rank])[-rank:]
            divisor = sizes.product(map(counted, sweeps, spatial, position))
        return _average(context, viewed, axes, divisor)

    return lower


def _bin(size: Size, count: Size, window: Size) -> tuple[Size, Size]:
    """The start and the length of one of `count` adaptive windows."""
    start = window * size // count
    return start, sizes.ceil_divide((window + 1) * size, count) - start


def _adaptive(size: Size, count: Size) -> WindowAxis:
    """Every window has the taps of the longest. A shorter one repeats its last element."""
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

TABLE = table(
    {
        **{f"max_pool{n}d max_pool{n}d_with_indices": _max_pool(n) for n in _RANKS},
        **{f"avg_pool{n}d": _average_pool(n) for n in _RANKS},
        **{f"adaptive_max_pool{n}d": _adaptive_max_pool(n) for n in _RANKS},
        **{f"adaptive_avg_pool{n}d": _adaptive_average_pool(n) for n in _RANKS},
        **{f"_adaptive_avg_pool{n}d": _adaptive_average_pool(n) for n in _RANKS[1:]},
    }
)
