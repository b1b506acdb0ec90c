"""Connectionist temporal classification: a sum over alignments, as a loop over time.

The states of a target are its labels with a blank before, between and after them.
"""

import math
from collections.abc import Sequence

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.functions import Scalar
from ingot.ir.graph import Value
from ingot.ir.sizes import Size, Symbol
from ingot.lower.lowering import Context, Table
from ingot.lower.ops.common import arange, check, finish, operand
from ingot.lower.ops.indexing.gathering import IndexedElements, elements
from ingot.lower.ops.layers.losses import MEAN, SUM
from ingot.lower.ops.reduction.scans import log_add_exp, running
from ingot.lower.ops.terms import Term, where

_LOG_ZERO = -math.inf


def _shifted(x: Term, by: int, fill: Scalar) -> Term:
    """Shifts the states `by` places to the right."""
    padded = x.builder.pad(x.value, 1, by, 0, fill)
    return Term(x.builder, x.builder.slice(padded, 1, 0, x.shape[1]))


def _column(context: Context, lengths: Value | Sequence[int], batch: Size, most: Size) -> Term:
    builder = context.builder
    if not isinstance(lengths, Value):
        lengths = builder.concat([builder.iota((1,), length) for length in lengths], 0)
    column = operand(context, lengths, DType.int64).reshape((batch, 1))
    check((column >= 0) & (column <= most), "a length given to ctc_loss is out of range")
    return column


def _labels(targets: Term, counts: Term, time: Size, blank: int) -> Term:
    """Returns each state's label, [batch, states]. `targets` is padded rows, or one flat list."""
    builder, rank = targets.builder, len(targets.shape)
    # An input cannot emit more labels than it has time steps.
    states = arange(builder, 2 * sizes.minimum(targets.shape[-1], time) + 1, DType.int64)
    place = (states + 1).map("shift_right", 1)
    is_label = (states & 1).equals(1) & (place <= counts)
    if rank == 1:
        place = place + running(counts, "add", 0) - counts
    picks = (*indexing.axes(is_label.shape)[: rank - 1], None)
    padded = builder.pad(targets.value, rank - 1, 1, 0, blank)
    selection = IndexedElements(picks, (where(is_label, place, 0).value,))
    return Term(builder, selection.read(builder, padded))


def _log_likelihood(scores: Term, labels: Term, lengths: Term, counts: Term) -> Term:
    builder, skips = scores.builder, labels.differs(_shifted(labels, 2, -1))

    def step(body: Builder, now: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
        before, frame = Term(body, carried[0]), body.select(scores.value, 0, now)
        near, far = (_shifted(before, by, _LOG_ZERO) for by in (1, 2))
        adjacent = log_add_exp(before, near)
        reached = log_add_exp(adjacent, where(Term(body, skips.value), far, _LOG_ZERO))
        emitted = Term(body, elements(body, frame, 1, labels.value).read(body, frame))
        return [where(Term(body, lengths.value) > now, reached + emitted, before).value]

    states = arange(builder, labels.shape[1], DType.int64)
    first = where(states.equals(0), scores.lift(0), _LOG_ZERO)
    start = builder.broadcast(first.value, labels.shape)
    end = Term(builder, builder.loop(scores.shape[0], [start], step)[0])
    finals = (where(states.equals(counts * 2 - back), end, _LOG_ZERO) for back in (0, 1))
    return log_add_exp(*(final.reduce("max", [1]) for final in finals))


def _ctc_loss(
    context: Context,
    log_probs: Value,
    targets: Value,
    input_lengths: Value | Sequence[int],
    target_lengths: Value | Sequence[int],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Value:
    time, *rows, classes = log_probs.shape
    batch = sizes.product(rows)
    lengths = _column(context, input_lengths, batch, time)
    counts = _column(context, target_lengths, batch, targets.shape[-1])
    if targets.rank == 1:
        whole = counts.reduce("add", [0]).equals(targets.shape[0])
        check(whole, "the target lengths of ctc_loss do not add up to the number of labels")
    else:
        context.builder.demand_equal(targets.shape[0], batch)
    labels = _labels(operand(context, targets, DType.int64), counts, time, blank)
    scores = operand(context, log_probs).reshape((time, batch, classes))
    loss = -_log_likelihood(scores, labels, lengths, counts)
    if zero_infinity:
        loss = where(loss.equals(math.inf), 0, loss)
    if reduction == MEAN:
        loss = (loss / counts.clamp(low=1).cast(loss.dtype)).mean([0])
    elif reduction == SUM:
        loss = loss.reduce("add", [0])
    return finish(context, loss.reshape(context.result.shape))


TABLE: Table = {"ctc_loss.IntList ctc_loss.Tensor": _ctc_loss}
