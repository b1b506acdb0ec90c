"""Numbers that are known at compile time and vary along at most one axis, as scales do."""

from typing import NamedTuple

import numpy as np

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import Array, DType, storage
from ingot.ir.graph import Value, Weight
from ingot.ir.primitives import View
from ingot.ir.sizes import Shape, Size
from ingot.passes.graph.constants import contents, is_known
from ingot.passes.graph.repeats import varying_axes, without_repeats


class Channels(NamedTuple):
    axis: int | None
    values: Array
    """A vector along that axis, or without one a single element."""


def channels_of(value: Value) -> Channels | None:
    varying = varying_axes(value)
    if len(varying) > 1 or not is_known(vector := without_repeats(Builder(), value, varying)):
        return None
    return Channels(next(iter(varying), None), contents(vector).reshape(-1))


def positions(formula: Size, shape: Shape) -> Channels | None:
    """The values of a formula of the axes of `shape`, if it depends on at most one."""
    used, counters = sizes.symbols(formula), indexing.axes(shape)
    if isinstance(formula, int):
        return Channels(None, np.array([formula]))
    for axis, (counter, extent) in enumerate(zip(counters, shape, strict=True)):
        if used == {counter} and isinstance(extent, int):
            steps = np.arange(extent)
            return Channels(axis, np.asarray(sizes.evaluate(formula, lambda _: steps)))  # noqa: B023
    return None


def through_view(view: View, axis: int | None) -> Channels | None:
    """Where the channels along an axis of its operand lie in a view, and which each is."""
    return positions(0 if axis is None else view.index[axis], view.shape)


def spread(
    builder: Builder, channels: Channels, shape: Shape, dtype: DType = DType.float32
) -> Value:
    """Broadcasts them. They are data, so that new weights or samples change no code."""
    axis, values = channels
    if not values.any():
        return builder.full(shape, 0, dtype)
    at = 0 if axis is None else indexing.axes(shape)[axis]
    return builder.view(vector(builder, values, dtype), shape, (at,))


def vector(builder: Builder, values: Array, dtype: DType = DType.float32) -> Value:
    return builder.constant(Weight("", dtype, values.astype(storage(dtype))))
