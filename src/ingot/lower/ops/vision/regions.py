"""Pooling over regions of interest: `roi_align`, `roi_pool` and their position-sensitive forms.

A loop takes one box at a time, so that memory does not grow with their number. A box's tensors are
[rows of bins, columns of bins, samples, channels], or broadcast to that. Where the number of
samples depends on the box, an inner loop takes one sample of all bins at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.primitives import COPY, Gather
from ingot.ir.sizes import Shape, Size, Symbol
from ingot.lower.lowering import Context, Lowered, Table
from ingot.lower.ops.common import arange, check
from ingot.lower.ops.linalg.matrices import repeat_while
from ingot.lower.ops.terms import Term, where
from ingot.lower.ops.vision.coordinates import demand_one_float_dtype

_MOST_FUSED_RATIO = 4
"""Up to this many samples along each axis of a bin, one kernel takes them all."""
_MOST_SAMPLES = 2**31 - 1
"""Beyond this many in a bin, torchvision's count overflows."""
_LOWEST = float(np.finfo(np.float32).min)
"""Where torchvision starts a maximum, for float64 too."""


@dataclass(frozen=True)
class _Span:
    """A box along one axis of the image."""

    start: Term
    stop: Term
    bins: Term
    """The number of each bin, as a float."""
    bin_count: Size
    pixel_count: Size


@dataclass(frozen=True)
class _Region:
    pixels: Value
    """All images, as [batch, positions, channels]."""
    image: Term
    rows: _Span
    columns: _Span
    channels: Size
    """How many the result has."""
    is_position_sensitive: bool
    """Whether each bin has channels of its own."""

    def shape(self, samples: Size) -> Shape:
        return self.rows.bin_count, self.columns.bin_count, samples, self.channels

    def position(self, row: Term, column: Term) -> Term:
        return row * self.columns.pixel_count + column

    def read(self, position: Term) -> Term:
        builder, shape = position.builder, self.shape(position.shape[2])
        row, column, _, channel = indexing.axes(shape)
        if self.is_position_sensitive:
            channel = (channel * shape[0] + row) * shape[1] + column
        indices = (builder.broadcast(x.value, shape) for x in (self.image, position))
        gather = Gather((None, None, channel), wraps=False)
        return Term(builder, builder.apply(gather, self.pixels, *indices))


def _each_region(
    context: Context,
    images: Value,
    boxes: Value,
    scale: float,
    pool: Callable[[_Region], Term],
    is_position_sensitive: bool,
) -> Value:
    """Stacks what `pool` makes of each box."""
    demand_one_float_dtype(images, boxes)
    builder, (batch, depth, height, width) = context.builder, images.shape
    count, channels, down, across = context.result.shape
    builder.demand_equal(depth, channels * down * across if is_position_sensitive else channels)
    flat = builder.reshape(images, (batch, depth, height * width))
    pixels = builder.permute(flat, (0, 2, 1))
    # With adjacent channels, a pixel is read as vectors. That repays a copy if enough are read.
    is_dense = 4 * sizes.typical(count * down * across) >= sizes.typical(batch * height * width)
    if is_dense and not is_position_sensitive:
        pixels = builder.apply(COPY, pixels)

    def step(body: Builder, number: Symbol, _: Sequence[Value]) -> Sequence[Value]:
        box = body.select(boxes, 0, number)
        image, *edges = (Term(body, body.select(box, 0, at)) for at in range(5))
        left, top, right, bottom = (edge * scale for edge in edges)
        row_bins = arange(body, down, images.dtype).reshape((down, 1, 1, 1))
        column_bins = arange(body, across, images.dtype).reshape((1, across, 1, 1))
        rows = _Span(top, bottom, row_bins, down, height)
        columns = _Span(left, right, column_bins, across, width)
        region = _Region(
            pixels, image.cast(DType.int64), rows, columns, channels, is_position_sensitive
        )
        return [body.permute(pool(region).reshape((down, across, channels)).value, (2, 0, 1))]

    return builder.loop(count, [], step)[0]


def _fold_samples(
    region: _Region, initial: Term, down: Term, across: Term, add: Callable[..., Term]
) -> Term:
    """Calls `add(total, row, column)` on a grid of samples, whose size is known at run time."""
    builder, count = initial.builder, down * across

    def step(total: Term, sample: Term) -> Sequence[Term]:
        row = sample.map("floor_divide", across)
        return add(total, row, sample - row * across), sample + 1

    total = Term(builder, builder.broadcast(initial.value, region.shape(1)))
    return repeat_while(lambda _, sample: sample < count, step, total, count.lift(0))[0]


class _Samples:
    """Evenly spaced points in each bin, along one axis."""

    def __init__(self, span: _Span, ratio: int, is_aligned: bool) -> None:
        start, stop = (x - 0.5 if is_aligned else x for x in (span.start, span.stop))
        length = stop - start if is_aligned else (stop - start).clamp(low=1)
        self._bin_length, self._pixel_count = length / span.bin_count, span.pixel_count
        self._bin_starts = start + span.bins * self._bin_length
        self.count = start.lift(ratio) if ratio > 0 else self._bin_length.map("ceil")

    def taps(self, sample: Term) -> tuple[Term, list[tuple[Term, Term]]]:
        """Whether a sample is near enough to the image, and its two pixels with their weights."""
        middle = sample.cast(self.count.dtype) + 0.5
        point = middle * self._bin_length / self.count + self._bin_starts
        is_near = (point >= -1) & (point <= self._pixel_count)
        point = where(point > 0, point, 0).clamp(high=self._pixel_count - 1)
        before = point.map("floor")
        pixel, share = before.cast(DType.int64), point - before
        return is_near, [(pixel, 1 - share), ((pixel + 1).clamp(high=self._pixel_count - 1), share)]


