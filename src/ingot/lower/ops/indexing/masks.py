"""Selection by a mask, and the operators built on it. Their results have sizes from data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ingot.ir import sizes
from ingot.ir.builder import Builder, broadcast_shape
from ingot.ir.dtypes import DType
from ingot.ir.functions import COMBINERS
from ingot.ir.graph import Value
from ingot.ir.primitives import Gather, Scan, Scatter
from ingot.lower.lowering import Context, DeclinedError, Table
from ingot.lower.ops.common import arange
from ingot.lower.ops.reduction.reductions import position_dtype
from ingot.lower.ops.rule_helpers import aten
from ingot.lower.ops.terms import Term, where
from ingot.lower.policy.registry import Category

_MOST_KEY_COLUMNS = 16


def true_positions(builder: Builder, mask: Value) -> Term:
    """The row-major positions of the non-zero elements. This is stream compaction by a scan."""
    length = mask.type.numel
    if length == 0:
        return Term(builder, builder.full((0,), 0, DType.int64))
    chosen = Term(builder, builder.cast(builder.reshape(mask, (length,)), DType.bool))
    ones = chosen.cast(position_dtype(length))
    total = ones.reduce("add", [0], keep_axes=False).cast(DType.int64)
    count = builder.measure(total.value, length, key=mask)
    ranks = Term(builder, builder.apply(Scan(COMBINERS["add"], 0), ones.value))
    # The other elements go to a dummy place in front, so that the loop has no branch.
    places, base = where(chosen, ranks, 0).value, builder.full((count + 1,), 0, DType.int64)
    every = arange(builder, length, DType.int64).value
    compacted = builder.apply(Scatter((None,), wraps=False), base, every, places)
    return Term(builder, builder.slice(compacted, 0, 1, count))


def true_indices(builder: Builder, mask: Value) -> list[Value]:
    """For each axis of `mask`, the indices of its non-zero elements."""
    rest, indices = true_positions(builder, mask), list[Value]()
    for size in reversed(mask.shape[1:]):
        if size == 0:
            indices.insert(0, rest.value)
            continue
        indices.insert(0, rest.map("remainder", size).value)
        rest = rest.map("floor_divide", size)
    return [rest.value, *indices]


def _nonzero(context: Context, source: Value) -> Value:
    builder = context.builder
    indices = true_indices(builder, source)
    (count,) = indices[0].shape
    if not source.rank:
        return builder.full((count, 0), 0, DType.int64)
    return builder.concat([builder.reshape(x, (count, 1)) for x in indices], 1)


def _nonzero_tuple(context: Context, source: Value) -> Sequence[Value]:
    return true_indices(context.builder, source)


def _masked_select(context: Context, source: Value, mask: Value) -> Value:
    builder, shape = context.builder, broadcast_shape(source.shape, mask.shape)
    positions = true_positions(builder, builder.broadcast(mask, shape))
    flat = builder.reshape(builder.broadcast(source, shape), (sizes.product(shape),))
    return builder.apply(Gather((None,), wraps=False), flat, positions.value)


TABLE: Table = {
    "nonzero argwhere": _nonzero,
    "nonzero_numpy where": _nonzero_tuple,
    "masked_select": _masked_select,
}

RULES = Category("sorting")


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finds the runs of equal rows: where each starts, the run of each row, and their lengths."""
    length = rows.shape[0]
    steps = torch.arange(length)
    differs = rows != rows.roll(1, 0)
    is_first = (differs.any(1) if rows.ndim > 1 else differs) | (steps == 0)
    starts = is_first.nonzero()[:, 0]
    ends = torch.cat([starts, starts.new_full((1,), length)]).narrow(0, 1, starts.shape[0])
    return starts, is_first.cumsum(0) - 1, ends - starts


def _unique(
    source: Tensor, dim: int | None, is_sorted: bool, inverse: bool, counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """With `is_sorted` it finds the distinct slices, and without it collapses repeats."""
    slices = source.reshape(-1) if dim is None else source.movedim(dim, 0)
    rows = slices.flatten(1) if slices.ndim > 1 else slices
    order = _lexicographic_order(rows) if is_sorted else None
    starts, mapping, lengths = _runs(rows if order is None else rows.index_select(0, order))
    if order is not None:
        starts = order.index_select(0, starts)
        mapping = torch.zeros_like(mapping).scatter(0, order, mapping)
    values = slices.index_select(0, starts)
    if dim is not None:  # Eager then gives all three, whatever was asked for.
        return values.movedim(0, dim), mapping, lengths
    nothing = mapping.new_zeros(0)
    mapping = mapping.reshape(source.shape) if inverse else nothing
    return values, mapping, lengths if counts else nothing


def _lexicographic_order(rows: Tensor) -> Tensor:
    """A radix sort: one stable sort for each column, from the last."""
    if rows.ndim == 1:
        return rows.argsort(stable=True)
    if not isinstance(columns := rows.shape[1], int) or columns > _MOST_KEY_COLUMNS:
        raise DeclinedError(
            f"its slices must have a static size of at most {_MOST_KEY_COLUMNS}; "
            "combine each into one key"
        )
    order = torch.arange(rows.shape[0])
    for column in reversed(range(columns)):
        keys = rows[:, column].index_select(0, order)
        order = order.index_select(0, keys.argsort(stable=True))
    return order


@RULES.rule(aten._unique2.default)
def unique(
    source: Tensor, sorted: bool, return_inverse: bool, return_counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts even when not asked to, as eager does on the CPU."""
    return _unique(source, None, True, return_inverse, return_counts)


@RULES.rule(aten.unique_dim.default)
def unique_slices(
    source: Tensor, dim: int, sorted: bool, return_inverse: bool, return_counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return _unique(source, dim, True, return_inverse, return_counts)


@RULES.rule(aten.unique_consecutive.default)
def unique_consecutive(
    source: Tensor, return_inverse: bool, return_counts: bool, dim: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    return _unique(source, dim, False, return_inverse, return_counts)


@RULES.rule(aten.bincount.default)
def bincount(source: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    bins = source.long()
    length = torch.cat([bins + 1, bins.new_full((1,), minlength)]).max().item()
    if weights is None:
        weights = torch.ones_like(bins)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(length).index_add(0, bins, weights)  # type: ignore[arg-type]
