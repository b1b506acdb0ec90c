"""Sliding windows as views, for pooling and generic convolutions to reduce over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.functions import Scalar
from ingot.ir.graph import Value
from ingot.ir.sizes import Size
from ingot.lower.ops.common import demand_at_most


@dataclass(frozen=True)
class WindowAxis:
    """The windows along one axis, which is first padded by `before` and `after`."""

    count: Size
    taps: Size
    position: Callable[[Size, Size], Size]
    """Maps a window and one of its taps to a position in the padded axis."""
    before: Size = 0
    after: Size = 0


def sliding(
    builder: Builder,
    size: Size,
    taps: Size,
    step: Size,
    dilation: Size,
    padding: tuple[Size, Size],
    ceil_mode: bool = False,
) -> WindowAxis:
    """Slides a window. With `ceil_mode` the last may overhang if it starts before the padding."""
    before, after = padding
    reach = dilation * (taps - 1) + 1
    after += step - 1 if ceil_mode else 0
    demand_at_most(builder, reach, size + before + after, "a window fits its padded input")
    count = (size + before + after - reach) // step + 1
    if ceil_mode:
        count = sizes.minimum(count, sizes.ceil_divide(size + before, step))
    needed = (count - 1) * step + reach - size - before
    after = max(needed, 0) if isinstance(needed, int) else after
    return WindowAxis(count, taps, lambda at, tap: at * step + tap * dilation, before, after)


def windows(builder: Builder, source: Value, axes: Sequence[WindowAxis], fill: Scalar) -> Value:
    """Turns [*leading, *spatial] into [*leading, *windows, *taps]."""
    leading = source.rank - len(axes)
    for dim, axis in enumerate(axes, leading):
        source = builder.pad(source, dim, axis.before, axis.after, fill)
    shape = (*source.shape[:leading], *(s.count for s in axes), *(s.taps for s in axes))
    index = indexing.axes(shape)
    places = zip(axes, index[leading : source.rank], index[source.rank :], strict=True)
    positions = (axis.position(window, tap) for axis, window, tap in places)
    return builder.view(source, shape, (*index[:leading], *positions))
