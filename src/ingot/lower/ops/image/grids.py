"""The pixels that each point of a sampling grid reads, for the forward and backward passes.

Tensors here are [batch, taps, points], or can broadcast to that.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ingot.lower.ops.image.filters import cubic
from ingot.lower.ops.rule_helpers import number

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@dataclass(frozen=True)
class _Axis:
    places: Tensor
    """Whole numbers, which may lie outside of the image or be NaN."""
    weights: Tensor
    slopes: Tensor
    """The derivatives of the weights by the grid."""


def _confined(position: Tensor, size: int, padding: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """The position that padding reads in place of this one, and the derivative of that."""
    slope = torch.ones_like(position)
    if padding == _ZEROS:
        return position, slope
    if padding == _REFLECTION:
        low = 0 if aligned else -0.5
        period, distance = number(2 * (size - aligned), position.dtype), (position - low).abs()
        outward = distance - (distance / period).trunc() * period
        slope = torch.where((outward > period - outward) ^ (position < low), -slope, slope)
        position = torch.minimum(outward, period - outward) + low
    inside = (position > 0) & (position < size - 1)
    return torch.where(position > 0, position, 0).clamp(max=size - 1), torch.where(inside, slope, 0)


def _cubic_slope(distance: Tensor, a: float = -0.75) -> Tensor:
    near = (3 * (a + 2) * distance - 2 * (a + 3)) * distance
    return torch.where(distance < 1, near, (3 * a * distance - 10 * a) * distance + 8 * a)


def _axis(position: Tensor, size: int, mode: int, padding: int, aligned: bool) -> _Axis:
    if mode == _CUBIC:
        offsets = torch.arange(-1, 3)[:, None]
        away = position - position.floor() - offsets
        places, _ = _confined(position.floor() + offsets, size, padding, aligned)
        return _Axis(places, cubic(away.abs()), _cubic_slope(away.abs()) * away.sign())
    position, slope = _confined(position, size, padding, aligned)
    if mode == _NEAREST:
        return _Axis(position.round(), torch.ones_like(position), torch.zeros_like(position))
    offsets, share = torch.arange(2)[:, None], position - position.floor()
    weights = torch.where(offsets == 0, 1 - share, share)
    return _Axis(position.floor() + offsets, weights, slope * (2 * offsets - 1))


def _across(combine: Callable[[Tensor, Tensor], Tensor], axes: Sequence[Tensor]) -> Tensor:
    """Combines each tap of each axis with each of the others'."""
    return functools.reduce(lambda x, y: combine(x[:, :, None], y[:, None]).flatten(1, 2), axes)


class Samples:
    def __init__(self, image: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> None:
        self._image, self._axes, self._scales = image, [], []
        points, places, insides = grid.flatten(1, -2)[:, None], [], []
        for axis, size in enumerate(image.shape[2:]):
            shifted, scale = points[..., -1 - axis] + 1, number(size - aligned, grid.dtype) / 2
            position = shifted * scale
            if not aligned:
                position = self._centred(shifted, scale)
            taps = _axis(position, size, mode, padding, aligned)
            insides.append((taps.places >= 0) & (taps.places < size))
            stride = functools.reduce(operator.mul, image.shape[3 + axis :], 1)
            places.append(torch.where(insides[-1], taps.places, 0).long() * stride)
            self._axes.append(taps)
            self._scales.append(scale)
        self._inside, self._places = _across(torch.logical_and, insides), _across(torch.add, places)

    def _centred(self, shifted: Tensor, scale: Tensor) -> Tensor:
        """Eager's kernel for two axes rounds this once, which decides ties for the nearest."""
        if self._image.ndim == 4:
            return (shifted.double() * scale.double() - 0.5).to(shifted.dtype)
        return shifted * scale - 0.5

    def _weights(self, differentiated: int | None = None) -> Tensor:
        factors = [
            taps.slopes * scale if axis == differentiated else taps.weights
            for axis, (taps, scale) in enumerate(zip(self._axes, self._scales, strict=True))
        ]
        weights = _across(torch.mul, factors)
        # Where the grid is not finite, eager gives NaN for two axes and 0 for three.
        return (weights if len(factors) == 2 else torch.where(self._inside, weights, 0))[:, None]

    def _indices(self) -> Tensor:
        return self._places.flatten(1)[:, None].expand(-1, self._image.shape[1], -1)

    def _pixels(self) -> Tensor:
        """[batch, channels, taps, points]"""
        picked = self._image.flatten(2).gather(2, self._indices())
        shape = (*self._image.shape[:2], *self._places.shape[1:])
        return torch.where(self._inside[:, None], picked.reshape(shape), 0)

    def values(self) -> Tensor:
        """[batch, channels, points], like the gradients that the next two take."""
        return (self._pixels() * self._weights()).sum(2)

    def image_gradient(self, gradient: Tensor) -> Tensor:
        shares = torch.where(self._inside[:, None], gradient[:, :, None] * self._weights(), 0)
        planes = torch.zeros_like(self._image).flatten(2)
        return planes.scatter_add(2, self._indices(), shares.flatten(2)).reshape(self._image.shape)

    def grid_gradient(self, gradient: Tensor) -> Tensor:
        pulls = (self._pixels() * gradient[:, :, None]).sum(1, keepdim=True)
        axes = reversed(range(len(self._axes)))
        return torch.stack([(pulls * self._weights(axis)).sum((1, 2)) for axis in axes], -1)
