"""Turns what a model keeps in Python from one call to the next into state of the compiled model.

A place is state if some call changes it and some call reads it first, unless it is only a cache.
Its variables get storage. Its skeleton may change too, as from `None` to a tuple of tensors; each
skeleton that can occur is a *phase*, and each entry point is traced once in every phase.
"""

import contextlib
import itertools
import traceback
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ingot.capture import caches, skeletons
from ingot.capture.exported import Exported, Storage, Transition
from ingot.capture.observer import Observer
from ingot.capture.places import Contents, Place
from ingot.capture.purity import Effect
from ingot.capture.skeletons import Skeleton, Splitter, UnstorableError
from ingot.errors import IngotError, UnsupportedError
from ingot.frontend import torch_private
from ingot.frontend.diagnostics import place_of

TOLERATED = (Effect.OUTPUT,)
"""A compiled model prints nothing, which changes none of its results."""

_MOST_PHASES = 24
"""Beyond those in which bounded deques fill up."""
_LONGEST_DEQUE = 256
_LARGEST_FACTOR = 2**31


@dataclass(frozen=True)
class Phase:
    skeletons: tuple[Skeleton, ...]
    variables: tuple[tuple[Any, ...], ...]
    """The path and the type of each."""


@dataclass(frozen=True)
class _Layout:
    places: tuple[Place, ...] = ()
    owned: frozenset[int] = frozenset()
    counters: frozenset[str] = frozenset()


@dataclass
class Run:
    """The state's side of one trace. The tracer calls the model and `collect` within `installed`."""

    layout: _Layout
    phase: Phase
    storage: Sequence[Storage]
    observer: Observer = field(init=False)
    before: Splitter = field(init=False)
    after: Splitter = field(init=False)
    next: Phase = field(init=False)
    given: list[Any] = field(default_factory=list)
    """The variables as the model got them."""
    changed: dict[Place, Any] = field(default_factory=dict)
    """The other places that the call changed, with the variables that it left in each."""
    written: list[Tensor] = field(default_factory=list)
    """The real tensors that it wrote to. The tracer fills this in, and the next two."""
    used: list[Tensor] = field(default_factory=list)
    real: dict[int, Tensor] = field(default_factory=dict)
    """By the identity of its fake memory, each weight and each piece of storage."""

    @contextlib.contextmanager
    def installed(self, observer: Observer, fakes: Sequence[Tensor]) -> Iterator[None]:
        """Within it, the model's objects are in this phase. Afterwards they are as they were."""
        places = self.layout.places
        found = [place.get() for place in places]
        is_tensor = (len(variable) == 3 for variable in self.phase.variables)
        self.given = [x if kept else x.item() for x, kept in zip(fakes, is_tensor, strict=True)]
        self.observer, containers = observer, list[Any]()
        try:
            for place, skeleton in zip(places, self.phase.skeletons, strict=True):
                place.set(skeletons.join(skeleton, self.given, containers))
            self.before = Splitter(lambda value: any(value is x for x in containers))
            for place in places:
                self.before.place(place)
            with observer.undoing():
                for path, referent in self.before.constants.items():
                    observer.take(referent, path)
                try:
                    yield
                finally:
                    observer.heap.hide_writes()
                    self._filled_caches = observer.heap.forget_cached_results()
        finally:
            for place, value in zip(places, found, strict=True):
                place.set(value)

    def needs(self, error: BaseException | None) -> set[str]:
        """The paths of the numbers whose values a trace failed for want of."""
        needed = torch_private.needed_symbols(error)
        variables = zip(self.phase.variables, self.given, strict=False)
        return {key[0] for key, x in variables if needed.intersection(torch_private.symbols_in(x))}

    def keeps_sizes(self) -> bool:
        """Whether the call stored anything by a dynamic size, as a cache does."""
        variables = itertools.chain(self.after.variables, *self.changed.values())
        return self._filled_caches or any(isinstance(x, torch.SymInt) for x in variables)

    def collect(self) -> list[Any]:
        """The variables after the call."""
        heap = self.observer.heap
        self.after = Splitter(lambda value: not heap.knows(value), self.layout.counters)
        self.next = _phase(self.layout, self.after)
        self.changed = {}
        for place in heap.changes().keys() - set(self.layout.places):
            splitter = Splitter(lambda x: skeletons.can_open(x) and not heap.knows(x))
            if not (isinstance(place, Contents) and place.key is np.ndarray):
                splitter.place(place)
            self.changed[place] = splitter.variables
        return self.after.variables


