"""Estimates what a layer would lose if it took bytes, and chooses each tensor's grid by that."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ingot.ir.dtypes import Array
from ingot.passes.quantize.byte_tensors import Grid
from ingot.passes.quantize.integer_filters import in_kernel_order
from ingot.passes.quantize.layers import Layer
from ingot.passes.quantize.quantize_weights import suits_rounding
from ingot.passes.quantize.rounding import LARGEST_BYTE
from ingot.passes.quantize.routes import Route
from ingot.passes.quantize.statistics import Smoothing, Statistics

_SMOOTHINGS = tuple(map(Smoothing, (0, 0.3, 0.6, 1)))
"""Each is more likely to clip an input that the samples lack, which no estimate shows."""
_LAST_SMOOTHINGS = (Smoothing(0.5, shared=0), Smoothing(1, shared=0))
"""These would clip sparse features, so they are only for a layer that would stay in float32."""
_LEAST_SMOOTHING_GAIN = 1.1
SMALL_ERROR = 0.035
"""Relative to a layer's result. Up to this, sparse features get no more smoothing, and a linear
layer does not round on each call instead."""
LARGEST_ERROR = 0.08


@dataclass(eq=False)
class Observed:
    """What may become bytes. The entry points that share layers each have a value for it."""

    statistics: Statistics
    readers: list["Reader"] = field(default_factory=list)
    smoothing: Smoothing = _SMOOTHINGS[0]

    @property
    def grid(self) -> Grid:
        return self.statistics.grid(0, self.smoothing)


class Reader:
    """A layer that could take bytes, and estimates of what it would lose."""

    def __init__(self, layer: Layer, route: Route, tensors: Sequence[Observed]) -> None:
        self.layer, self.tensors, self._route = layer, tensors, route

    def reads_like(self, other: "Reader") -> bool:
        channels = [np.arange(len(x.statistics.low)) for x in self.tensors]
        return self.tensors == other.tensors and np.array_equal(
            self._route.gather(iter(channels)), other._route.gather(iter(channels))
        )

    def by_channel(self, name: str) -> Array:
        return self._route.gather(getattr(x.statistics, name) for x in self.tensors)

    def static_error(self) -> float:
        steps = self._route.gather(x.grid.scales for x in self.tensors)
        noise = self.by_channel("density") * steps.astype(np.float64) ** 2 / 12
        return self._error(noise, steps, fits_pairs=True)

    def has_alternative(self, static_error: float) -> bool:
        return min(static_error, self.dynamic_error()) <= LARGEST_ERROR

    def dynamic_error(self) -> float:
        if not suits_rounding(self.layer):
            return np.inf
        noise = self.by_channel("dynamic_noise")
        return self._error(noise, np.ones(len(noise), np.float32), fits_pairs=False)

    def _error(self, noise: Array, factors: Array, fits_pairs: bool) -> float:
        """Takes the channels to be independent. `factors` are folded into the weights."""
        geometry, filters = self.layer.geometry, self.layer.filters()
        gains = np.einsum("gtio,gtio->gi", filters, filters).reshape(-1)
        variance = self.by_channel("variance")
        rows = in_kernel_order(geometry, filters * geometry.by_channel(factors))
        peaks = np.abs(rows).max(1)
        if fits_pairs:
            peaks = np.maximum(peaks, np.abs(rows[:, ::2] + rows[:, 1::2]).max(1))
        steps = (peaks.astype(np.float64) / LARGEST_BYTE).reshape(geometry.groups, -1)
        met = geometry.by_channel(variance / factors.astype(np.float64) ** 2).sum((1, 2, 3))
        lost = gains @ noise + geometry.taps * met @ (steps**2 / 12).sum(1)
        return float(np.sqrt(lost / max(gains @ variance, 1e-300)))


def is_usable(tensor: Observed) -> bool:
    return tensor.statistics.rows > 0 and tensor.statistics.is_finite


def choose_smoothing(tensor: Observed, readers: Sequence[Reader]) -> None:
    """Takes the mildest, unless a stronger one gains enough."""
    best, least = _SMOOTHINGS[0], np.inf
    for smoothing in (*_SMOOTHINGS, *_LAST_SMOOTHINGS):
        if smoothing in _LAST_SMOOTHINGS and all(x.has_alternative(least) for x in readers):
            break
        tensor.smoothing = smoothing
        error = max(reader.static_error() for reader in readers)
        if error * _LEAST_SMOOTHING_GAIN < least:
            best, least = smoothing, error
        if least <= SMALL_ERROR and tensor.statistics.is_sparse:
            break
    tensor.smoothing = best
