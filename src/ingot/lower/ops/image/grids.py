"""Grid sampling and its gradients, and affine grids.

The tensors of taps are [batch, taps, points], or can broadcast to that.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ingot.lower.ops.image.filters import cubic
from ingot.lower.ops.rule_helpers import aten, in_float32, move_last_axis, scalar, sym_max
from ingot.lower.policy.registry import Category

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@dataclass(frozen=True)
class _Axis:
    places: Tensor
    """Pixel positions as floats, which may lie outside the image or be NaN."""
    weights: Tensor
    slopes: Tensor
    """The derivatives of the weights with respect to the grid."""


def _pad_position(
    position: Tensor, size: int, padding: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Maps a position into the image as the padding mode says. Also returns the derivative."""
    slope = torch.ones_like(position)
    if padding == _ZEROS:
        return position, slope
    if padding == _REFLECTION:
        low = 0 if aligned else -0.5
        period, distance = scalar(2 * (size - aligned), position.dtype), (position - low).abs()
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
        places, _ = _pad_position(position.floor() + offsets, size, padding, aligned)
        return _Axis(places, cubic(away.abs()), _cubic_slope(away.abs()) * away.sign())
    position, slope = _pad_position(position, size, padding, aligned)
    if mode == _NEAREST:
        return _Axis(position.round(), torch.ones_like(position), torch.zeros_like(position))
    offsets, share = torch.arange(2)[:, None], position - position.floor()
    weights = torch.where(offsets == 0, 1 - share, share)
    return _Axis(position.floor() + offsets, weights, slope * (2 * offsets - 1))


def _outer(combine: Callable[[Tensor, Tensor], Tensor], axes: Sequence[Tensor]) -> Tensor:
    """Combines the axes' taps in every way, as an outer product does."""
    return functools.reduce(lambda x, y: combine(x[:, :, None], y[:, None]).flatten(1, 2), axes)


class _Samples:
    def __init__(self, image: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> None:
        self._image, self._axes, self._scales = image, [], []
        points, places, insides = grid.flatten(1, -2)[:, None], [], []
        for axis, size in enumerate(image.shape[2:]):
            shifted, scale = points[..., -1 - axis] + 1, scalar(size - aligned, grid.dtype) / 2
            position = shifted * scale
            if not aligned:
                position = self._centred(shifted, scale)
            taps = _axis(position, size, mode, padding, aligned)
            insides.append((taps.places >= 0) & (taps.places < size))
            stride = functools.reduce(operator.mul, image.shape[3 + axis :], 1)
            places.append(torch.where(insides[-1], taps.places, 0).long() * stride)
            self._axes.append(taps)
            self._scales.append(scale)
        self._inside, self._places = _outer(torch.logical_and, insides), _outer(torch.add, places)

    def _centred(self, shifted: Tensor, scale: Tensor) -> Tensor:
        """Computes `shifted * scale - 0.5`. Eager's 2-D kernel rounds once, which decides ties."""
        if self._image.ndim == 4:
            return (shifted.double() * scale.double() - 0.5).to(shifted.dtype)
        return shifted * scale - 0.5

    def _weights(self, differentiated: int | None = None) -> Tensor:
        factors = [
            taps.slopes * scale if axis == differentiated else taps.weights
            for axis, (taps, scale) in enumerate(zip(self._axes, self._scales, strict=True))
        ]
        weights = _outer(torch.mul, factors)
        # Where the grid is not finite, eager gives NaN for two axes and 0 for three.
        return (weights if len(factors) == 2 else torch.where(self._inside, weights, 0))[:, None]

    def _indices(self) -> Tensor:
        return self._places.flatten(1)[:, None].expand(-1, self._image.shape[1], -1)

    def _pixels(self) -> Tensor:
        """Gathers [batch, channels, taps, points], with zeros outside the image."""
        gathered = self._image.flatten(2).gather(2, self._indices())
        shape = (*self._image.shape[:2], *self._places.shape[1:])
        return torch.where(self._inside[:, None], gathered.reshape(shape), 0)

    def values(self) -> Tensor:
        """Returns the samples, [batch, channels, points]. The gradients below take that shape."""
        return (self._pixels() * self._weights()).sum(2)

    def image_gradient(self, gradient: Tensor) -> Tensor:
        shares = torch.where(self._inside[:, None], gradient[:, :, None] * self._weights(), 0)
        planes = torch.zeros_like(self._image).flatten(2)
        return planes.scatter_add(2, self._indices(), shares.flatten(2)).reshape(self._image.shape)

    def grid_gradient(self, gradient: Tensor) -> Tensor:
        tap_gradients = (self._pixels() * gradient[:, :, None]).sum(1, keepdim=True)
        axes = reversed(range(len(self._axes)))
        return torch.stack([(tap_gradients * self._weights(axis)).sum((1, 2)) for axis in axes], -1)


RULES = Category("resampling")


@RULES.rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
@in_float32
def grid_sampler(image: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    values = _Samples(image, grid, mode, padding, aligned).values()
    return values.reshape(*image.shape[:2], *grid.shape[1:-1])


def _identity_grid(lengths: Sequence[int], aligned: bool, dtype: torch.dtype) -> Tensor:
    """Returns [*lengths, rank + 1]: each pixel's coordinates, innermost first, and then a 1."""
    columns = [torch.ones(lengths, dtype=dtype)]
    for axis, length in enumerate(lengths):
        doubled = 2 * torch.arange(length) - (length - 1)
        centres = doubled.to(dtype) / sym_max(length - aligned, 1)
        columns.insert(0, move_last_axis(centres, axis - len(lengths)).expand(lengths))
    return torch.stack(columns, -1)


@RULES.rule(aten.affine_grid_generator.default)
@in_float32
def affine_grid(theta: Tensor, size: list[int], aligned: bool) -> Tensor:
    pixels = _identity_grid(size[2:], aligned, theta.dtype)
    return (pixels[..., None, :] * theta[(slice(None), *[None] * len(size[2:]))]).sum(-1)


GRADIENTS = Category("backward")


@GRADIENTS.rule(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
@in_float32
def grid_sampler_backward(
    gradient: Tensor,
    image: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    aligned: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor]:
    samples, flat = _Samples(image, grid, mode, padding, aligned), gradient.flatten(2)
    of_image = samples.image_gradient(flat) if wanted[0] else None
    return of_image, samples.grid_gradient(flat).reshape(grid.shape)