class Entry(Protocol):
    """An entry point for some sizes, as the state needs it."""

    def trace(self, run: Run) -> Exported: ...

    def samples(self, exported: Exported) -> list[caches.Sample]:
        """Calls of it on real tensors, of several sizes if those are dynamic."""

    def name_of(self, place: Place) -> str | None:
        """If the place is a buffer, its name."""


class _StaleError(Exception):
    """More has been learnt of the state, so all traces must be made again."""


class StateMachine:
    """The state of the entry points of one source."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._layout = _Layout()
        self._found: dict[Place, Any] = {}
        """Each place that a call changes, with what it held at first."""
        self._kept: set[Place] = set()
        """Those that are state without any question."""
        self._sized: set[Place] = set()
        self._observers: list[Observer] = []
        self._pinned: dict[str, IngotError] = {}
        """The numbers that steer the model, so that each of their values needs a phase."""
        self._verdicts: dict[Hashable, bool] = {}
        self._examples: dict[Entry, Exported] = {}
        self._names: dict[str, str] = {}
        self._start_over(self._layout)

    def traces(self, entry: Entry) -> list[Exported]:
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

    def _start_over(self, layout: _Layout) -> None:
        self._layout = layout
        splitter = Splitter(lambda value: id(value) in layout.owned, layout.counters)
        self._phases = [_phase(layout, splitter)]
        self._storage: dict[tuple[Any, ...], Storage] = {}
        self._first: dict[Storage, Tensor] = {}
        for key, value in zip(self._phases[0].variables, splitter.variables, strict=True):
            storage = self._storage_for(key)
            if isinstance(value, Tensor):
                self._first[storage] = value
            storage.tensor.copy_(torch.as_tensor(value, dtype=key[1]).detach())
        self._counter = Storage("the phase of the state", torch.zeros((), dtype=torch.int32))
        self._runs: dict[tuple[Entry, Phase], tuple[Run, Exported]] = {}
        self._done: dict[Hashable, Exported] = {}

    def _explore(self) -> None:
        while True:
            try:
                for phase in self._phases:
                    for entry in self._entries:
                        if (entry, phase) not in self._runs:
                            self._trace(entry, phase)
                    self._revise()
                    self._add_successors(phase)
                return self._require_own_memory()
            except _StaleError:
                continue

    def _trace(self, entry: Entry, phase: Phase) -> None:
        run = Run(self._layout, phase, list(map(self._storage_for, phase.variables)))
        try:
            exported = entry.trace(run)
        except IngotError as error:
            self._pin(run, error)
            if hasattr(run, "observer"):  # It may have read state that was not yet known as such.
                self._observers.append(run.observer)
                self._revise()
            raise
        self._runs[entry, phase] = run, exported
        self._examples.setdefault(entry, exported)
        self._observers.append(run.observer)
        heap = run.observer.heap
        for place, variables in run.changed.items():
            if place.key not in torch_private.DERIVED_ATTRIBUTES:
                found = self._found.setdefault(place, place.get())
                if any(map(torch_private.symbols_in, variables)):
                    self._sized.add(place)
                elif (name := entry.name_of(place)) and _have_one_type(found, *variables):
                    self._kept.add(place)
                if name := entry.name_of(place):
                    self._names[place.path] = name
        for place in (x for tensor in run.written for x in heap.holders.get(id(tensor), ())):
            self._found.setdefault(place, place.get())
            self._kept.add(place)

    def _pin(self, run: Run, error: IngotError) -> None:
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
        layout = _Layout(tuple(places), frozenset(owned), frozenset(counters - self._pinned.keys()))
        if layout != self._layout:
            self._start_over(layout)
            raise _StaleError

    def _is_cache(self, places: Sequence[Place]) -> bool:
        key = frozenset(places), len(self._examples)
        if places and key not in self._verdicts:
            samples = [x for entry, first in self._examples.items() for x in entry.samples(first)]
            self._verdicts[key] = bool(samples) and caches.is_cache(
                places, samples, lambda: Observer(TOLERATED, is_eager=True)
            )
        return self._verdicts.get(key, False)

    def _add_successors(self, phase: Phase) -> None:
        for entry in self._entries:
            run, _ = self._runs[entry, phase]
            for path, variable in zip(run.after.paths, run.after.variables, strict=True):
                _require_storable(path, variable)
            if run.next not in self._phases:
                self._phases.append(run.next)
                deques = (x for x in run.after.containers if isinstance(x, deque))
                if len(self._phases) > _MOST_PHASES + self._longest([*deques]):
                    raise self._endless(phase, run.next)

    def _longest(self, containers: Sequence[Any]) -> int:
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
            "give it its full size from the start, or keep it in a deque with a maxlen",
        )

    def _storage_for(self, key: tuple[Any, ...]) -> Storage:
        if key not in self._storage:
            path, dtype, *shape = key
            name = self._names.get(path, path.removeprefix("self."))
            self._storage[key] = Storage(
                name, torch.zeros(*shape or [()], dtype=dtype, device="cpu")
            )
        return self._storage[key]

    def _finished(self, entry: Entry, phase: Phase) -> Exported:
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

    def _require_own_memory(self) -> None:
        """Each variable gets memory of its own, so a write must not have shown in another."""
        runs = [run for run, _ in self._runs.values()]
        written = {torch_private.memory_id(x) for run in runs for x in run.written}
        used = {torch_private.memory_id(x): x for run in runs for x in run.used}
        for names in self._sharers(runs, used):
            if len(names) > 1 and written & names.keys():
                first, second, *_ = names.values()
                deed = f"writes to memory that {first} shares with {second}"
                raise UnstorableError(f"self.{first}", deed, "keep a clone() there")
        arrays = (x for run in runs for x in run.observer.heap.reads if x.key is np.ndarray)
        changing = [x for at, x in used.items() if at in written] + list(self._first.values())
        for place, tensor in itertools.product(list(arrays), changing):
            if torch_private.overlaps(tensor, place.owner):
                deed = f"changes a tensor whose memory it also reads as the array {place.path}"
                raise UnstorableError(place.path, deed, "read the tensor instead")

    def _sharers(self, runs: Sequence[Run], used: Mapping[int, Tensor]) -> Iterator[dict[int, str]]:
        """Groups of storage and weights that would be one memory in eager, each by its own."""
        groups: defaultdict[Hashable, dict[int, str]] = defaultdict(dict)
        for storage, tensor in self._first.items():
            memory = torch_private.memory_id(tensor)
            groups[memory][torch_private.memory_id(storage.tensor)] = storage.name
            if memory in used:
                groups[memory][memory] = "another of its tensors"
        names = {torch_private.memory_id(x.tensor) for x in self._storage.values()}
        for run in runs:
            for variable, key in zip(run.after.variables, run.next.variables, strict=True):
                if isinstance(variable, Tensor):
                    memory, storage = torch_private.memory_id(variable), self._storage_for(key)
                    group = groups[id(run), memory]
                    group[torch_private.memory_id(storage.tensor)] = storage.name
                    weight = run.real.get(memory, variable)
                    if (at := torch_private.memory_id(weight)) in used and at not in names:
                        group[at] = "another of its tensors"
        return iter(groups.values())


def _phase(layout: _Layout, splitter: Splitter) -> Phase:
    found = tuple(map(splitter.place, layout.places))
    for path, variable in zip(splitter.paths, splitter.variables, strict=True):
        if isinstance(variable, Tensor) and not all(isinstance(x, int) for x in variable.shape):
            raise UnstorableError(
                path,
                f"keeps a tensor of a dynamic size in {path}",
                "state has fixed sizes, so make that axis static, or pass the tensor in and out",
            )
    types = map(skeletons.type_of, splitter.variables)
    return Phase(found, tuple((path, *x) for path, x in zip(splitter.paths, types, strict=True)))


def _have_one_type(*values: Any) -> bool:
    are_tensors = len(values) == 2 and all(isinstance(x, Tensor) for x in values)
    return are_tensors and skeletons.type_of(values[0]) == skeletons.type_of(values[1])


def _require_storable(path: str, variable: Any) -> None:
    if isinstance(variable, torch.SymInt) and torch_private.may_overflow(variable, _LARGEST_FACTOR):
        deed = f"may need more than 64 bits to compute {path}"
        raise UnstorableError(path, deed, "keep it in a tensor")
