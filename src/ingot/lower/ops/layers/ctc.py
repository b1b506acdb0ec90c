"""Connectionist temporal classification: a sum over alignments, as a loop over time.

The states of a target are its labels with a blank before, between and after them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.functions import Scalar
from ingot.ir.graph import Value
from ingot.ir.sizes import Size, Symbol
from ingot.lower.lowering import Context, Table
from ingot.lower.ops.common import arange, check, finish, operand
from ingot.lower.ops.indexing.gathering import IndexedElements, elements
from ingot.lower.ops.layers.losses import MEAN, NONE, SUM
from ingot.lower.ops.movement.views import flip
from ingot.lower.ops.reduction.scans import log_add_exp, running
from ingot.lower.ops.terms import Term, where

_LOG_ZERO = -math.inf


def _shifted(x: Term, by: int, fill: Scalar) -> Term:
    """Shifts the states `by` places to the right, or to the left if that is negative."""
    padded = x.builder.pad(x.value, 1, max(by, 0), max(-by, 0), fill)
    return Term(x.builder, x.builder.slice(padded, 1, max(-by, 0), x.shape[1]))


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


@dataclass(frozen=True)
class _Alignments:
    scores: Term
    """[time, batch, classes]"""
    labels: Term
    lengths: Term
    counts: Term

    @staticmethod
    def of(
        context: Context,
        log_probs: Value,
        targets: Value,
        input_lengths: Value | Sequence[int],
        target_lengths: Value | Sequence[int],
        blank: int,
    ) -> "_Alignments":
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
        return _Alignments(scores, labels, lengths, counts)

    @property
    def states(self) -> Term:
        return arange(self.scores.builder, self.labels.shape[1], DType.int64)

    def walk(self, backward: bool = False, keeps: bool = False) -> list[Term]:
        """Returns the log-probability of the paths into each state, [batch, states], at the end.

        With `keeps`, also that at each time. Backward, it leaves out the score of that time.
        """
        builder, time, way = self.scores.builder, self.scores.shape[0], -1 if backward else 1
        skips = self.labels.differs(_shifted(self.labels, 2 * way, -1))

        def step(body: Builder, count: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
            now = time - 1 - count if backward else count
            before, frame = Term(body, carried[0]), body.select(self.scores.value, 0, now)
            near, far = (_shifted(before, by * way, _LOG_ZERO) for by in (1, 2))
            adjacent = log_add_exp(before, near)
            reached = log_add_exp(adjacent, where(Term(body, skips.value), far, _LOG_ZERO))
            emitted = Term(body, elements(body, frame, 1, self.labels.value).read(body, frame))
            after = where(Term(body, self.lengths.value) > now, reached + emitted, before)
            return [after.value, (reached if backward else after).value][: 1 + keeps]

        is_first = self.states.equals(self.counts * 2 if backward else 0)
        first = where(is_first, self.scores.lift(0), _LOG_ZERO)
        start = builder.broadcast(first.value, self.labels.shape)
        end, *kept = builder.loop(time, [start], step)
        kept = [flip(builder, x, [0]) for x in kept] if backward else kept
        return [Term(builder, x) for x in (end, *kept)]

    def log_likelihood(self) -> Term:
        (end,), last = self.walk(), self.counts * 2
        finals = (where(self.states.equals(last - back), end, _LOG_ZERO) for back in (0, 1))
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
    paths = _Alignments.of(context, log_probs, targets, input_lengths, target_lengths, blank)
    loss = -paths.log_likelihood()
    if zero_infinity:
        loss = where(loss.equals(math.inf), 0, loss)
    if reduction == MEAN:
        loss = (loss / paths.counts.clamp(low=1).cast(loss.dtype)).mean([0])
    elif reduction == SUM:
        loss = loss.reduce("add", [0])
    return finish(context, loss.reshape(context.result.shape))


def _each_loss(
    context: Context,
    scores: Value,
    targets: Value,
    lengths: Value,
    counts: Value,
    blank: int,
    _: bool,
) -> Value:
    return _ctc_loss(context, scores, targets, lengths, counts, blank, NONE, False)


def _gradient(
    context: Context,
    gradient: Value,
    log_probs: Value,
    targets: Value,
    lengths: Value,
    counts: Value,
    blank: int,
    zero_infinity: bool,
) -> Value:
    """As in eager, it is the gradient for the logits if `log_probs` is their `log_softmax`."""
    paths = _Alignments.of(context, log_probs, targets, lengths, counts, blank)
    builder, scores = context.builder, paths.scores
    joint = paths.walk(keeps=True)[1] + paths.walk(backward=True, keeps=True)[1]
    # Each time is normalized by its own sum, which cancels much of the rounding along the way.
    peaks = joint.reduce("max", [2])
    weights = (joint - peaks).map("exp")
    labels = builder.broadcast(paths.labels.value, weights.shape)
    blanks = builder.full(scores.shape, 0, scores.dtype)
    sums = elements(builder, blanks, 2, labels).write(builder, blanks, weights.value, "add")
    slopes = scores.map("exp") - Term(builder, sums) / weights.reduce("add", [2])
    slopes = where(scores.equals(_LOG_ZERO), math.nan, slopes)  # Eager divides 0 by 0 there.
    times = arange(builder, scores.shape[0], DType.int64).reshape((scores.shape[0], 1, 1))
    scaled = slopes * operand(context, gradient).reshape(paths.lengths.shape)
    scaled = where(peaks.equals(_LOG_ZERO), 0, scaled) if zero_infinity else scaled
    return finish(context, where(times < paths.lengths, scaled, 0))


TABLE: Table = {
    "ctc_loss.IntList ctc_loss.Tensor": _ctc_loss,
    "ingot_ctc::loss": _each_loss,
    "ingot_ctc::loss_backward": _gradient,
}