def _mean_of_samples(region: _Region, ratio: int, is_aligned: bool) -> Term:
    rows, columns = (_Samples(x, ratio, is_aligned) for x in (region.rows, region.columns))
    builder, count = region.image.builder, rows.count * columns.count

    def interpolate(row: Term, column: Term) -> Term:
        (is_row_near, row_taps), (is_column_near, column_taps) = (
            rows.taps(row),
            columns.taps(column),
        )
        is_near = is_row_near & is_column_near
        # Far from the image, `roi_align` takes 0 times the first pixel, which may not be finite.
        first, *others = (
            where(is_near, y_weight * x_weight, 0)
            * region.read(where(is_near, region.position(y, x), 0))
            for y, y_weight in row_taps
            for x, x_weight in column_taps
        )
        value = sum(others, first)
        return where(is_near, value, 0) if region.is_position_sensitive else value

    if 0 < ratio <= _MOST_FUSED_RATIO:
        shape = ratio * ratio, 1
        row, column = indexing.unflatten(indexing.axes(shape)[0], (ratio, ratio))
        values = interpolate(*(Term(builder, builder.iota(shape, x)) for x in (row, column)))
        return values.reduce("add", [2]) / (ratio * ratio)
    check(~(abs(count) > _MOST_SAMPLES), "a box is too large to sample")
    down, across = (where(x.count > 0, x.count, 0).cast(DType.int64) for x in (rows, columns))
    total = _fold_samples(
        region, count.lift(0), down, across, lambda total, y, x: total + interpolate(y, x)
    )
    return total / (count if region.is_position_sensitive else where(count > 1, count, 1))


def _rounded(x: Term) -> Term:
    """The nearest integer. Halves go away from zero."""
    whole = x.map("trunc")
    away = where(abs(x - whole) >= 0.5, x.lift(1).map("copysign", x), 0)
    return (whole + away).cast(DType.int64)


class _Windows:
    """The whole pixels in each bin, along one axis."""

    def __init__(self, span: _Span, is_position_sensitive: bool) -> None:
        start = _rounded(span.start)
        # The two operators differ in whether the box's last pixel counts, and the image's.
        length = (_rounded(span.stop) - start + int(not is_position_sensitive)).clamp(low=1)
        limit = span.pixel_count - int(is_position_sensitive)
        bin_length = length.cast(span.bins.dtype) / span.bin_count
        edges = (span.bins * bin_length).map("floor"), ((span.bins + 1) * bin_length).map("ceil")
        self.starts, stops = ((x.cast(DType.int64) + start).clamp(0, limit) for x in edges)
        self.lengths = (stops - self.starts).clamp(low=0)
        self.longest = self.lengths.reduce("max", range(4), keep_axes=False)


def _pool_windows(region: _Region) -> Term:
    """The maximum of each bin's pixels, or if it is position-sensitive, their mean."""
    is_mean = region.is_position_sensitive
    rows, columns = (_Windows(span, is_mean) for span in (region.rows, region.columns))
    area = (rows.lengths * columns.lengths).cast(region.pixels.dtype)

    def add(total: Term, row: Term, column: Term) -> Term:
        is_inside = (row < rows.lengths) & (column < columns.lengths)
        position = region.position(row + rows.starts, column + columns.starts)
        pixel = region.read(where(is_inside, position, 0))
        if is_mean:
            return where(is_inside, total + pixel, total)
        return where(is_inside & (pixel > total), pixel, total)

    initial = area.lift(0) if is_mean else where(area > 0, area.lift(_LOWEST), 0)
    total = _fold_samples(region, initial, rows.longest, columns.longest, add)
    return total / area.clamp(low=1) if is_mean else total


def _roi_align(
    context: Context,
    images: Value,
    boxes: Value,
    scale: float,
    down: Size,
    across: Size,
    ratio: int,
    is_aligned: bool,
) -> Value:
    def pool(region: _Region) -> Term:
        return _mean_of_samples(region, ratio, is_aligned)

    return _each_region(context, images, boxes, scale, pool, is_position_sensitive=False)


# The second result of each of these only serves torchvision's own backward pass.


def _ps_roi_align(
    context: Context,
    images: Value,
    boxes: Value,
    scale: float,
    down: Size,
    across: Size,
    ratio: int,
) -> Lowered:
    def pool(region: _Region) -> Term:
        return _mean_of_samples(region, ratio, is_aligned=True)

    return _each_region(context, images, boxes, scale, pool, is_position_sensitive=True), None


def _roi_pool(context: Context, images: Value, boxes: Value, scale: float, *_: Size) -> Lowered:
    pooled = _each_region(context, images, boxes, scale, _pool_windows, is_position_sensitive=False)
    return pooled, None


def _ps_roi_pool(context: Context, images: Value, boxes: Value, scale: float, *_: Size) -> Lowered:
    pooled = _each_region(context, images, boxes, scale, _pool_windows, is_position_sensitive=True)
    return pooled, None


TABLE: Table = {
    "torchvision::roi_align": _roi_align,
    "torchvision::ps_roi_align": _ps_roi_align,
    "torchvision::roi_pool": _roi_pool,
    "torchvision::ps_roi_pool": _ps_roi_pool,
}
