"""Turns what a model keeps in Python from one call to the next into state of the compiled model.

A place is state if some call changes it and some call reads it first, unless it is only a cache.
Its variables get storage. Its skeleton may change too, as from `None` to a tuple of tensors; each
skeleton that can occur is a *phase*, and each entry point is traced once in every phase.
"""

import traceback
from collections import deque
from collections.abc import Hashable, Sequence, Set
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.exported import Exported, Storage, Transition
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import ABSENT, ClassItem, Place
from ingot.capture.state import caches, skeletons
from ingot.capture.state.aliasing import require_own_memory
from ingot.capture.state.autograd_flags import require_steady_flags
from ingot.capture.state.phases import Phase, PhaseRun, StateLayout, VariableSlot, phase_of
from ingot.capture.state.skeletons import Splitter, UnstorableError
from ingot.errors import IngotError, UnsupportedError
from ingot.lower.diagnostics import place_of
from ingot.lower.tensors import claim

_MOST_PHASES = 24
"""The limit on phases, not counting those in which bounded deques fill up."""
_MOST_NAMESAKES = 4
_MAX_DEQUE = 256
_LARGEST_FACTOR = 2**31


class TraceableEntry(Protocol):
    """What `StateMachine` needs of an entry point."""

    def trace(self, run: PhaseRun) -> Exported: ...

    def samples(self, exported: Exported) -> list[caches.Sample]:
        """Calls of the entry point on real tensors, of several sizes if it has dynamic ones."""

    def name_of(self, place: Place) -> str | None:
        """If the place is a buffer, its name."""


class _RestartError(Exception):
    """The layout of the state has changed, so all traces must be made again."""


