"""Runs a rewritten statement as plain Python on plain values, and stages it on traced ones.

Both arms of a staged branch are traced, each in a region, and their states are merged. An arm that
jumps is set aside instead: the trace goes on inside the other arm, and the two are merged where the
jump lands. So the code after `if n == 0: return` knows that `n` is not 0.
"""

import contextlib
import gc
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from ingot import torch_compat
from ingot.capture.flow import arithmetic, markers, raising, scalars
from ingot.capture.flow.exits import Ending, Exit
from ingot.capture.flow.lists import GrowingList, StaleItem
from ingot.capture.flow.merging import Merge, PathEnd
from ingot.capture.flow.regions import Regions, TraceRegion
from ingot.capture.flow.scalars import boxed
from ingot.capture.flow.signals import RESULT, FailedPath, Mismatch, Site, UnmergedStop, refuse
from ingot.capture.flow.slots import DEAD
from ingot.capture.flow.snapshots import Snapshot, is_unchanged, places_in
from ingot.capture.flow.writes import TensorLog
from ingot.capture.python.heap import Heap
from ingot.capture.python.observer import unobserved
from ingot.capture.python.places import ABSENT, Place, cell_place, is_a
from ingot.lower import origins
from ingot.torch_compat import facts

Body: TypeAlias = Callable[[], Exit | None]

_LIST_WRAPPERS: tuple[type, ...] = (enumerate, zip, tuple, type(iter([])), type(reversed([])))


@dataclass
class FunctionScope:
    """The variables of one call of a rewritten function."""

    variables: list[Place]
    shared: list[Place]
    """The variables that may be read after it has returned."""
    held: list[Any]
    """What code outside any variable goes on using: its arguments, and lists that it loops over."""
    result: Place = field(default_factory=lambda: cell_place(types.CellType(None), RESULT))
    unbound: dict[Place, Mismatch] = field(default_factory=dict)


@dataclass
class _OpenBranch:
    site: Site
    truth: torch.SymBool
    condition: torch.Tensor
    before: Snapshot
    arms: tuple[TraceRegion, TraceRegion]
    ends: list[PathEnd] = field(default_factory=list)


class _UnreachableStop(BaseException):
    """Every path to here has raised."""


