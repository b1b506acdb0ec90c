"""Histograms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot.lower.ops.rule_helpers import assert_all, aten, scalar, statically
from ingot.lower.policy.registry import Category

RULES = Category("reduction")

Limits = Sequence[float] | None


def _even_edges(points: Tensor, bins: list[int], *, range: Limits = None, **_: Any) -> list[Tensor]:
    edges = []
    for axis, count in enumerate(bins):
        if range is None and not statically(points.numel() == 0):
            low, high = points[..., axis].amin(), points[..., axis].amax()
        else:
            limits = range[2 * axis : 2 * axis + 2] if range else (0, 1)
            low, high = (points.new_full((), x, dtype=torch.float64) for x in limits)
        is_valid = low.isfinite() & high.isfinite() & (low <= high)
        assert_all(is_valid, "a histogram needs a finite range")
        margin = (low == high).double() / 2
        edges.append(torch.linspace(low - margin, high + margin, count + 1, dtype=points.dtype))
    return edges


def _count_in_bins(
    points: Tensor, bins: list[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    """Counts points. A bin includes its lower edge, and the last one also its upper edge."""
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
    return _count_in_bins(source.reshape(-1, 1), [bins], **rest), bins.clone()


@RULES.rule(aten.histogram.bin_ct)
def even_histogram(
    source: Tensor, bins: int = 100, *, range: Limits = None, **rest: Any
) -> tuple[Tensor, Tensor]:
    return histogram(source, *_even_edges(source.reshape(-1, 1), [bins], range=range), **rest)


SORTING = Category("sorting")


@SORTING.rule(aten.histc.default)
def histc(source: Tensor, bins: int, low: float, high: float) -> Tensor:
    flat = source.reshape(-1)
    first, last = scalar(low, source.dtype), scalar(high, source.dtype)
    if low == high:
        if not statically(flat.shape[0] == 0):
            first, last = flat.amin(), flat.amax()
        margin = (first == last).to(source.dtype)
        first, last = first - margin, last + margin
    assert_all(first.isfinite() & last.isfinite() & (first <= last), "histc needs a finite range")
    inside = (flat >= first) & (flat <= last)
    place = torch.where(inside, (flat - first) * scalar(bins, source.dtype) / (last - first), 0)
    counts = torch.zeros(bins, dtype=torch.int64)
    return counts.index_add(0, place.long().clamp(0, bins - 1), inside.long()).to(source.dtype)
