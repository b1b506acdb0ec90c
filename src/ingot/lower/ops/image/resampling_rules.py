"""Rules for interpolation and sampling grids."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot.lower.ops.image import filters
from ingot.lower.ops.image.filters import FilterKernel, Resize, Taps
from ingot.lower.ops.image.grids import Samples
from ingot.lower.ops.rule_helpers import in_float32, laid_along, larger, number, surely, truncated
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category(
    "resampling",
    curated="""
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d
    """,
)


@dataclass(frozen=True)
class Method:
    kernel: FilterKernel
    antialias: bool = False

    def passes(
        self,
        sizes: Sequence[int],
        lengths: Sequence[int],
        aligned: bool,
        factors: Sequence[float | None],
        dtype: torch.dtype,
        backward: bool = False,
    ) -> Iterator[tuple[int, Taps]]:
        """The taps for each axis that changes, innermost first.

        A factor close to 1 may leave an axis its size. Eager's kernels differ on whether it is
        then copied, and the backward pass of the plain cubic copies only if neither axis changes.
        """
        exact = dtype if dtype.is_floating_point else torch.float64
        resizes = {
            dim: Resize(sizes[dim], lengths[dim], aligned, factor_of(factors, lengths, dim), exact)
            for dim in range(-1, -len(lengths) - 1, -1)
        }
        is_plain_cubic = self.kernel is filters.CUBIC and dtype.is_floating_point
        copies = not is_plain_cubic and not (self.antialias and backward)
        for dim, resize in resizes.items():
            if surely(resize.size == resize.length) and (copies or resize.factor is None):
                continue
            if is_plain_cubic and backward:
                copied = resizes[-1].keeps_size & resizes[-2].keeps_size
            else:
                copied = resize.keeps_size if copies else number(False, torch.bool)
            taps = resize.antialiased if self.antialias else resize.plain
            yield dim, taps(self.kernel, copied)


def factor_of(factors: Sequence[float | None], lengths: Sequence[int], dim: int) -> float | None:
    """Trailing arguments that are None may have been left out."""
    return (*factors, *[None] * len(lengths))[len(lengths) + dim]


METHODS = {
    name: method
    for name, method in {
        "upsample_linear1d": Method(filters.LINEAR),
        "upsample_bilinear2d": Method(filters.LINEAR),
        "upsample_trilinear3d": Method(filters.LINEAR),
        "upsample_bicubic2d": Method(filters.CUBIC),
        "_upsample_bilinear2d_aa": Method(filters.LINEAR, antialias=True),
        "_upsample_bicubic2d_aa": Method(filters.SMOOTH_CUBIC, antialias=True),
        "_upsample_lanczos2d_aa": Method(filters.LANCZOS, antialias=True),
    }.items()
    if hasattr(aten, name)
}


def _interpolation(method: Method) -> Callable[..., Tensor]:
    @in_float32
    def interpolate(source: Tensor, lengths: list[int], aligned: bool, *factors: float) -> Tensor:
        result = source.clone()
        for dim, taps in method.passes(source.shape, lengths, aligned, factors, source.dtype):
            apply = taps.apply if source.is_floating_point() else taps.apply_to_bytes
            result = apply(result, dim)
        return result

    return interpolate


def _with_listed_factors(operator: Any) -> Callable[..., Tensor]:
    def interpolate(
        source: Tensor, lengths: list[int] | None, aligned: bool, factors: list[float] | None
    ) -> Tensor:
        if lengths is None:
            pairs = zip(source.shape[2:], factors or (), strict=True)
            lengths = [truncated(size * factor) for size, factor in pairs]
        result: Tensor = operator(source, lengths, aligned, *factors or ())
        return result

    return interpolate


for _name, _method in METHODS.items():
    _packet = getattr(aten, _name)
    RULES.rule(_packet.default)(_interpolation(_method))
    RULES.rule(_packet.vec)(_with_listed_factors(_packet.default))


@RULES.rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
@in_float32
def grid_sampler(image: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    values = Samples(image, grid, mode, padding, aligned).values()
    return values.reshape(*image.shape[:2], *grid.shape[1:-1])


def _identity_grid(lengths: Sequence[int], aligned: bool, dtype: torch.dtype) -> Tensor:
    """[*lengths, rank + 1]: the coordinates of each pixel, innermost first, and then a 1."""
    columns = [torch.ones(lengths, dtype=dtype)]
    for axis, length in enumerate(lengths):
        doubled = 2 * torch.arange(length) - (length - 1)
        centres = doubled.to(dtype) / larger(length - aligned, 1)
        columns.insert(0, laid_along(centres, axis - len(lengths)).expand(lengths))
    return torch.stack(columns, -1)


@RULES.rule(aten.affine_grid_generator.default)
@in_float32
def affine_grid(theta: Tensor, size: list[int], aligned: bool) -> Tensor:
    pixels = _identity_grid(size[2:], aligned, theta.dtype)
    return (pixels[..., None, :] * theta[(slice(None), *[None] * len(size[2:]))]).sum(-1)
