"""Connectionist temporal classification: sums over alignments, as loops over time.

The states of a target are its labels with a blank before, between and after them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ingot.frontend.lowering import Context
from ingot.frontend.lowerings.common import (
    along,
    counting,
    demand_at_most,
    finish,
    operand,
    rounded,
    table,
)
from ingot.frontend.lowerings.gathering import Selection, elements
from ingot.frontend.lowerings.scans import log_add_exp, running
from ingot.frontend.lowerings.terms import Term, where
from ingot.frontend.lowerings.views import flip, repeat_each, swap
from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.functions import Scalar
from ingot.ir.graph import Value
from ingot.ir.sizes import Size, Symbol

_NEVER = -math.inf


def _shifted(x: Term, by: int, fill: Scalar) -> Term:
    """Moves the states `by` places toward the end, or if that is negative toward the start."""
    padded = x.builder.pad(x.value, 1, max(by, 0), max(-by, 0), fill)
    return Term(x.builder, x.builder.slice(padded, 1, max(-by, 0), x.shape[1]))


@dataclass(frozen=True)
class _Lattice:
    scores: Term
    """[time, batch, classes]"""
    labels: Term
    """[batch, states]"""
    lengths: Term
    """[batch, 1]: the steps of each input."""
    last: Term
    """[batch, 1]: the last state of each target."""

    @property
    def states(self) -> Term:
        return counting(self.labels.builder, self.labels.shape[1], DType.int64)

    @property
    def selection(self) -> Selection:
        """The score of each state at each time."""
        builder, shape = self.scores.builder, (self.scores.shape[0], *self.labels.shape)
        labels = builder.broadcast(self.labels.value, shape)
        return elements(builder, self.scores.value, 2, labels)

    @property
    def emissions(self) -> Term:
        builder = self.scores.builder
        return Term(builder, self.selection.read(builder, self.scores.value))

    def paths(self, direction: int) -> tuple[Term, Term]:
        """The log probability of all paths to each state, or from it, at the end and each time."""
        builder, time = self.scores.builder, self.scores.shape[0]
        emissions = where(self.states <= self.last, self.emissions, _NEVER)
        skips = self.labels.differs(_shifted(self.labels, 2 * direction, -1))

        def step(body: Builder, counter: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
            now = counter if direction > 0 else time - 1 - counter
            before = Term(body, carried[0])
            near, far = (_shifted(before, by * direction, _NEVER) for by in (1, 2))
            far = where(Term(body, skips.value), far, _NEVER)
            emitted = Term(body, body.select(emissions.value, 0, now))
            after = log_add_exp(log_add_exp(before, near), far) + emitted
            within = Term(body, self.lengths.value) > now
            return where(within, after, before).value, where(within, after, _NEVER).value

        origin = self.states.equals(self.last * int(direction < 0))
        start = where(origin, self.scores.lift(0), _NEVER)
        end, steps = builder.loop(time, [start.value], step)
        return Term(builder, end), Term(builder, flip(builder, steps, [0] if direction < 0 else []))


def _lattice(
    context: Context,
    scores: Value,
    targets: Value,
    input_lengths: Sequence[int],
    target_lengths: Sequence[int],
    blank: int,
    states: Size,
) -> _Lattice:
    builder = context.builder

    def column(numbers: Sequence[int]) -> Term:
        builder.demand_equal(len(numbers), scores.shape[1])
        return Term(builder, builder.concat([builder.iota((1, 1), n) for n in numbers], 0))

    demand_at_most(builder, max(input_lengths), scores.shape[0], "an input of ctc_loss is so long")
    counts, longest = column(target_lengths), states // 2
    labels = Term(builder, builder.full((scores.shape[1], states), blank, DType.int64))
    if longest != 0:
        place = counting(builder, longest, DType.int64)
        used = place < counts
        at = place + running(counts, "add", 0) - counts if targets.rank == 1 else place
        picks = (*indexing.axes(used.shape)[: targets.rank - 1], None)
        picked = Selection(picks, (where(used, at, 0).value,)).read(builder, targets)
        given = where(used, operand(context, picked, DType.int64), blank).value
        doubled = builder.pad(repeat_each(builder, given, 1, 2), 1, 0, 1, blank)
        is_label = (counting(builder, states, DType.int64) & 1).equals(1)
        labels = where(is_label, Term(builder, doubled), blank)
    return _Lattice(operand(context, scores), labels, column(input_lengths), counts * 2)


def _ctc_loss(
    context: Context,
    scores: Value,
    targets: Value,
    input_lengths: Sequence[int],
    target_lengths: Sequence[int],
    blank: int,
    zero_infinity: bool,
) -> Sequence[Value]:
    states = 2 * max(target_lengths) + 1
    lattice = _lattice(context, scores, targets, input_lengths, target_lengths, blank, states)
    end, steps = lattice.paths(1)
    finals = (where(lattice.states.equals(lattice.last - back), end, _NEVER) for back in (0, 1))
    loss = -log_add_exp(*(final.reduce("max", [1], keep_axes=False) for final in finals))
    return rounded(context, loss, Term(end.builder, swap(end.builder, steps.value, 0, 1)))


def _ctc_loss_backward(
    context: Context,
    gradient: Value,
    scores: Value,
    targets: Value,
    input_lengths: Sequence[int],
    target_lengths: Sequence[int],
    loss: Value,
    forward: Value,
    blank: int,
    zero_infinity: bool,
) -> Value:
    """As in eager, this is the gradient for the logits under a log-softmax."""
    builder, states = context.builder, forward.shape[2]
    lattice = _lattice(context, scores, targets, input_lengths, target_lengths, blank, states)
    losses, scale = (operand(context, x).reshape((*x.shape, 1)) for x in (loss, gradient))
    through = operand(context, swap(builder, forward, 0, 1)) + lattice.paths(-1)[1]
    shares = (through + losses - lattice.emissions).map("exp")
    shares = where(lattice.states <= lattice.last, shares, 0)
    nothing = builder.full(scores.shape, 0, shares.dtype)
    expected = Term(builder, lattice.selection.write(builder, nothing, shares.value, "add"))
    time = counting(builder, scores.shape[0], DType.int64).value
    counts = Term(builder, along(builder, time, 0, scores.shape)) < lattice.lengths
    impossible = losses.equals(math.inf)
    result = where(impossible, math.nan, (lattice.scores.map("exp") - expected) * scale)
    return finish(context, where(counts & ~impossible if zero_infinity else counts, result, 0))


TABLE = table({"_ctc_loss": _ctc_loss, "_ctc_loss_backward": _ctc_loss_backward})