class Stager:
    regions: Regions
    heap: Heap

    def __init__(self, stages_sizes: Callable[[], bool] = bool) -> None:
        """`stages_sizes` tells whether to stage a test of dynamic sizes, or else to guard it.

        Unless it is `running` in a trace, it takes every value as Python does.
        """
        self.log, self.is_staging = TensorLog(), False
        self._join_count = 0
        self.scopes: list[FunctionScope] = []
        self.decide: Callable[[Site, Any], Any] = lambda _, truth: truth
        """May answer a symbolic test in place of staging it."""
        self._stages_sizes = stages_sizes
        self._open: list[_OpenBranch] = []
        """The branches of which one arm has jumped, while the trace is in the other."""
        self._frozen: list[tuple[Any, list[Any], Site]] = []
        self._replaced: list[list[Any]] = []

    @contextlib.contextmanager
    def running(self, heap: Heap, differentiates: bool) -> Iterator[None]:
        with (
            self.log,
            self.log.identities,
            facts.without_guards_on_one(),
            torch_compat.overriding_numbers(arithmetic.METHODS),
        ):
            self.heap, self.regions, self.is_staging = heap, Regions(self.log, differentiates), True
            try:
                yield
            except _UnreachableStop:
                refuse("raises an exception for all data", "mend that", "")
            self.require_frozen_unchanged()
            self.regions.finish()

    @property
    def marked_regions(self) -> Regions | None:
        return self.regions if self.is_staging and self.regions.has_markers else None

    @property
    def dynamism(self) -> int:
        """Grows with each staged branch or loop, and each size from data."""
        return self._join_count + facts.data_symbol_count() if self.is_staging else 0

    @property
    def depth(self) -> int:
        return len(self._open)

    def uncacheable(
        self, changed: Mapping[Place, Sequence[Any]], unstorable: Collection[Place]
    ) -> list[Place]:
        """The places that cannot count as caches, given the variables that a call leaves in each.

        A cache is told by eager runs, which take few of the paths. So only what depends on no
        data, and could not be state either, is left to that test.
        """

        def may_be_cache(place: Place, variables: Sequence[Any]) -> bool:
            cannot_be_state = place in unstorable or torch_compat.depend_on_sizes_alone(variables)
            return cannot_be_state and not any(map(self.log.is_from_data, variables))

        return [
            place
            for place, variables in changed.items()
            if any(map(facts.is_from_data, variables))
            or (self._join_count and not may_be_cache(place, variables))
        ]

    def truth(self, value: Any) -> Any:
        """A `bool`, or a `SymBool` that has to be staged."""
        if type(value) is bool or not self.is_staging:
            return bool(value)
        test = value.length > 0 if type(value) is GrowingList else scalars.condition(value)
        return scalars.decided(test, self._stages_sizes)

    def function(self, body: Body, variables: Sequence[Place], private: Collection[str]) -> Any:
        """Runs a function's body, and returns its result. Nothing reads `private` after that."""
        # The caller may have an argument by no name, as it has the `self` of a constructor.
        given = [x.get() for x in variables] if self.is_staging else []
        objects = [x for x in given if type(x) not in (list, GrowingList) and places_in(x)]
        scope = FunctionScope(
            [*variables], [x for x in variables if x.path not in private], objects
        )
        self.scopes.append(scope)
        try:
            self.dispatch(self.joined(body), None)
            self.require_frozen_unchanged()
            return self.read(scope.result)
        finally:
            self.scopes.pop()

    @contextlib.contextmanager
    def looping_over(self, items: Any) -> Iterator[None]:
        """The lists beneath an iterator cannot be replaced while it runs."""
        held, level = self.scopes[-1].held, [items]
        count = len(held)
        while level and self.is_staging:
            held += (x for x in level if type(x) is list)
            wrappers = (x for x in level if is_a(x, _LIST_WRAPPERS))
            level = [x for wrapper in wrappers for x in gc.get_referents(wrapper)]
        try:
            yield
        finally:
            del held[count:]

    def read(self, variable: Place) -> Any:
        if (value := variable.get()) is ABSENT:
            raise UnmergedStop(self.scopes[-1].unbound[variable])
        return value

    def returns(self, value: Any) -> Exit:
        self.scopes[-1].result.set(value)
        return Exit.RETURN

    def branch(self, site: Site, test: Any, then: Body, otherwise: Body) -> Exit | None:
        truth = self.truth(test)
        if type(truth) is bool or type(truth := self.decide(site, truth)) is bool:
            return then() if truth else otherwise()
        regions, untruth = self.regions, torch_compat.sym_not(truth)
        arms = regions.new(truth), regions.new(untruth)
        regions.owned(site, *arms)
        branch = _OpenBranch(site, truth, boxed(truth, torch.bool), self.snapshot(), arms)
        first = self._trace_arm(branch, then)
        if not first.ending.exits:
            self._check_instead(branch, first, untruth)
            return otherwise()
        if Exit.FALL not in first.ending.exits:
            self._continue_in(branch, arms[1])
            return otherwise()
        second = self._trace_arm(branch, otherwise)
        if not second.ending.exits:
            self._check_instead(branch, second, truth)
            return then()
        if Exit.FALL in second.ending.exits:
            return self.dispatch(self._merged(branch), site)
        branch.ends.remove(first)
        self._continue_in(branch, arms[0])
        assert first.snapshot is not None
        first.snapshot.restore(self.heap)
        return self.dispatch(first.ending, site)

    def dispatch(self, ending: Ending, site: Site | None) -> Exit | None:
        """Takes each exit of a block on a path of its own, and continues on the last."""
        if not ending.exits:
            raise _UnreachableStop
        jump = max(ending.exits)
        if len(ending.exits) == 1:
            return jump
        assert site is not None
        test, rest = ending.status == int(jump), ending.without(jump)
        return self.branch(site, test, lambda: jump, lambda: self.dispatch(rest, site))

    def joined(
        self, body: Body, landing: Collection[Exit] = tuple(Exit), is_region: bool = False
    ) -> Ending:
        """Runs a block, and merges the paths that left it by one of the exits in `landing`."""
        depth = self.depth
        try:
            ending = Ending.of(body())
        except (Exception, _UnreachableStop) as error:
            if mismatch := self._mismatch_behind(error):
                raise UnmergedStop(mismatch) from None
            if self.depth == depth and not is_region:
                raise
            ending = self._raised(error)
        return self.close(depth, ending, landing)

    def close(self, depth: int, ending: Ending, landing: Collection[Exit] = tuple(Exit)) -> Ending:
        def must_close() -> bool:
            waiting = (x for branch in self._open[depth:] for x in branch.ends[0].ending.exits)
            return any(x in landing or not ending.exits for x in waiting)

        while must_close():
            branch = self._open.pop()
            branch.ends.append(self.path_end(ending))
            self.regions.leave()
            branch.before.restore(self.heap)
            ending = self._merged(branch)
        return ending

    @contextlib.contextmanager
    def attempt(self) -> Iterator[Snapshot]:
        """On exit, leaves the regions that were entered, and restores the state."""
        before, depths = self.snapshot(), (self.depth, self.regions.depth)
        try:
            yield before
        finally:
            del self._open[depths[0] :]
            self.regions.unwind(depths[1])
            before.restore(self.heap)

    @unobserved
    def snapshot(self, exits: Collection[Exit] = (Exit.FALL, Exit.RETURN)) -> Snapshot:
        """Records the state. What no path through `exits` reads again is left out."""
        self.require_frozen_unchanged()
        *outer, own = self.scopes
        variables = [x for scope in outer for x in (*scope.variables, scope.result)]
        variables += own.variables if set(exits) != {Exit.RETURN} else own.shared
        variables += [own.result] if Exit.RETURN in exits else []
        held = [*self._values_in_frames(), *(x for scope in self.scopes for x in scope.held)]
        return Snapshot.take(self.heap, variables, held)

    def path_end(self, ending: Ending) -> PathEnd:
        snapshot = self.snapshot(ending.exits) if ending.exits else None
        return PathEnd(ending, snapshot, self.regions.current)

    @unobserved
    def install(self, merge: Merge, site: Site, make: Callable[[int, list[Any]], Any]) -> Ending:
        ending = merge.install(make)
        self._join_count += 1
        for scope in self.scopes:
            own = {*scope.variables, scope.result}
            scope.unbound.update({k: x for k, x in merge.unbound.items() if k in own})
        ambiguous = merge.ambiguous_objects()
        for value in ambiguous:
            self._frozen.append((value, [x.get() for x in places_in(value)], site))
        # An expression that is being evaluated may still hold one, as in `a.append(grow(a))`.
        for old in (x for x in merge.replaced_lists() if not any(x is y for y in ambiguous)):
            old[:] = [StaleItem(site)]
            self._replaced.append(old)
        return ending

    def require_frozen_unchanged(self) -> None:
        named = (
            {id(x.get()) for scope in self.scopes for x in scope.variables}
            if self._replaced
            else ()
        )
        for old in (x for x in self._replaced if len(x) > 1 or id(x) in named):
            for stale in (x for x in old if type(x) is StaleItem):
                stale.refuse()
        for value, contents, site in self._frozen:
            if not is_unchanged(tuple(contents), tuple(x.get() for x in places_in(value))):
                refuse(
                    f"changes a {type(value).__name__} that is another on some paths only",
                    "make a copy of it there",
                    str(site),
                )

    def require_same_iterators(self, before: Snapshot, site: Site) -> None:
        if before.has_advanced_iterator():
            action = "advances an iterator in a branch or loop on data"
            refuse(action, "take its items beforehand", str(site))

    def _trace_arm(self, branch: _OpenBranch, body: Body) -> PathEnd:
        self.regions.enter(branch.arms[len(branch.ends)])
        branch.ends.append(end := self.path_end(self.joined(body, is_region=True)))
        self.regions.leave()
        self.require_same_iterators(branch.before, branch.site)
        branch.before.restore(self.heap)
        return end

    def _continue_in(self, branch: _OpenBranch, arm: TraceRegion) -> None:
        self._open.append(branch)
        self.regions.enter(arm)

    def _check_instead(self, branch: _OpenBranch, raising: PathEnd, holds: Any) -> None:
        """Replaces a branch by a check that its arm which always raises is not taken."""
        messages = raising.region.checks
        if len(messages) == 1:
            self.regions.check(holds, messages[0])
        else:
            arms = (x if x is raising.region else self.regions.new() for x in branch.arms)
            self._mark(branch, *arms)
            self.regions.current.checks += messages
        if facts.is_from_data(holds):
            self.regions.assume([torch_compat.expression(holds)])

    @unobserved
    def _merged(self, branch: _OpenBranch) -> Ending:
        regions, (then, otherwise) = self.regions, branch.arms
        ends = sorted(branch.ends, key=lambda end: end.region.number)
        merge, operands = Merge(ends, then, regions, self.heap, branch.site, branch.truth), []
        for path, end in enumerate(ends):
            regions.enter(end.region)
            operands.append([regions.operand(slot, path) for slot in merge.slots])
            regions.leave()
            regions.current.checks += end.region.checks
        self._mark(branch, then, otherwise)
        regions.current.stale |= then.stale | otherwise.stale

        def join(position: int, shape: list[Any]) -> Any:
            values, slot = [each[position] for each in operands], merge.slots[position]
            paths = [at for at, x in enumerate(slot.values) if x is not DEAD]
            result = regions.join(then, position, values, shape, False, loops=False, paths=paths)
            for path, end in enumerate(ends):
                self.log.may_be(result, slot.sources(path), branch.site)
                self.log.mark_stale(result, slot.sources(path), end.region.stale)
            return result

        return self.install(merge, branch.site, join)

    def _mark(self, branch: _OpenBranch, *arms: TraceRegion) -> None:
        by_size = facts.has_input_sizes(branch.truth)
        self.regions.mark(markers.BRANCH, *(x.number for x in arms), branch.condition, by_size)

    def _raised(self, error: BaseException) -> Ending:
        """Ends a path with a check that fails, if the model itself raised there."""
        if not isinstance(error, _UnreachableStop):
            if not raising.is_deliberate(error):
                raise FailedPath(error)
            raising.require_uncaught(error)
            self.regions.check(False, raising.message_of(error))
        return Ending.of()

    def _mismatch_behind(self, error: BaseException) -> Mismatch | None:
        name = error.name if isinstance(error, NameError) else None
        found = (
            x for scope in self.scopes[::-1] for k, x in scope.unbound.items() if k.path == name
        )
        return next(found, None)

    def _values_in_frames(self) -> Iterator[Any]:
        """The locals of the model's frames, except for those that are variables of a scope."""
        variables = {x.path for scope in self.scopes for x in scope.variables}
        frame: Any = sys._getframe()
        while frame and frame.f_code is not origins.call_model.__code__:
            code = frame.f_code
            if not origins.is_framework_file(code.co_filename):
                cells = {*code.co_cellvars, *code.co_freevars} & variables
                named = frame.f_locals.items()
                yield from (x for k, x in named if k not in cells and not k.startswith("_ingot"))
            frame = frame.f_back
