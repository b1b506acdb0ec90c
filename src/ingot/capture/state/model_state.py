"""Turns what a model keeps in Python from one call to the next into state of the compiled model.

A place is state if some call changes it and some call reads it first, unless it is only a cache.
Its variables get storage. Its skeleton may change too, as from `None` to a tuple of tensors; each
skeleton that can occur is a *phase*, and each entry point is traced once in every phase.
"""

import traceback
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.exported import Exported, Storage, Transition
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import ABSENT, Place
from ingot.capture.state import caches, skeletons
from ingot.capture.state.aliasing import require_own_memory
from ingot.capture.state.phases import Phase, PhaseRun, StateLayout, eager_observer, phase_of
from ingot.capture.state.skeletons import Splitter, UnstorableError
from ingot.errors import IngotError, UnsupportedError
from ingot.lower.diagnostics import place_of
from ingot.lower.tensors import claim

_MOST_PHASES = 24
"""Beyond those in which bounded deques fill up."""
_LONGEST_DEQUE = 256
_LARGEST_FACTOR = 2**31


class TraceableEntry(Protocol):
    """An entry point for some sizes, as the state needs it."""

    def trace(self, run: PhaseRun) -> Exported: ...

    def samples(self, exported: Exported) -> list[caches.Sample]:
        """Calls of it on real tensors, of several sizes if those are dynamic."""

    def name_of(self, place: Place) -> str | None:
        """If the place is a buffer, its name."""


class _StaleError(Exception):
    """More has been learnt of the state, so all traces must be made again."""


