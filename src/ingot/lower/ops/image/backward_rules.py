"""Rules for the gradients of pooling, padding and resampling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot.lower.ops.image.filters import Resize, accumulate
from ingot.lower.ops.image.grids import Samples
from ingot.lower.ops.image.resampling_rules import METHODS, Method, factor_of
from ingot.lower.ops.rule_helpers import (
    ceil_divide,
    in_float32,
    laid_along,
    per_axis,
    picked,
    surely,
)
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("backward")


def _max_pool_backward(rank: int) -> Callable[..., Tensor]:
    @in_float32
    def backward(gradient: Tensor, source: Tensor, *others: Any) -> Tensor:
        """The last argument holds the positions of the maxima."""
        planes = gradient.new_zeros(*source.shape[:-rank], math.prod(source.shape[-rank:]))
        filled = planes.scatter_add(-1, others[-1].flatten(-rank), gradient.flatten(-rank))
        return filled.reshape(source.shape)

    return backward


def _repeated(gradient: Tensor, dim: int, times: int) -> Tensor:
    """The windows tile their input, so no index is needed."""
    shape = list(gradient.unsqueeze(dim).shape)
    shape[dim] = times
    return gradient.unsqueeze(dim).expand(shape).flatten(dim - 1, dim)


def _from_windows(gradient: Tensor, dim: int, first: Tensor, last: Tensor, most: int) -> Tensor:
    """Each element sums the windows that hold it. Unlike a scatter, this runs in parallel."""
    final = gradient.shape[dim] - 1
    windows = first + torch.arange(most)[:, None]
    shares = picked(gradient, windows.clamp(max=final), dim)
    return torch.where(laid_along(windows <= last.clamp(max=final), dim), shares, 0).sum(dim - 1)


def _average_pool_backward(rank: int) -> Callable[..., Tensor]:
    @in_float32
    def backward(
        gradient: Tensor,
        source: Tensor,
        taps: list[int],
        steps: list[int],
        padding: list[int],
        ceil_mode: bool,
        counts_padding: bool,
        divisor: int | None,
    ) -> Tensor:
        settings = (per_axis(row, rank) for row in (taps, steps or taps, padding))
        for dim, width, step, margin in zip(range(-rank, 0), *settings, strict=True):
            size, count = source.shape[dim], gradient.shape[dim]
            if divisor is None:
                starts, counted = torch.arange(count) * step - margin, margin * counts_padding
                lengths = (starts + width).clamp(max=size + counted) - starts.clamp(min=-counted)
                gradient = gradient / laid_along(lengths, dim)
            if step == width and margin == 0 and surely(size == count * step):
                gradient = _repeated(gradient, dim, step)
            else:
                at = torch.arange(size) + margin
                first = ((at - width) // step + 1).clamp(min=0)
                gradient = _from_windows(gradient, dim, first, at // step, ceil_divide(width, step))
        return gradient if divisor is None else gradient / divisor

    return backward


def _adaptive_average_pool_backward(rank: int) -> Callable[..., Tensor]:
    @in_float32
    def backward(gradient: Tensor, source: Tensor) -> Tensor:
        for dim in range(-rank, 0):
            size, count = source.shape[dim], gradient.shape[dim]
            if surely(count == 1) or surely(size % count == 0):
                gradient = _repeated(gradient / (size // count), dim, size // count)
                continue
            window, at = torch.arange(count), torch.arange(size)
            lengths = ((window + 1) * size + count - 1) // count - window * size // count
            holders = at * count // size, ((at + 1) * count - 1) // size
            shares = gradient / laid_along(lengths, dim)
            gradient = _from_windows(shares, dim, *holders, ceil_divide(count, size) + 1)
        return gradient

    return backward


def _padding_backward(place: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    """`place` tells which element is read at a position, given the last that there is."""

    @in_float32
    def backward(gradient: Tensor, source: Tensor, amounts: list[int]) -> Tensor:
        for back, before in enumerate(amounts[::2], 1):
            size, at = source.shape[-back], torch.arange(gradient.shape[-back]) - before
            gradient = accumulate(gradient, place(at, size - 1), -back, size)
        return gradient

    return backward


def _nearest_backward(centred: bool) -> Callable[..., Tensor]:
    @in_float32
    def backward(gradient: Tensor, lengths: list[int], shape: list[int], *factors: Any) -> Tensor:
        for dim in range(-len(lengths), 0):
            size, length = shape[dim], lengths[dim]
            factor = factor_of(factors, lengths, dim)
            if surely(length == 2 * size) and factor in (None, 2):
                gradient = torch.unflatten(gradient, dim, (size, 2)).sum(dim)
            else:
                places = Resize(size, length, False, factor, torch.float32).nearest(centred)
                gradient = accumulate(gradient, places, dim, size)
        return gradient

    return backward


def _interpolation_backward(method: Method) -> Callable[..., Tensor]:
    @in_float32
    def backward(
        gradient: Tensor, lengths: list[int], shape: list[int], aligned: bool, *factors: float
    ) -> Tensor:
        for dim, taps in method.passes(
            shape, lengths, aligned, factors, gradient.dtype, backward=True
        ):
            gradient = taps.transpose(gradient, dim, shape[dim])
        return gradient.clone()

    return backward


@RULES.rule(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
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
    samples, flat = Samples(image, grid, mode, padding, aligned), gradient.flatten(2)
    of_image = samples.image_gradient(flat) if wanted[0] else None
    return of_image, samples.grid_gradient(flat).reshape(grid.shape)


def _register(names: str, rule: Callable[..., Tensor]) -> None:
    RULES.rule(*(getattr(aten, f"{name}_backward").default for name in names.split()))(rule)


for _n in (2, 3):
    _maxima = f"max_pool{_n}d_with_indices adaptive_max_pool{_n}d fractional_max_pool{_n}d"
    _register(_maxima, _max_pool_backward(_n))
    _register(f"avg_pool{_n}d", _average_pool_backward(_n))
    _register(f"_adaptive_avg_pool{_n}d", _adaptive_average_pool_backward(_n))
for _n in (1, 2, 3):
    _register(
        f"reflection_pad{_n}d", _padding_backward(lambda at, end: end - (end - at.abs()).abs())
    )
    _register(f"replication_pad{_n}d", _padding_backward(lambda at, end: at.clamp(0, end)))
    _register(f"upsample_nearest{_n}d", _nearest_backward(centred=False))
    _register(f"_upsample_nearest_exact{_n}d", _nearest_backward(centred=True))
for _name, _method in METHODS.items():
    _register(_name, _interpolation_backward(_method))