class StateMachine:
    """Discovers the state and the phases that the entry points of one source share."""

    def __init__(self) -> None:
        self._entries: list[TraceableEntry] = []
        self._layout = StateLayout()
        self._found: dict[Place, Any] = {}
        """Each place that a call changes, with its original value."""
        self._surely_state: set[Place] = set()
        """The places that are state without a test for being a cache."""
        self._uncacheable: set[Place] = set()
        self._size_dependent: dict[Place, Sequence[Any]] = {}
        """The places in which a call leaves values that depend only on its sizes."""
        self._observers: list[Observer] = []
        self._pinned: set[str] = set()
        """The numbers that Python's control flow depends on, so that each value needs a phase."""
        self._guessed: set[str] | None = set()
        """Those that are pinned only for being like another, or None once that has gone wrong."""
        self._cache_verdicts: dict[Hashable, bool] = {}
        self._examples: dict[TraceableEntry, Exported] = {}
        self._names: dict[str, str] = {}
        self._varying: set[int] = set()
        self._restart(self._layout)

    def traces(self, entry: TraceableEntry) -> list[Exported]:
        """Returns a trace for each phase. Adding an entry point may invalidate earlier ones."""
        if entry not in self._entries:
            saved = {k: x.copy() if hasattr(x, "copy") else x for k, x in vars(self).items()}
            self._entries.append(entry)
            try:
                self._explore()
            except BaseException as error:  # Roll back, and raise it again.
                lines = (x.line_of(getattr(error, "path", "")) for x in self._observers)
                vars(self).update(saved)
                if isinstance(error, UnstorableError):
                    raise error.at(next(filter(None, lines), "")) from None
                raise
        return [self._finished(entry, phase) for phase in self._phases]

    def _restart(self, layout: StateLayout) -> None:
        self._layout = layout
        splitter = Splitter(lambda value: id(value) in layout.owned, layout.counters)
        self._phases = [phase_of(layout, splitter)]
        self._storage: dict[VariableSlot, Storage] = {}
        self._initial: dict[Storage, Tensor] = {}
        for slot, value in zip(self._phases[0].variables, splitter.variables, strict=True):
            storage = self._storage_for(slot)
            if isinstance(value, Tensor):
                self._initial[storage] = value
            storage.tensor.copy_(torch.as_tensor(value, dtype=slot.dtype).detach())
        self._counter = Storage("the phase of the state", torch.zeros((), dtype=torch.int32))
        self._runs: dict[tuple[TraceableEntry, Phase], tuple[PhaseRun, Exported]] = {}
        self._done: dict[tuple[TraceableEntry, Phase, bool], Exported] = {}

    def _explore(self) -> None:
        while True:
            try:
                for phase in self._phases:
                    for entry in self._entries:
                        if (entry, phase) not in self._runs:
                            self._trace(entry, phase)
                    self._update_layout()
                    self._add_successors(phase)
                runs = [run for run, _ in self._runs.values()]
                kept = (torch_compat.memory_id(x.tensor) for x in self._storage.values())
                require_steady_flags([run.flags for run in runs], {*self._varying, *kept})
                return require_own_memory(runs, self._initial, self._storage_for)
            except _RestartError:
                continue

    def _trace(self, entry: TraceableEntry, phase: Phase) -> None:
        storage = list(map(self._storage_for, phase.variables))
        run = PhaseRun(self._layout, phase, storage, self._varying)
        try:
            exported = entry.trace(run)
        except IngotError as error:
            self._pin_counters(run, error)
            self._observers.append(run.observer)
            self._update_layout()  # It may have read state that was not yet known as such.
            raise
        self._varying.update(map(torch_compat.memory_id, run.written))
        if any(not self._varying.isdisjoint(x.literals) for x, _ in self._runs.values()):
            self._restart(self._layout)
            raise _RestartError
        self._runs[entry, phase] = run, exported
        self._examples.setdefault(entry, exported)
        self._observers.append(run.observer)
        self._uncacheable.update(run.uncacheable)
        # Where a module moved an attribute into a member table, the new place gets the plain name.
        for place, variables in sorted(run.changed.items(), key=lambda x: x[0].get() is not ABSENT):
            name = self._add_place(place, entry)
            if torch_compat.depend_on_sizes_alone(variables):
                self._size_dependent[place] = variables
            elif name and _are_like_tensors(place.get(), *variables):
                self._surely_state.add(place)
        for place in run.written_places:
            self._add_place(place, entry)
            self._surely_state.add(place)

    def _add_place(self, place: Place, entry: TraceableEntry) -> str | None:
        """Records a place under a unique path, and returns its name if it is a buffer."""
        name = entry.name_of(place)
        if place not in self._found:
            namesakes = (x for x in self._found if x.key == place.key and type(x) is ClassItem)
            if sum(x.path.startswith(place.path) for x in namesakes) > _MOST_NAMESAKES:
                action = f"changes {place.path}, of a class that each call makes anew"
                raise UnstorableError(place.path, action, "keep that in a variable")
            path = claim(place.path, {x.path for x in self._found})
            self._found[place.renamed(path)] = place.get()
            if name:
                self._names[path] = name
        return name

    def _pin_counters(self, run: PhaseRun, error: IngotError) -> None:
        """If the trace needed a counter's value, restarts with a phase for each value."""
        if paths := run.needs(error.__cause__) & self._layout.staged:
            place = place_of(traceback.extract_tb(getattr(error.__cause__, "__traceback__", None)))
            raise UnsupportedError(
                f"the model needs the value of {min(paths)} in Python{place}, and it takes too "
                "many; keep it within a few values, as with min or %, or index a tensor with it"
            ) from None
        if paths := run.needs(error.__cause__) & self._layout.counters:
            if self._guessed is not None:
                self._guessed |= self._counters_like(paths)
            self._pinned |= paths | (self._guessed or set())
            self._restart(replace(self._layout, counters=self._layout.counters - self._pinned))
            raise _RestartError

    def _counters_like(self, paths: Set[str]) -> set[str]:
        """The same attribute of other layers, each of which would else cost a trace to find."""
        places = [x for x in self._layout.places if x.path in self._layout.counters]
        kinds = {(x.key, x.get()) for x in places if x.path in paths}
        return {x.path for x in places if (x.key, x.get()) in kinds} - paths

    def _update_layout(self) -> None:
        """Restarts if the traces so far have shown other places or counters."""
        read = {place for observer in self._observers for place in observer.heap.reads}
        live = [place for place in self._found if place in read or place in self._surely_state]
        settled = self._surely_state | self._uncacheable
        doubtful = [place for place in live if place not in settled]
        sized = [place for place in doubtful if place in self._size_dependent]
        # No sample can show that a remembered size is unimportant, unless it labels a table.
        if not any(torch.is_tensor(x) for left in self._size_dependent.values() for x in left):
            doubtful, sized = [place for place in doubtful if place not in sized], []
        cached = next((x for x in (doubtful, sized) if self._is_cache(x)), [])
        heaps = (observer.heap for observer in self._observers)
        state = [place for place in live if place not in cached]
        places, owned = skeletons.owned_by(state, self._found, heaps)
        counters = set(self._layout.counters)
        for run, _ in self._runs.values():
            old, new = run.before.constants, run.after.constants
            numbers = (path for path in old if type(old[path]) in (int, float))
            counters.update(
                x for x in numbers if x in run.after.paths or skeletons.moves(old[x], new.get(x))
            )
        layout = StateLayout(
            tuple(places), frozenset(owned), frozenset(counters - self._pinned), self._layout.staged
        )
        if layout != self._layout:
            self._restart(layout)
            raise _RestartError

    def _is_cache(self, places: Sequence[Place]) -> bool:
        key = frozenset(places), len(self._examples)
        if places and key not in self._cache_verdicts:
            samples = [entry.samples(first) for entry, first in self._examples.items()]
            every = [x for each in samples for x in each]
            self._cache_verdicts[key] = all(samples) and caches.is_cache(places, every)
        return self._cache_verdicts.get(key, False)

    def _add_successors(self, phase: Phase) -> None:
        for entry in self._entries:
            run, _ = self._runs[entry, phase]
            for path, variable in zip(run.after.paths, run.after.variables, strict=True):
                _require_storable(path, variable)
            if run.next not in self._phases:
                self._phases.append(run.next)
                if len(self._phases) > _MOST_PHASES + self._longest_deque(run.after.containers):
                    raise self._too_many_phases(phase, run.next)

    def _longest_deque(self, containers: Sequence[Any]) -> int:
        deques = (*containers, *(x.owner for x in self._layout.places))
        limits = (x.maxlen or 0 for x in deques if isinstance(x, deque))
        return min(max(limits, default=0), _MAX_DEQUE)

    def _too_many_phases(self, before: Phase, after: Phase) -> UnsupportedError:
        """Restarts instead, if the cause is a counter whose tests can be staged."""
        if guessed := self._guessed:
            self._pinned, self._guessed = self._pinned - guessed, None
            self._restart(replace(self._layout, counters=self._layout.counters | guessed))
            raise _RestartError
        changing = zip(self._layout.places, before.skeletons, after.skeletons, strict=True)
        paths = [place.path for place, old, new in changing if old != new]
        paths += (variable.path for variable in after.variables if variable not in before.variables)
        if unbounded := {path for path in self._pinned if path.startswith(tuple(paths))}:
            self._pinned -= unbounded
            counters, staged = self._layout.counters | unbounded, self._layout.staged | unbounded
            self._restart(replace(self._layout, counters=counters, staged=staged))
            raise _RestartError
        return UnstorableError(
            paths[0],
            f"keeps state that never settles to a fixed form in {paths[0]}",
            "keep it in tensors of their full size from the start, or in a deque with a maxlen",
        )

    def _storage_for(self, slot: VariableSlot) -> Storage:
        if slot not in self._storage:
            name = self._names.get(slot.path, slot.path.removeprefix("self."))
            tensor = torch.zeros(slot.shape or (), dtype=slot.dtype, device="cpu")
            self._storage[slot] = Storage(name, tensor)
        return self._storage[slot]

    def _finished(self, entry: TraceableEntry, phase: Phase) -> Exported:
        key = entry, phase, len(self._phases) > 1
        if key not in self._done:
            run, exported = self._runs[entry, phase]
            stays = {(id(x), kept) for x, kept in zip(run.given, run.storage, strict=True)}
            targets = zip(
                run.after.variables, map(self._storage_for, run.next.variables), strict=True
            )
            transition = Transition(
                exported.transition.reads,
                tuple(None if (id(x), storage) in stays else storage for x, storage in targets),
                self._counter if len(self._phases) > 1 else None,
                self._phases.index(run.next),
            )
            self._done[key] = replace(exported, transition=transition)
        return self._done[key]


def _are_like_tensors(*values: Any) -> bool:
    """Whether there are just two values, which are tensors of the same dtype and shape."""
    are_tensors = len(values) == 2 and all(isinstance(x, Tensor) for x in values)
    return are_tensors and (values[0].dtype, values[0].shape) == (values[1].dtype, values[1].shape)


def _require_storable(path: str, variable: Any) -> None:
    if isinstance(variable, torch.SymInt) and torch_compat.may_overflow(variable, _LARGEST_FACTOR):
        action = f"may need more than 64 bits to compute {path}"
        raise UnstorableError(path, action, "keep it in a tensor")