class StateMachine:
    """The state of the entry points of one source."""

    def __init__(self) -> None:
        self._entries: list[TraceableEntry] = []
        self._layout = StateLayout()
        self._found: dict[Place, Any] = {}
        """Each place that a call changes, with what it held at first."""
        self._kept: set[Place] = set()
        """Those that are state without any question."""
        self._sized: dict[Place, Sequence[Any]] = {}
        """Those in which a call leaves what depends on its sizes, and on no other number."""
        self._observers: list[Observer] = []
        self._pinned: dict[str, IngotError] = {}
        """The numbers that steer the model, so that each of their values needs a phase."""
        self._verdicts: dict[Hashable, bool] = {}
        self._examples: dict[TraceableEntry, Exported] = {}
        self._names: dict[str, str] = {}
        self._start_over(self._layout)

    def traces(self, entry: TraceableEntry) -> list[Exported]:
        """One for each phase. They hold until an entry point is added that changes the state."""
        if entry not in self._entries:
            known = {k: x.copy() if hasattr(x, "copy") else x for k, x in vars(self).items()}
            self._entries.append(entry)
            try:
                self._explore()
            except BaseException as error:
                lines = (x.line_of(getattr(error, "path", "")) for x in self._observers)
                vars(self).update(known)
                if isinstance(error, UnstorableError):
                    raise error.at(next(filter(None, lines), "")) from None
                raise
        return [self._finished(entry, phase) for phase in self._phases]

    def _start_over(self, layout: StateLayout) -> None:
        self._layout = layout
        splitter = Splitter(lambda value: id(value) in layout.owned, layout.counters)
        self._phases = [phase_of(layout, splitter)]
        self._storage: dict[tuple[Any, ...], Storage] = {}
        self._first: dict[Storage, Tensor] = {}
        for key, value in zip(self._phases[0].variables, splitter.variables, strict=True):
            storage = self._storage_for(key)
            if isinstance(value, Tensor):
                self._first[storage] = value
            storage.tensor.copy_(torch.as_tensor(value, dtype=key[1]).detach())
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
                    self._revise()
                    self._add_successors(phase)
                runs = [run for run, _ in self._runs.values()]
                return require_own_memory(runs, self._first, self._storage_for)
            except _StaleError:
                continue

    def _trace(self, entry: TraceableEntry, phase: Phase) -> None:
        run = PhaseRun(self._layout, phase, list(map(self._storage_for, phase.variables)))
        try:
            exported = entry.trace(run)
        except IngotError as error:
            self._pin(run, error)
            self._observers.append(run.observer)
            self._revise()  # It may have read state that was not yet known as such.
            raise
        self._runs[entry, phase] = run, exported
        self._examples.setdefault(entry, exported)
        self._observers.append(run.observer)
        heap = run.observer.heap
        # A module moves an attribute to a table of layers, which then gets the plain name.
        for place, variables in sorted(run.changed.items(), key=lambda x: x[0].get() is not ABSENT):
            name = self._add_place(place, entry)
            if torch_compat.depend_on_sizes_alone(variables):
                self._sized[place] = variables
            elif name and _have_one_type(place.get(), *variables):
                self._kept.add(place)
        for place in (x for tensor in run.written for x in heap.holders.get(id(tensor), ())):
            self._add_place(place, entry)
            self._kept.add(place)

    def _add_place(self, place: Place, entry: TraceableEntry) -> str | None:
        """Gives its name if it is a buffer. Two objects may have one path, but not one storage."""
        name = entry.name_of(place)
        if place not in self._found:
            path = claim(place.path, {x.path for x in self._found})
            self._found[place.renamed(path)] = place.get()
            self._names.update({path: name} if name else {})
        return name

    def _pin(self, run: PhaseRun, error: IngotError) -> None:
        """If a counter's value was needed, starts over with a phase for each of its values."""
        if paths := run.needs(error.__cause__) & self._layout.counters:
            self._pinned.update(dict.fromkeys(paths, error))
            self._start_over(replace(self._layout, counters=self._layout.counters - paths))
            raise _StaleError

    def _revise(self) -> None:
        """Starts over if the traces so far have shown other places or counters."""
        read = {place for observer in self._observers for place in observer.heap.reads}
        live = [place for place in self._found if place in read or place in self._kept]
        doubtful = [place for place in live if place not in self._kept]
        sized = [place for place in doubtful if place in self._sized]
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
            tuple(places), frozenset(owned), frozenset(counters - self._pinned.keys())
        )
        if layout != self._layout:
            self._start_over(layout)
            raise _StaleError

    def _is_cache(self, places: Sequence[Place]) -> bool:
        key = frozenset(places), len(self._examples)
        left = [x for place in places for x in self._sized.get(place, ())]
        # The largest size so far is state, though no trial may reach it, unless it sizes a table.
        is_record = any(map(torch_compat.is_extreme, left)) and not any(map(torch.is_tensor, left))
        if places and not is_record and key not in self._verdicts:
            samples = [entry.samples(first) for entry, first in self._examples.items()]
            self._verdicts[key] = all(samples) and caches.is_cache(
                places,
                [x for each in samples for x in each],
                eager_observer,
            )
        return not is_record and self._verdicts.get(key, False)

    def _add_successors(self, phase: Phase) -> None:
        for entry in self._entries:
            run, _ = self._runs[entry, phase]
            for path, variable in zip(run.after.paths, run.after.variables, strict=True):
                _require_storable(path, variable)
            if run.next not in self._phases:
                self._phases.append(run.next)
                if len(self._phases) > _MOST_PHASES + self._longest_deque(run.after.containers):
                    raise self._endless(phase, run.next)

    def _longest_deque(self, containers: Sequence[Any]) -> int:
        deques = (x for x in (*containers, *(x.owner for x in self._layout.places)))
        limits = (x.maxlen or 0 for x in deques if isinstance(x, deque))
        return min(max(limits, default=0), _LONGEST_DEQUE)

    def _endless(self, before: Phase, after: Phase) -> UnsupportedError:
        changing = zip(self._layout.places, before.skeletons, after.skeletons, strict=True)
        paths = [place.path for place, old, new in changing if old != new]
        paths += (variable[0] for variable in after.variables if variable not in before.variables)
        for path, error in self._pinned.items():
            if any(path.startswith(x) for x in paths):
                place = place_of(
                    traceback.extract_tb(getattr(error.__cause__, "__traceback__", None))
                )
                return UnsupportedError(
                    f"the model needs the value of {path} in Python{place}, and it takes too many; "
                    "keep it within a few values, as with min or %, or keep it in a tensor and "
                    "choose with torch.where"
                )
        return UnstorableError(
            paths[0],
            f"keeps state that never settles to a fixed form in {paths[0]}",
            "keep it in tensors of their full size from the start, or in a deque with a maxlen",
        )

    def _storage_for(self, key: tuple[Any, ...]) -> Storage:
        if key not in self._storage:
            path, dtype, *shape = key
            name = self._names.get(path, path.removeprefix("self."))
            self._storage[key] = Storage(
                name, torch.zeros(*shape or [()], dtype=dtype, device="cpu")
            )
        return self._storage[key]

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


def _have_one_type(*values: Any) -> bool:
    are_tensors = len(values) == 2 and all(isinstance(x, Tensor) for x in values)
    return are_tensors and skeletons.type_of(values[0]) == skeletons.type_of(values[1])


def _require_storable(path: str, variable: Any) -> None:
    if isinstance(variable, torch.SymInt) and torch_compat.may_overflow(variable, _LARGEST_FACTOR):
        deed = f"may need more than 64 bits to compute {path}"
        raise UnstorableError(path, deed, "keep it in a tensor")
