"""Interpolation along one axis, as a table of taps that serves the forward and backward passes.

Positions and weights are computed in the precision and the order of eager's CPU kernels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ingot.lower.ops.rule_helpers import (
    accumulate,
    ceil_divide,
    index_axis,
    move_last_axis,
    scalar,
    statically,
    sym_max,
    sym_min,
)

_FEWEST_IN_LANES = 5
_WEIGHT_BITS = 15
_MAX_FRACTION_BITS = 22


def cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys's cubic convolution kernel, for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return torch.where(distance < 1, near, far)


@dataclass(frozen=True)
class FilterKernel:
    radius: int
    weight: Callable[[Tensor], Tensor]
    """Maps a distance, up to the radius, to its weight."""


LINEAR = FilterKernel(1, lambda distance: 1 - distance)
CUBIC = FilterKernel(2, cubic)
SMOOTH_CUBIC = FilterKernel(2, lambda distance: cubic(distance, -0.5))
LANCZOS = FilterKernel(3, lambda distance: distance.sinc() * (distance / 3).sinc())


@dataclass(frozen=True)
class Taps:
    """The input positions that each result reads, and their weights: both [taps, length]."""

    places: Tensor
    weights: Tensor
    are_runs: bool = False
    """Whether each result's places are adjacent, until the last repeats with a weight of 0."""

    def apply(self, source: Tensor, dim: int) -> Tensor:
        """Interpolates along `dim`, which is negative here and in the other methods."""
        count, size = self.places.shape[0], source.shape[-1]
        if (
            dim == -1
            and self.are_runs
            and statically((count >= _FEWEST_IN_LANES) & (count <= size))
        ):
            return self._apply_to_windows(source, count)
        shares = index_axis(source, self.places, dim) * move_last_axis(self.weights, dim)
        return shares.sum(dim - 1, dtype=self.weights.dtype)

    def _apply_to_windows(self, source: Tensor, count: int) -> Tensor:
        """Takes the taps of one result in a vector, which along the last axis needs no gather."""
        starts = self.places[0].clamp(max=source.shape[-1] - count)[:, None]
        tap = starts + torch.arange(count) - self.places[0][:, None]
        inside = (tap >= 0) & (starts + torch.arange(count) <= self.places[-1][:, None])
        weights = self.weights.T.gather(1, tap.clamp(min=0))
        windows = index_axis(source.unfold(-1, count, 1), starts[:, 0], -2)
        if not source.is_floating_point():
            return (windows * weights.where(inside, 0)).sum(-1, dtype=weights.dtype)
        return (windows * weights).where(inside, 0).sum(-1, dtype=weights.dtype)

    def transpose(self, gradient: Tensor, dim: int, size: int) -> Tensor:
        shares = gradient.unsqueeze(dim - 1) * move_last_axis(self.weights, dim)
        return accumulate(shares, self.places, dim, size)

    def apply_to_bytes(self, source: Tensor, dim: int) -> Tensor:
        """Interpolates uint8 in fixed point, with the most fraction bits that fit int16 weights."""
        sums = weights = self.weights
        if not self.are_runs:  # Taps that were clamped to one place are added up, then rounded.
            tap = torch.arange(self.places.shape[0])
            same, earlier = self.places[:, None] == self.places, (tap[:, None] >= tap)[..., None]
            sums = torch.where(same & earlier, self.weights, 0).sum(1)
            weights = torch.where((same & ~earlier).any(1), 0, sums)
        scales = 2.0 ** torch.arange(1, _MAX_FRACTION_BITS + 1, dtype=torch.float64)
        bits = (sums.amax() * scales + 0.5 < 2**_WEIGHT_BITS).sum().int()
        one = torch.ones_like(bits) << bits
        fixed = (weights * one + 0.5 * weights.sign()).int()
        total = replace(self, weights=fixed).apply(source, dim)
        rounded: Tensor = (total + (one >> 1)) >> bits
        return rounded.clamp(0, 255).to(torch.uint8)


@dataclass(frozen=True)
class Resize:
    """The resizing of one axis. `factor`, if the user gave one, need not be `length / size`."""

    size: int
    length: int
    aligned: bool
    factor: float | None
    dtype: torch.dtype

    @property
    def keeps_size(self) -> Tensor:
        return scalar(self.size - self.length) == 0

    @property
    def _uses_factor(self) -> bool:
        return not self.aligned and self.factor is not None and not statically(self.factor <= 0)

    @property
    def _ratio(self) -> tuple[int, int]:
        if self.aligned:
            return (self.size - 1) * sym_min(self.length - 1, 1), sym_max(self.length - 1, 1)
        return self.size, self.length

    @property
    def step(self) -> Tensor:
        """The distance in the input between adjacent elements of the result."""
        if self.factor is not None and self._uses_factor:
            return scalar(self.factor, torch.float64).reciprocal().to(self.dtype)
        above, below = (scalar(x, self.dtype) for x in self._ratio)
        return above / below

    def nearest(self, centred: bool) -> Tensor:
        at = torch.arange(self.length)
        if centred:
            return ((at.double() + 0.5) * self.step).float().long().clamp(max=self.size - 1)
        places = (at.float() * self.step).long().clamp(max=self.size - 1)
        doubles = scalar(self.length - 2 * self.size) == 0
        return torch.where(self.keeps_size, at, torch.where(doubles, at // 2, places))

    def plain(self, kernel: FilterKernel, copied: Tensor) -> Taps:
        """Returns the taps nearest to each position, or the identity if `copied` is true."""
        at = torch.arange(self.length).to(self.dtype)
        position = at * self.step if self.aligned else _fma(at + 0.5, self.step, -0.5)
        position = position.clamp(min=0) if kernel is LINEAR else position
        position = torch.where(copied, at, position)
        first = position.floor().clamp(max=self.size - 1)
        offsets = torch.arange(1 - kernel.radius, 1 + kernel.radius)[:, None]
        weights = kernel.weight((offsets - (position - first).clamp(0, 1)).abs())
        return Taps((first.long() + offsets).clamp(0, self.size - 1), weights)

    def antialiased(self, kernel: FilterKernel, copied: Tensor) -> Taps:
        """Returns the taps of a kernel that is stretched to the step, clipped and normalized."""
        step = torch.where(copied, 1, self.step)
        stretch = step.clamp(min=1)
        reach, centre = stretch * kernel.radius, step * (torch.arange(self.length) + 0.5).to(step)
        first = (centre - reach + 0.5).long().clamp(min=0)
        end = (centre + reach + 0.5).long().clamp(max=self.size)
        places = first + torch.arange(self._widest(kernel))[:, None]
        distance = ((places - centre + 0.5) * stretch.reciprocal()).abs()
        inside = (places < end) & (distance < kernel.radius)
        weights = torch.where(inside, kernel.weight(distance), 0)
        total = weights.sum(0)
        places = torch.minimum(places, end - 1).clamp(min=0)
        return Taps(places, weights / torch.where(total == 0, 1, total), are_runs=True)

    def _widest(self, kernel: FilterKernel) -> int:
        above, below = self._ratio
        if self._uses_factor and isinstance(self.factor, float):
            reach = math.ceil(kernel.radius / self.factor)
        else:
            reach = ceil_divide(kernel.radius * above, below)
        return 2 * sym_max(reach, kernel.radius) + 1


def _fma(left: Tensor, right: Tensor, addend: float) -> Tensor:
    """A fused multiply-add, which rounds only once."""
    return (left.double() * right.double() + addend).to(left.dtype)
