"""Sorting, searching and order statistics. Sorts are stable, and NaN is the largest value."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS, DType
from ingot.ir.graph import Value
from ingot.ir.primitives import Argselect, Argsort, Bitcast
from ingot.ir.sizes import Size, Symbol
from ingot.lower.lowering import Context, RefusedError, Table
from ingot.lower.ops.common import Argument, axis_of, demand_at_most, finish, operand
from ingot.lower.ops.elementwise.promotion import common_dtype
from ingot.lower.ops.indexing.gathering import IndexedElements, elements, with_an_axis
from ingot.lower.ops.rule_helpers import aten, scalar, statically
from ingot.lower.ops.terms import Term, where
from ingot.lower.policy.registry import Category

_SAME_WIDTH = {
    DType.float32: (DType.int32, 2**31 - 1),
    DType.float64: (DType.int64, 2**63 - 1),
}
"""For each float dtype, the integer dtype of the same width and its largest value."""


def _keys(x: Term) -> Term:
    """Maps `x` to int64 keys in the same order. The two zeros are equal, and so are all NaNs."""
    if x.dtype is DType.uint64:
        return x.cast(DType.int64).map("xor", -(2**63))
    if x.dtype not in FLOATS:
        return x.cast(DType.int64)
    integer, largest = _SAME_WIDTH[x.dtype]
    magnitude = Term(x.builder, x.builder.apply(Bitcast(integer), abs(x).value))
    return where(x.is_nan(), largest, where(x < 0, -magnitude, magnitude)).cast(DType.int64)


def sorted_order(x: Term, axis: int, count: Size, descending: bool) -> Value:
    """The positions of the first `count` sorted elements of each row."""
    keys = _keys(x)
    return x.builder.apply(Argsort(axis, count), (~keys if descending else keys).value)


def _sorted(
    context: Context, source: Value, dim: int, descending: bool, count: Size | None = None
) -> Sequence[Value]:
    """Returns the first `count` sorted elements of each row, or all, and their positions."""
    builder, rows = context.builder, with_an_axis(context.builder, source)
    axis = axis_of(dim, rows.rank)
    count = rows.shape[axis] if count is None else count
    demand_at_most(builder, count, rows.shape[axis], "topk takes no more than there is")
    order = sorted_order(operand(context, rows, rows.dtype), axis, count, descending)
    values = elements(builder, rows, axis, order).read(builder, rows)
    return [builder.reshape(x, context.result.shape) for x in (values, order)]


def _sort(
    context: Context, source: Value, dim: int, descending: bool, **_: object
) -> Sequence[Value]:
    return _sorted(context, source, dim, descending)


def _topk(
    context: Context, source: Value, count: Size, dim: int, largest: bool, _: bool
) -> Sequence[Value]:
    return _sorted(context, source, dim, largest, count)


def _kthvalue(context: Context, source: Value, k: Size, dim: int, _: bool) -> Sequence[Value]:
    builder, rows = context.builder, with_an_axis(context.builder, source)
    axis = axis_of(dim, rows.rank)
    demand_at_most(builder, 1, k, "kthvalue counts from 1")
    demand_at_most(builder, k, rows.shape[axis], "kthvalue takes no more than there is")
    found = builder.apply(Argselect(axis, k - 1), _keys(operand(context, rows, rows.dtype)).value)
    values = elements(builder, rows, axis, found).read(builder, rows)
    return [builder.reshape(x, context.result.shape) for x in (values, found)]


def _bit_length(size: Size) -> Size:
    most = int(sizes.bounds(size)[1]).bit_length()
    return sizes.total(sizes.minimum(size // 2**bit, 1) for bit in range(most))


def _bisect(rows: Value, sought: Term, right: bool) -> Term:
    """Binary search. It probes the same elements as eager, so unsorted rows agree too."""
    builder, length = sought.builder, rows.shape[-1]
    for size, wanted in zip(rows.shape[:-1], sought.shape, strict=False):
        builder.demand_equal(size, wanted)
    picks = (*indexing.axes(sought.shape)[: rows.rank - 1], None)

    def halve(body: Builder, _: Symbol, bounds: Sequence[Value]) -> Sequence[Value]:
        low, high = (Term(body, bound) for bound in bounds)
        middle = (low + high).map("shift_right", 1)
        at = middle.clamp(high=length - 1).value
        probe, target = Term(body, IndexedElements(picks, (at,)).read(body, rows)), sought.value
        stops = probe > Term(body, target) if right else probe >= Term(body, target)
        below = stops | (high <= low)
        return where(below, low, middle + 1).value, where(below, middle, high).value

    bounds = [builder.iota(sought.shape, end) for end in (0, length)]
    found = bounds if length == 0 else builder.loop(_bit_length(length), bounds, halve)
    return Term(builder, found[0])


def _searchsorted(
    context: Context,
    rows: Value,
    sought: Argument,
    *,
    right: bool,
    side: str | None,
    sorter: Value | None,
    **_: bool,
) -> Value:
    if side not in (None, "right") and (right or side != "left"):
        raise RefusedError(f"side='{side}' does not go with right={right}; give only one of them")
    builder, dtype = context.builder, common_dtype(rows, sought)
    if sorter and 0 not in sorter.shape:
        rows = elements(builder, rows, -1, sorter).read(builder, rows)
    rows, targets = operand(context, rows, dtype).value, operand(context, sought, dtype)
    return finish(context, _bisect(rows, targets, right or side == "right"))


TABLE: Table = {
    "sort sort.stable": _sort,
    "topk": _topk,
    "kthvalue": _kthvalue,
    "searchsorted.Tensor searchsorted.Scalar": _searchsorted,
}

RULES = Category("sorting")

_MAX_COMPARED = 32
"""Up to this many candidates, comparing with each beats sorting them."""


def _sorted_rows(source: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns the sorted values and their positions, with `dim` moved to the end."""
    rows = source.movedim(dim, -1) if source.ndim else source[None]
    return rows.sort(dim=-1, stable=True)


