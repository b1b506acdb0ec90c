"""Runs a rewritten loop, and rolls it into a loop of the graph if its count is not known.

The first round always runs by itself. It shows what the loop changes, and gives a type to what has
none before. The body is then traced with parameters in place of all that has differed between
rounds so far, until a round changes nothing else.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ingot import torch_compat
from ingot.capture.flow import markers
from ingot.capture.flow.calls import is_traced
from ingot.capture.flow.choice import LONG_IF_DYNAMIC, LONG_LOOP, OptionalStaging
from ingot.capture.flow.exits import Ending, Exit
from ingot.capture.flow.merging import Merge, PathEnd
from ingot.capture.flow.regions import TraceRegion
from ingot.capture.flow.scalars import boxed
from ingot.capture.flow.signals import FailedPath, RetraceStop, Site, StagingStop, refuse
from ingot.capture.flow.slots import DEAD, JoinSlot
from ingot.capture.flow.staging import Body, Stager
from ingot.torch_compat import facts

_MOST_PEELED = 3
"""After so many rounds by themselves, a loop that cannot be rolled is not tried again."""
_MOST_UNROLLED = 64
"""The rounds that a loop without a count may take, if it cannot be rolled."""
_MOST_ATTEMPTS = 8
_MOST_NESTED = 16
"""Each early exit of an unrolled loop nests the rest. Beyond this many, they are merged."""


@dataclass(frozen=True)
class Rounds:
    test: Callable[[Any], Any]
    """Takes a round's number, and tells whether that round runs."""
    body: Callable[[Any], Exit | None]
    count: Any = None
    """For a loop over a sequence that can be indexed, its length."""
    can_roll: bool = True


