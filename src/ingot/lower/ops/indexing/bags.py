"""Embedding bags: rows are gathered, then scattered into their bags with a combiner."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ingot.ir.dtypes import DType
from ingot.ir.functions import COMBINERS
from ingot.ir.graph import TensorType, Value
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context, DeclinedError, Table
from ingot.lower.ops.common import along_axis, arange, check, demand_at_most, finish, operand
from ingot.lower.ops.indexing.gathering import embedding_backward, slices, take_slices
from ingot.lower.ops.reduction.scans import running
from ingot.lower.ops.rule_helpers import aten, in_float32
from ingot.lower.ops.terms import Term, where
from ingot.lower.policy.registry import Category

_SUM, _MEAN, _MAX = range(3)
"""The values of the `mode` argument."""


def _rows(source: Term, index: Term) -> Term:
    return Term(source.builder, take_slices(source.builder, source.value, 0, index.value))


def _collect(rows: Term, bags: Term, count: Size, combiner: str, drops: bool = True) -> Term:
    """Combines the rows of each bag. It `drops` those of a further bag, numbered `count`."""
    builder, identity = rows.builder, COMBINERS[combiner].identity(rows.dtype)
    base = builder.full((count + int(drops), *rows.shape[1:]), identity, rows.dtype)
    selection = slices(builder, base, 0, bags.value, wraps=False)
    totals = selection.write(builder, base, rows.value, combiner)
    return Term(builder, builder.slice(totals, 0, 0, count))


def _column(x: Term) -> Term:
    return x.reshape((*x.shape, 1))


def _bag_numbers(offsets: Term, count: Size, length: Size) -> Term:
    """Numbers the bag of each of `length` indices. `offsets` may end with `length` itself."""
    builder = offsets.builder

    def part(start: Size, size: Size) -> Term:
        return Term(builder, builder.slice(offsets.value, 0, start, size))

    demand_at_most(builder, 1, offsets.shape[0], "embedding_bag needs an offset")
    gaps = offsets.shape[0] - 1
    check(part(0, 1).equals(0), "the first offset of embedding_bag is not 0")
    check(part(0, gaps) <= part(1, gaps), "the offsets of embedding_bag decrease")
    ends = part(count, offsets.shape[0] - count).equals(length)
    check(ends, "with include_last_offset, the last offset is not the number of indices")
    starts = part(0, count)
    ones = Term(builder, builder.full(starts.shape, 1, DType.int64))
    return running(_collect(ones, starts, length, "add"), "add", 0) - 1


def _lengths(offsets: Term, count: Size, length: Size) -> Term:
    builder = offsets.builder
    end = builder.iota((1,), length)
    ends = builder.slice(builder.concat([offsets.value, end], 0), 0, 1, count)
    return Term(builder, ends) - Term(builder, builder.slice(offsets.value, 0, 0, count))


def _maxima(rows: Term, index: Term, bags: Term, count: Size) -> tuple[Term, Term]:
    """Returns each bag's maxima and their first indices. As in eager, only a leading NaN wins."""
    builder, length = rows.builder, rows.shape[0]

    def padded(x: Term) -> Term:
        return Term(builder, builder.pad(x.value, 0, 0, 1, 0))

    at = arange(builder, length, DType.int64)
    leads = _rows(padded(_collect(at, bags, count, "min")), bags).equals(at)
    rows = where(rows.is_nan() & ~_column(leads), float("-inf"), rows)
    peaks = _collect(rows, bags, count, "max")
    wins = rows.equals(_rows(padded(peaks), bags)) | rows.is_nan()
    places = Term(builder, along_axis(builder, at.value, 0, rows.shape))
    first = _collect(where(wins, places, length), bags, count, "min").clamp(high=length)
    winners = _rows(padded(index), first.reshape((first.value.type.numel,)))
    return peaks, winners.reshape(first.shape)


def _embedding_bag(
    context: Context,
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    include_last_offset: bool,
    padding_idx: int,
) -> Sequence[Value | None]:
    """Returns the bags, and then the tensors that the backward pass needs."""
    builder, count = context.builder, context.result.shape[0]
    index = operand(context, indices, DType.int64).reshape((indices.type.numel,))
    starts = operand(context, offsets, DType.int64)
    numbers = _bag_numbers(starts, count, index.shape[0])
    pads, rows = padding_idx >= 0, _rows(operand(context, weight), index)
    if pads:
        bags = where(index.equals(padding_idx), count, numbers)
        ones = Term(builder, builder.full(bags.shape, 1, DType.int64))
        members = _collect(ones, bags, count, "add")
    else:
        bags, members = numbers, _lengths(starts, count, index.shape[0])
    winners = members
    if mode == _MAX:
        peaks, winners = _maxima(rows, index, bags, count)
        total = where(_column(members) > 0, peaks, 0)
    else:
        scaled = rows * operand(context, weights).reshape((*index.shape, 1)) if weights else rows
        total = _collect(scaled, bags, count, "add", drops=pads)
        if mode == _MEAN:
            total = total / _column(members.clamp(low=1).cast(total.dtype))
    extras = numbers, members, winners
    return [finish(context, total), *map(_auxiliary, extras, context.results[1:])]


def _auxiliary(x: Term, result: TensorType | None) -> Value:
    """Pads or empties an auxiliary result, as eager does with those that a mode does not use."""
    assert result is not None
    builder = x.builder
    if 0 in result.shape:
        return builder.full(result.shape, 0, result.dtype)
    return builder.pad(x.cast(result.dtype).value, 0, 0, result.shape[0] - x.shape[0], 0)


TABLE: Table = {"_embedding_bag _embedding_bag_forward_only": _embedding_bag}


GRADIENTS = Category("backward")


def _bags_from_offsets(gradient: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """Recomputes the bag of each index, since the forward pass does not always save it."""
    starts = offsets[: gradient.shape[0]]
    marks = starts.new_zeros(indices.shape[0] + 1).index_add(0, starts, torch.ones_like(starts))
    return marks[:-1].cumsum(0) - 1


@GRADIENTS.rule(aten._embedding_bag_backward.default)
@in_float32
def embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    bag_sizes: Tensor,
    winners: Tensor,
    count: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_idx: int,
) -> Tensor:
    if sparse or by_frequency:
        raise DeclinedError("sparse and scale_grad_by_freq are not supported; turn them off")
    members = bag_sizes[: gradient.shape[0], None]
    if mode == _MAX:
        shares = torch.where(members > 0, gradient, 0)
        weight = gradient.new_zeros(count, gradient.shape[1])
        return weight.scatter_add(0, torch.where(members > 0, winners, 0).long(), shares)
    shares = gradient / members.clamp(min=1) if mode == _MEAN else gradient
    rows = shares.index_select(0, _bags_from_offsets(gradient, indices, offsets))
    rows = rows if weights is None else rows * weights[:, None]
    return embedding_backward(rows, indices, count, padding_idx, False)


@GRADIENTS.rule(aten._embedding_bag_per_sample_weights_backward.default)
@in_float32
def embedding_bag_weights_backward(
    gradient: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    mode: int,
    padding_idx: int,
) -> Tensor:
    rows = gradient.index_select(0, _bags_from_offsets(gradient, indices, offsets))
    return torch.where(indices == padding_idx, 0, (rows * weight.index_select(0, indices)).sum(1))
