"""What calibration learns of a tensor, and the grids of bytes that it may choose from."""

from typing import NamedTuple

import numpy as np

from ingot.ir.dtypes import Array
from ingot.ir.hot.quantized import Rounding, round_inputs
from ingot.passes.quantize.byte_tensors import LARGEST, Grid

_MOST_ROWS = 512
"""Of each sample, for the means. The ranges see all rows."""
_OUTLYING = 4
"""A row counts for at most this many times the median's energy. Otherwise the few huge tokens of a
transformer would hide what rounding does to all the others."""
_HEADROOM, _SPARSE_HEADROOM = 2, 3
"""A channel's range is this much wider than in the samples, up to the range of the whole tensor."""
_NARROWEST = 1 / 256


class Smoothing(NamedTuple):
    """How far channels get ranges of their own. As in SmoothQuant, the weights make up for it."""

    strength: float = 0
    """At 0 all share one range, and at 1 each has what it needs."""
    shared: float = 0.9
    """This share of the channels keeps a common range. One that is quiet in the samples may
    well be loud for other inputs."""


class Statistics:
    """Each array has an element for each channel."""

    def __init__(self, channels: int) -> None:
        self.low, self.high = np.zeros(channels, np.float32), np.zeros(channels, np.float32)
        self.is_finite, self.rows = True, 0
        self._totals = np.zeros((5, channels))

    def add(self, tensor: Array, axis: int) -> None:
        rows = np.moveaxis(tensor, axis, -1).reshape(-1, len(self.low))
        if not len(rows):
            return
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self.is_finite = bool(np.isfinite(self.high - self.low).all())
        if not self.is_finite:
            return
        chosen = np.random.default_rng(self.rows).permutation(len(rows))[:_MOST_ROWS]
        rows = rows[chosen]
        squares = np.square(rows, dtype=np.float64)
        energies = squares.sum(1)
        typical = np.median(energies[energies > 0]) if energies.any() else 1
        shares = 1 / np.maximum(1, energies / (_OUTLYING * typical))
        missed = np.square(round_inputs(rows, Rounding.BYTES_BY_64) - rows, dtype=np.float64)
        self._totals[:3] += [np.sqrt(shares) @ rows, shares @ squares, shares @ missed]
        self._totals[3:] += [rows.sum(0), np.count_nonzero(rows, 0)]
        self.rows += len(rows)

    @property
    def mean(self) -> Array:
        return np.asarray(self._totals[3] / self.rows)

    @property
    def is_sparse(self) -> bool:
        """Whether it looks rectified. Such features fire for few inputs, so samples miss peaks."""
        return bool(np.quantile(-self.low, 0.9) <= np.quantile(self.high, 0.9) / 4)

    @property
    def density(self) -> Array:
        """The share of elements that are not zero, which is exact on any grid."""
        return np.asarray(self._totals[4] / self.rows)

    @property
    def variance(self) -> Array:
        """Or a share of the mean square, if that is more: a constant is worth keeping too."""
        level, square = self._totals[:2] / self.rows
        return np.asarray(np.maximum(square - level**2, square / 16))

    @property
    def dynamic_noise(self) -> Array:
        """The mean square of the error, if each row is rounded by groups on each call."""
        return np.asarray(self._totals[2] / self.rows)

    def grid(self, axis: int, smoothing: Smoothing) -> Grid:
        lowest, highest = self.low.min(), self.high.max()
        widest, own = max(float(highest) - float(lowest), 1e-20), self.high - self.low
        headroom = _SPARSE_HEADROOM if self.is_sparse else _HEADROOM
        needed = headroom * np.maximum(own, np.quantile(own, smoothing.shared))
        shares = np.clip(needed / widest, _NARROWEST, 1) ** smoothing.strength
        widths = (widest * shares).astype(np.float32)
        starts = np.minimum((self.low + self.high - widths) / 2, highest - widths)
        scales = widths / LARGEST
        return Grid(axis, scales, np.rint(-np.maximum(starts, lowest) / scales).clip(0, LARGEST))
