"""Sliding windows as views: what pooling and the plain form of a convolution reduce over."""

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
    """Where in the padded axis a tap of a window lies, given the window and the tap."""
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
    """With `ceil_mode` the last window may overhang, if it starts before the trailing padding."""
    before, after = padding
    reach = dilation * (taps - 1) + 1
    after += step - 1 if ceil_mode else 0
    demand_at_most(builder, reach, size + before + after, "a window fits its padded input")
    count = (size + before + after - reach) // step + 1
    if ceil_mode:
        count = sizes.minimum(count, sizes.ceil_divide(size + before, step))
    needed = (count - 1) * step + reach - size - before
    after = max(needed, 0) if isinstance(needed, int) else after
    return WindowAxis(
        count, taps, lambda window, tap: window * step + tap * dilation, before, after
    )


def windows(builder: Builder, source: Value, sweeps: Sequence[WindowAxis], fill: Scalar) -> Value:
    """Turns [*leading, *spatial] into [*leading, *windows, *taps]."""
    leading = source.rank - len(sweeps)
    for axis, sweep in enumerate(sweeps, leading):
        source = builder.pad(source, axis, sweep.before, sweep.after, fill)
    shape = (*source.shape[:leading], *(s.count for s in sweeps), *(s.taps for s in sweeps))
    index = indexing.axes(shape)
    places = zip(sweeps, index[leading : source.rank], index[source.rank :], strict=True)
    positions = (sweep.position(window, tap) for sweep, window, tap in places)
    return builder.view(source, shape, (*index[:leading], *positions))
