"""Rules for order statistics and for counting. Equal elements keep their order."""

import torch
from torch import Tensor

from ingot.lower.ops.rule_helpers import check, number, surely
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("sorting")

_FEW = 32
"""Up to this many candidates, comparing with each beats sorting them."""


def _sorted_rows(source: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The values and their positions, with `dim` moved to the end."""
    rows = source.movedim(dim, -1) if source.ndim else source[None]
    return rows.sort(dim=-1, stable=True)


def _ranked(
    rows: tuple[Tensor, Tensor], rank: Tensor, dim: int, keepdim: bool, source: Tensor
) -> tuple[Tensor, Tensor]:
    """The value and the position at one rank of each sorted row."""
    values, positions = (x.gather(-1, rank.expand(*x.shape[:-1], 1)) for x in rows)
    if keepdim and source.ndim:
        return values.movedim(-1, dim), positions.movedim(-1, dim)
    return values.squeeze(-1), positions.squeeze(-1)


@RULES.rule(aten.kthvalue.default)
def kthvalue(source: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _ranked(_sorted_rows(source, dim), number(k - 1), dim, keepdim, source)


@RULES.rule(aten.median.dim)
def median(source: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of two middles, or the first NaN."""
    rows = _sorted_rows(source, dim)
    numbers, length = (~rows[0].isnan()).sum(-1, keepdim=True), rows[0].shape[-1]
    rank = torch.where(numbers < length, numbers, (numbers - 1) // 2)
    return _ranked(rows, rank, dim, keepdim, source)


@RULES.rule(aten.nanmedian.dim)
def nanmedian(source: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    rows = _sorted_rows(source, dim)
    numbers = (~rows[0].isnan()).sum(-1, keepdim=True)
    return _ranked(rows, (numbers - 1).clamp(min=0) // 2, dim, keepdim, source)


def _of_all(source: Tensor, ignore_nan: bool) -> Tensor:
    """The median of nothing is NaN, cast to the dtype."""
    nothing = torch.full((1,), torch.nan).to(source.dtype)
    flat = source.reshape(-1)
    ordered, numbers = flat.sort().values, (~flat.isnan()).sum()
    defined = numbers > 0 if ignore_nan else numbers == flat.shape[0]
    rank = torch.where(defined, (numbers + 1) // 2, 0)
    return torch.cat([nothing, ordered]).gather(0, rank)


@RULES.rule(aten.median.default)
def median_of_all(source: Tensor) -> Tensor:
    return _of_all(source, ignore_nan=False)


@RULES.rule(aten.nanmedian.default)
def nanmedian_of_all(source: Tensor) -> Tensor:
    return _of_all(source, ignore_nan=True)


@RULES.rule(aten.mode.default)
def mode(source: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The end of the first of the longest runs of equal values."""
    rows = _sorted_rows(source, dim)
    at = torch.arange(rows[0].shape[-1])
    starts = torch.where(rows[0] != rows[0].roll(1, -1), at, 0).cummax(-1).values
    return _ranked(rows, (at - starts).argmax(-1, keepdim=True), dim, keepdim, source)


@RULES.rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(
    source: Tensor, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    return torch.searchsorted(boundaries, source, out_int32=out_int32, right=right)


@RULES.rule(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(
    elements: Tensor | float,
    candidates: Tensor | float,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> Tensor:
    if not isinstance(elements, Tensor) or not isinstance(candidates, Tensor):
        equal = elements == candidates
        assert isinstance(equal, Tensor)
        found = equal if isinstance(elements, Tensor) else equal.any()
    elif surely(candidates.numel() > _FEW):
        dtype = torch.promote_types(elements.dtype, candidates.dtype)
        ordered, sought = candidates.reshape(-1).to(dtype).sort().values, elements.to(dtype)
        # A search that meets NaN turns the wrong way.
        searched = ordered.nan_to_num(torch.inf, torch.inf, -torch.inf)
        at = torch.searchsorted(searched, sought).clamp(max=ordered.shape[0] - 1)
        found = ordered.take(at) == sought
    else:
        found = (elements[..., None] == candidates.reshape(-1)).any(-1)
    return ~found if invert else found


@RULES.rule(aten.histc.default)
def histc(source: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    flat = source.reshape(-1)
    first, last = number(low, source.dtype), number(high, source.dtype)
    if low == high:
        if not surely(flat.shape[0] == 0):
            first, last = flat.amin(), flat.amax()
        margin = (first == last).to(source.dtype)
        first, last = first - margin, last + margin
    check(first.isfinite() & last.isfinite() & (first <= last), "histc needs a finite range")
    inside = (flat >= first) & (flat <= last)
    place = torch.where(inside, (flat - first) * number(bins, source.dtype) / (last - first), 0)
    counts = torch.zeros(bins, dtype=torch.int64)
    return counts.index_add(0, place.long().clamp(0, bins - 1), inside.long()).to(source.dtype)