def _ranked(
    rows: tuple[Tensor, Tensor], rank: Tensor, dim: int, keepdim: bool, source: Tensor
) -> tuple[Tensor, Tensor]:
    """Picks the value and the position at one rank of each sorted row."""
    values, positions = (x.gather(-1, rank.expand(*x.shape[:-1], 1)) for x in rows)
    if keepdim and source.ndim:
        return values.movedim(-1, dim), positions.movedim(-1, dim)
    return values.squeeze(-1), positions.squeeze(-1)


@RULES.rule(aten.median.dim)
def median(source: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Picks the lower of the two middle values, or the first NaN."""
    length = source.shape[dim] if source.ndim else 1
    values, positions = source.kthvalue((length + 1) // 2, dim, keepdim)
    if not source.is_floating_point():
        return values, positions
    # The maximum is the first NaN too, if there is one.
    largest, where_largest = source.max(dim, keepdim)
    has_nan = largest.isnan()
    return largest.where(has_nan, values), where_largest.where(has_nan, positions)


@RULES.rule(aten.nanmedian.dim)
def nanmedian(source: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    rows = _sorted_rows(source, dim)
    numbers = (~rows[0].isnan()).sum(-1, keepdim=True)
    return _ranked(rows, (numbers - 1).clamp(min=0) // 2, dim, keepdim, source)


def _nothing(dtype: torch.dtype) -> Tensor:
    """The median of no elements."""
    return torch.full((1,), torch.nan).to(dtype)


@RULES.rule(aten.median.default)
def median_of_all(source: Tensor) -> Tensor:
    flat, nothing = source.reshape(-1), _nothing(source.dtype)
    count = flat.shape[0]
    # One more element, which sorts first, gives an empty tensor something to select.
    lowest = -torch.inf if flat.is_floating_point() else torch.iinfo(flat.dtype).min
    middle = torch.cat([flat.new_full((1,), lowest), flat]).kthvalue((count + 3) // 2).values
    return torch.where(flat.isnan().any() | (scalar(count) == 0), nothing[0], middle)


@RULES.rule(aten.nanmedian.default)
def nanmedian_of_all(source: Tensor) -> Tensor:
    flat = source.reshape(-1)
    rank = ((~flat.isnan()).sum() + 1) // 2
    return torch.cat([_nothing(source.dtype), flat.sort().values]).gather(0, rank)


@RULES.rule(aten.mode.default)
def mode(source: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Picks the last element of the first longest run of equal values."""
    rows = _sorted_rows(source, dim)
    at = torch.arange(rows[0].shape[-1])
    starts = torch.where(rows[0] != rows[0].roll(1, -1), at, 0).cummax(-1).values
    return _ranked(rows, (at - starts).argmax(-1, keepdim=True), dim, keepdim, source)


@RULES.rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(source: Tensor, boundaries: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return torch.searchsorted(boundaries, source, out_int32=out_int32, right=right)


@RULES.rule(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(
    values: Tensor | float, candidates: Tensor | float, *, assume_unique: bool, invert: bool
) -> Tensor:
    if not isinstance(values, Tensor) or not isinstance(candidates, Tensor):
        equal = values == candidates
        assert isinstance(equal, Tensor)
        found = equal if isinstance(values, Tensor) else equal.any()
    elif statically(candidates.numel() > _MAX_COMPARED):
        dtype = torch.promote_types(values.dtype, candidates.dtype)
        ordered, sought = candidates.reshape(-1).to(dtype).sort().values, values.to(dtype)
        # A binary search that probes a NaN would go the wrong way.
        searched = ordered.nan_to_num(torch.inf, torch.inf, -torch.inf)
        at = torch.searchsorted(searched, sought).clamp(max=ordered.shape[0] - 1)
        found = ordered.take(at) == sought
    else:
        found = (values[..., None] == candidates.reshape(-1)).any(-1)
    return ~found if invert else found
