"""Bags of embeddings: rows are gathered, then scattered into their bags with a combiner."""

from collections.abc import Sequence

from ingot.ir.dtypes import DType
from ingot.ir.functions import COMBINERS
from ingot.ir.graph import TensorType, Value
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context
from ingot.lower.ops.common import along, check, counting, demand_at_most, finish, operand, table
from ingot.lower.ops.indexing.gathering import slices
from ingot.lower.ops.reduction.scans import running
from ingot.lower.ops.terms import Term, where

_SUM, _MEAN, _MAX = range(3)


def _rows(source: Term, index: Term) -> Term:
    builder = source.builder
    selection = slices(builder, source.value, 0, index.value, wraps=False)
    return Term(builder, selection.read(builder, source.value))


def _collect(rows: Term, bags: Term, count: Size, combiner: str) -> Term:
    """Combines the rows of each bag. Those of the bag numbered `count` are dropped."""
    builder, identity = rows.builder, COMBINERS[combiner].identity(rows.dtype)
    base = builder.full((count + 1, *rows.shape[1:]), identity, rows.dtype)
    selection = slices(builder, base, 0, bags.value, wraps=False)
    totals = selection.write(builder, base, rows.value, combiner)
    return Term(builder, builder.slice(totals, 0, 0, count))


def _column(x: Term) -> Term:
    return x.reshape((*x.shape, 1))


def _bag_numbers(offsets: Term, count: Size, length: Size) -> Term:
    """The bag of each of `length` indices. `offsets` may end with `length` itself."""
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


def _maxima(rows: Term, index: Term, bags: Term, count: Size) -> tuple[Term, Term]:
    """The maxima and the indices that first reach them. As in eager, only a leading NaN counts."""
    builder, length = rows.builder, rows.shape[0]

    def padded(x: Term) -> Term:
        return Term(builder, builder.pad(x.value, 0, 0, 1, 0))

    at = counting(builder, length, DType.int64)
    leads = _rows(padded(_collect(at, bags, count, "min")), bags).equals(at)
    rows = where(rows.is_nan() & ~_column(leads), float("-inf"), rows)
    peaks = _collect(rows, bags, count, "max")
    wins = rows.equals(_rows(padded(peaks), bags)) | rows.is_nan()
    places = Term(builder, along(builder, at.value, 0, rows.shape))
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
    """The results after the first are for the backward pass."""
    builder, count = context.builder, context.result.shape[0]
    index = operand(context, indices, DType.int64).reshape((indices.type.numel,))
    numbers = _bag_numbers(operand(context, offsets, DType.int64), count, index.shape[0])
    bags = where(index.equals(padding_idx), count, numbers) if padding_idx >= 0 else numbers
    ones = Term(builder, builder.full(bags.shape, 1, DType.int64))
    rows, members = _rows(operand(context, weight), index), _collect(ones, bags, count, "add")
    winners = members
    if mode == _MAX:
        peaks, winners = _maxima(rows, index, bags, count)
        total = where(_column(members) > 0, peaks, 0)
    else:
        scaled = rows * operand(context, weights).reshape((*index.shape, 1)) if weights else rows
        total = _collect(scaled, bags, count, "add")
        if mode == _MEAN:
            total = total / _column(members.clamp(low=1).cast(total.dtype))
    extras = numbers, members, winners
    return [finish(context, total), *map(_fitted, extras, context.results[1:])]


def _fitted(x: Term, result: TensorType | None) -> Value:
    """Eager leaves out or pads the results that a mode has no use for."""
    assert result is not None
    builder = x.builder
    if 0 in result.shape:
        return builder.full(result.shape, 0, result.dtype)
    return builder.pad(x.cast(result.dtype).value, 0, 0, result.shape[0] - x.shape[0], 0)


TABLE = table({"_embedding_bag _embedding_bag_forward_only": _embedding_bag})