class StagedLoop:
    def __init__(
        self,
        stager: Stager,
        site: Site,
        rounds: Rounds,
        optional: OptionalStaging,
        learn: Callable[[BaseException], bool],
    ) -> None:
        """`learn` takes a failure, and tells whether the model can be rewritten to avoid it."""
        self._stager, self._site, self._rounds = stager, site, rounds
        self._optional, self._learn = optional, learn
        self._is_dynamic, self._overtaken = False, set[int]()
        self._stale_results: set[JoinSlot] = set()
        self._depth, self._failures = stager.depth, list[BaseException]()

    def run(self, otherwise: Body | None, rest: Body | None) -> Exit | None:
        """`rest`, the code after the loop, is traced apart for a loop that has no round at all."""
        stager = self._stager
        if rest is None:
            return self._finished(lambda: self._test(0) or self._from_first_round(), otherwise)
        return stager.branch(
            self._site,
            self._rounds.test(0),
            lambda: self._finished(self._from_first_round, otherwise) or rest(),
            lambda: (otherwise() if otherwise else None) or rest(),
        )

    def _finished(self, rounds: Body, otherwise: Body | None) -> Exit | None:
        stager, site, self._depth = self._stager, self._site, self._stager.depth
        ending = stager.joined(rounds, (Exit.BREAK, Exit.DONE))
        if otherwise is None or Exit.DONE not in ending.exits:
            return stager.dispatch(
                ending.renamed({Exit.BREAK: Exit.FALL, Exit.DONE: Exit.FALL}), site
            )

        def left_early() -> Exit | None:
            return stager.dispatch(ending.without(Exit.DONE).renamed({Exit.BREAK: Exit.FALL}), site)

        return stager.branch(site, ending.status == int(Exit.DONE), otherwise, left_early)

    def _from_first_round(self) -> Exit:
        stager, done = self._stager, 0
        while True:
            before = stager.dynamism
            if exit := self._round(done):
                return exit
            self._is_dynamic |= stager.dynamism > before
            done += 1
            is_counted = self._rounds.count is not None
            if not is_counted and (exit := self._test(done)):
                return exit
            if self._should_roll(done):
                exit = stager.dispatch(self._try_to_roll(done), self._site)
            elif stager.depth > self._depth + _MOST_NESTED:
                exit = stager.dispatch(stager.close(self._depth, Ending.of(None)), self._site)
            if exit := exit or (self._test(done) if is_counted else None):
                return exit

    def _test(self, number: Any) -> Exit | None:
        test = self._rounds.test(number)
        return self._stager.branch(self._site, test, lambda: None, lambda: Exit.DONE)

    def _round(self, number: Any) -> Exit | None:
        ending = self._stager.joined(lambda: self._rounds.body(number), [Exit.CONTINUE])
        return self._stager.dispatch(ending.renamed({Exit.CONTINUE: Exit.FALL}), self._site)

    def _should_roll(self, done: int) -> bool:
        count, may_stop = self._rounds.count, self._stager.depth > self._depth
        is_size = isinstance(count, torch.SymInt) and not facts.is_from_data(count)
        if is_size and statically_known_true(count <= done):
            return False
        if isinstance(count, torch.SymInt) or (
            count is None and may_stop and self._rounds.can_roll
        ):
            limit = _MOST_UNROLLED if count is None else _MOST_PEELED
            if self._failures and done > limit:
                raise self._failures[-1]
        elif count is None or count - done < 2:
            return False
        elif not may_stop:
            is_long = count >= (LONG_IF_DYNAMIC if self._is_dynamic else LONG_LOOP)
            if not (is_long and self._optional.use()):
                return False
        return len(self._failures) < _MOST_PEELED

    def _try_to_roll(self, done: int) -> Ending:
        """If the loop cannot be rolled, returns how the rounds so far have ended."""
        so_far = self._stager.close(self._depth, Ending.of(None))
        try:
            ending = self._roll(so_far, done)
            if self._rounds.count is None:  # It only stops once a round has left it.
                return ending.without(Exit.FALL)
            return ending.renamed({Exit.FALL: Exit.DONE})
        except (StagingStop, FailedPath) as failure:
            if getattr(failure, "site", None) != self._site and self._learn(failure):
                raise RetraceStop from None
            self._failures.append(failure)
        return so_far

    def _roll(self, so_far: Ending, done: int) -> Ending:
        stager, regions = self._stager, self._stager.regions
        start = regions.new()
        paths = [PathEnd(so_far, stager.snapshot(so_far.exits), start)]
        for _ in range(_MOST_ATTEMPTS):
            entry = Merge(paths, start, regions, stager.heap, self._site)
            initial = [regions.operand(slot, 0) for slot in entry.slots]
            with stager.attempt() as before:
                regions.owned(self._site, body := regions.new())
                regions.enter(body)
                paths.append(self._trace_round(entry, initial, body, done))
                stager.require_same_iterators(before, self._site)
                final = Merge(paths, start, regions, stager.heap, self._site)
                if final.form != entry.form:
                    continue
                following = self._next_values(entry, final, body)
            return self._results(entry, final, body, initial, following, done)
        raise StagingStop(
            "keeps changing the form of its values in a loop on data",
            "give them their final types before it",
            str(self._site),
        )

    def _trace_round(
        self, entry: Merge, initial: Sequence[Tensor], body: TraceRegion, done: int
    ) -> PathEnd:
        stager, regions, count = self._stager, self._stager.regions, self._rounds.count

        def parameter(position: int, shape: list[Any]) -> Any:
            made = regions.parameter(body, initial[position], shape)
            stager.log.may_be(made, sources := entry.slots[position].sources(0), self._site)
            stager.log.mark_stale(made, sources, body.stale)
            return made

        counter = regions.mark(markers.PARAMETER, body.number, boxed(0, torch.int64), [])
        number = regions.trust(counter.item()) + done
        stager.install(entry, self._site, parameter)

        def round() -> Exit | None:
            if count is not None:
                if facts.is_from_data(count):
                    regions.assume([torch_compat.expression(number < count)])
                elif not statically_known_true(done < count):
                    regions.assume([torch_compat.expression(done < count)])
                return self._round(number)
            regions.assume(self._premise(number))
            return self._round(number) or self._test(number)

        return stager.path_end(stager.joined(round, is_region=True))

    def _premise(self, number: Any) -> list[Any]:
        """What the test of a `while` loop says of sizes and numbers. A round may rely on that."""
        stager, regions = self._stager, self._stager.regions
        with stager.attempt() as before:
            regions.enter(probe := regions.new())
            truth = stager.truth(self._rounds.test(number))
            is_pure = not probe.writes and before.equals(stager.snapshot())
        return facts.conjuncts_within(truth, probe.older_symbols) if is_pure else []

    def _next_values(self, entry: Merge, final: Merge, body: TraceRegion) -> list[Tensor]:
        log, following = self._stager.log, []
        pairs = list(zip(entry.slots, final.slots, strict=True))
        for old, new in pairs:
            log.may_be(old.result, new.sources(-1))
            skipped = int(new.extends(-1, old.result))
            following.append(self._stager.regions.operand(new, -1, skipped))
        # A value that one round leaves stale is so in the next.
        left_stale = [x for x, y in pairs if not body.stale.isdisjoint(log.memories(y.sources(-1)))]
        parameters = [x.result for x in entry.slots]
        self._overtaken = log.end_loop(body.started, parameters, [x.result for x in left_stale])
        self._stale_results = {
            new
            for old, new in pairs
            if old in left_stale or self._overtaken & log.passed_on(new.sources(-1), parameters)
        }
        if isinstance(self._rounds.count, int) and len(final.exits) == 1 and not self._is_dynamic:
            lists = [old.result for old, new in pairs if new.extends(-1, old.result)]
            self._require_fixed_sizes(body, lists)
        return following

    def _require_fixed_sizes(self, body: TraceRegion, lists: Sequence[Tensor]) -> None:
        """A loop that could be unrolled is not worth sizes from data."""
        regions = self._stager.regions
        for tensor in self._stager.log.made_since(body.started):
            is_fixed = all(regions.is_older(size, body) for size in tensor.shape)
            if not (is_fixed or any(tensor is x for x in lists)):
                refuse("changes a size from round to round", "it is unrolled instead")

    def _results(
        self,
        entry: Merge,
        final: Merge,
        body: TraceRegion,
        initial: Sequence[Tensor],
        following: Sequence[Tensor],
        done: int,
    ) -> Ending:
        stager, regions = self._stager, self._stager.regions
        count: Any = None if self._rounds.count is None else self._rounds.count - done
        stops = len(final.exits) > 1
        if count is None and not stops:
            refuse("has a loop that never ends", "give it a way out", str(self._site))
        regions.mark(markers.LOOP, body.number, count, stops)
        regions.current.checks += body.checks
        stale_before = set(regions.current.stale)
        regions.current.stale |= body.stale | self._overtaken
        appends = [
            new.extends(-1, old.result) for old, new in zip(entry.slots, final.slots, strict=True)
        ]
        for at, slot in enumerate(final.slots):
            if (
                appends[at]
                and not stops
                and regions.is_older(added := following[at].shape[0], body)
            ):
                final.known_sizes[slot.dims[0]] = initial[at].shape[0] + count * added

        may_skip = self._may_be_skipped(body, count, entry.slots[0] if stops else None, initial)

        def join(at: int, shape: list[Any]) -> Any:
            values, ends = (initial[at], following[at]), final.slots[at].values
            paths = [0] * (may_skip and ends[0] is not DEAD) + [1] * (ends[-1] is not DEAD)
            made = regions.join(body, at, values, shape, appends[at], loops=True, paths=paths)
            if not final.slots[at].is_memory:
                stager.log.may_be(made, [entry.slots[at].result], self._site)
                # No round may run, and then it is its first value.
                stager.log.mark_stale(made, entry.slots[at].sources(0), stale_before)
                if final.slots[at] in self._stale_results:
                    regions.current.stale |= stager.log.memories([made])
            return made

        return stager.install(final, self._site, join)

    def _may_be_skipped(
        self, body: TraceRegion, count: Any, status: JoinSlot | None, initial: Sequence[Tensor]
    ) -> bool:
        """Whether a backward pass must reckon with no rounds, and cannot check that later."""
        has_count = count is None or statically_known_true(count > 0)
        if not body.dependence or (has_count and not (status and is_traced(status.values[0]))):
            return False
        if self._stager.regions.depth:
            return True

        def has_run() -> Tensor:
            is_counted = boxed(has_count or count > 0, torch.bool)
            return is_counted & (initial[0] == 0) if status else is_counted

        body.dependence.has_run = has_run
        return False
