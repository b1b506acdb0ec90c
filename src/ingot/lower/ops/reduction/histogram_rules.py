"""Rules for histograms with edges, in any number of dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot.lower.ops.rule_helpers import check, surely
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("reduction")

Limits = Sequence[float] | None


def even_edges(points: Tensor, bins: list[int], *, range: Limits = None, **_: Any) -> list[Tensor]:
    edges = []
    for axis, count in enumerate(bins):
        if range is None and not surely(points.numel() == 0):
            low, high = points[..., axis].amin(), points[..., axis].amax()
        else:
            limits = range[2 * axis : 2 * axis + 2] if range else (0, 1)
            low, high = (points.new_full((), x, dtype=torch.float64) for x in limits)
        check(low.isfinite() & high.isfinite() & (low <= high), "a histogram needs a finite range")
        margin = (low == high).double() / 2
        edges.append(torch.linspace(low - margin, high + margin, count + 1, dtype=points.dtype))
    return edges


def between_edges(
    points: Tensor, bins: list[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    """A bin holds its lower edge, and the last one its upper edge too."""
    shape, rows = [edges.shape[0] - 1 for edges in bins], points.reshape(-1, len(bins))
    weights = rows.new_ones(rows.shape[0]) if weight is None else weight.reshape(-1)
    places, volumes = torch.zeros_like(weights, dtype=torch.int64), points.new_ones(())
    for values, edges, count in zip(rows.unbind(1), bins, shape, strict=True):
        place = torch.searchsorted(edges, values.contiguous(), right=True) - 1
        places = places * count + place.clamp(0, count - 1)
        weights = torch.where((values >= edges[0]) & (values <= edges[-1]), weights, 0)
        volumes = volumes.unsqueeze(-1) * edges.diff()
    totals = points.new_zeros(math.prod(shape)).index_add(0, places, weights).reshape(shape)
    return totals / totals.sum() / volumes if density else totals


@RULES.rule(aten.histogram.bins_tensor)
def histogram(source: Tensor, bins: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
    return between_edges(source.reshape(-1, 1), [bins], **rest), bins.clone()


@RULES.rule(aten.histogram.bin_ct)
def even_histogram(
    source: Tensor, bins: int = 100, *, range: Limits = None, **rest: Any
) -> tuple[Tensor, Tensor]:
    return histogram(source, *even_edges(source.reshape(-1, 1), [bins], range=range), **rest)
