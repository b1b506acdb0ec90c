"""Rules for pooling."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ingot.lower.ops.rule_helpers import check, number
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("pooling", curated="_adaptive_avg_pool2d")


@RULES.rule(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(source: Tensor, indices: Tensor, lengths: list[int], *_: list[int]) -> Tensor:
    """A plane at a time, so that an index past its own plane is an error."""
    rank = len(lengths)
    planes = source.new_zeros(*source.shape[:-rank], math.prod(lengths))
    filled = planes.scatter(-1, indices.flatten(-rank), source.flatten(-rank))
    return filled.reshape(*source.shape[:-rank], *lengths)


def _fractional_starts(samples: Tensor, size: int, taps: int, count: int) -> Tensor:
    """Where the windows start along one axis, given a sample for each plane."""
    at, offsets = torch.arange(count), samples[..., None]
    step = number(size - taps, samples.dtype) / number(count - 1, samples.dtype).clamp(min=1)
    starts = ((at.to(samples.dtype) + offsets) * step).long() - (offsets * step).long()
    starts = torch.where(at == count - 1, size - taps, starts)
    check((starts >= 0) & (starts <= size - taps), "a sample of a pooling is not within [0, 1)")
    return starts


@RULES.rule(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(
    source: Tensor, taps: Sequence[int], counts: Sequence[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    rank = len(taps)
    images = source if source.ndim == rank + 2 else source[None]
    batch, channels, *spatial = images.shape
    # Eager reads the samples of two axes from last to first, and those of three in order.
    samples = samples[:batch].flip(-1) if rank == 2 else samples[:batch]
    at = torch.zeros(batch, channels, 1, 1, dtype=torch.int64)
    for axis, (size, width, count) in enumerate(zip(spatial, taps, counts, strict=True)):
        starts = _fractional_starts(samples[..., axis], size, width, count)
        along = starts[..., None] + torch.arange(width)
        at = at[..., :, None, :, None] * size + along[..., None, :, None, :]
        at = at.flatten(4).flatten(2, 3)
    windows = images.flatten(2).gather(2, at.flatten(2)).reshape(at.shape)
    peaks, places = aten.max_pool2d_with_indices(windows, [1, math.prod(taps)])
    shape = (*source.shape[:-rank], *counts)
    return peaks.reshape(shape), at.flatten(2).gather(2, places.flatten(2)).reshape(shape)
