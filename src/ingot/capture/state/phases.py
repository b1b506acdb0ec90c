"""Installs one phase of a model's state in its objects for a trace, and reads back the next."""

import contextlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.exported import Storage
from ingot.capture.python.heap import Restoring
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import Item, MemberNames, Place
from ingot.capture.python.purity import Effect
from ingot.capture.state import skeletons
from ingot.capture.state.autograd_flags import FlagUses
from ingot.capture.state.skeletons import Skeleton, Splitter, UnstorableError
from ingot.lower.arguments import leaves

TOLERATED = (Effect.OUTPUT, Effect.SAVING, Effect.SCRIPTED)
"""Effects that change no result. A gradient that a hook would change is refused elsewhere."""


def eager_observer() -> Observer:
    return Observer(TOLERATED, is_eager=True, restores=Restoring.AUTOGRAD)


class VariableSlot(NamedTuple):
    path: str
    dtype: torch.dtype
    shape: tuple[int, ...] | None
    """None for a Python number."""


@dataclass(frozen=True)
class Phase:
    skeletons: tuple[Skeleton, ...]
    variables: tuple[VariableSlot, ...]


@dataclass(frozen=True)
class StateLayout:
    """Where the state is kept, which is the same in all phases."""

    places: tuple[Place, ...] = ()
    owned: frozenset[int] = frozenset()
    """The `id` of each container that is part of the first phase."""
    counters: frozenset[str] = frozenset()
    """The paths of the Python numbers that are variables."""
    staged: frozenset[str] = frozenset()
    """The counters that steer Python's control flow, and take too many values for phases."""


@dataclass
class PhaseRun:
    """The state during one trace. Within `installed`, the tracer calls the model and `collect`."""

    layout: StateLayout
    phase: Phase
    storage: Sequence[Storage]
    varying: Collection[int] = ()
    """The `memory_id` of each tensor that some entry point is known to write to."""
    literals: Collection[int] = ()
    """That of each buffer that this trace takes for a constant."""
    observer: Observer = field(default_factory=lambda: Observer(TOLERATED))
    flags: FlagUses = field(init=False)
    before: Splitter = field(init=False)
    after: Splitter = field(init=False)
    next: Phase = field(init=False)
    given: list[Any] = field(default_factory=list)
    """The variables as the model received them."""
    changed: dict[Place, Any] = field(default_factory=dict)
    """The other places that the call changed, with the variables that it left in each."""
    unstorable: set[Place] = field(default_factory=set)
    """Those among them whose values could not be state."""
    uncacheable: Collection[Place] = ()
    """Those that are state if they are read, whatever a test on the example would say."""
    kept_on_weights: Sequence[Place] = ()
    """The attributes of real weights that the call read and changed on their fakes."""
    written: list[Tensor] = field(default_factory=list)
    """The real tensors that the call wrote to. The tracer sets this, `used` and `real`."""
    used: list[Tensor] = field(default_factory=list)
    real: dict[int, Tensor] = field(default_factory=dict)
    """The real tensor of each weight and Storage, by the `memory_id` of its fake tensor."""
    replaced: Collection[int] = ()
    """The `id` of each real tensor for which operators get a fake, wherever the model holds it."""

    def again(self) -> "PhaseRun":
        """A run for another trace in the same phase."""
        return PhaseRun(self.layout, self.phase, self.storage, self.varying)

    @property
    def written_places(self) -> list[Place]:
        """The places that hold a real tensor which the call wrote to. They must become state."""
        holders, loose = self.observer.heap.holders, (id(x) for x in self.written)
        return [x for at in loose if at not in self.replaced for x in holders.get(at, ())]

    @contextlib.contextmanager
    def installed(self, observer: Observer, fakes: Sequence[Tensor]) -> Iterator[None]:
        """Puts the model's objects in this phase, and restores them on exit."""
        places = self.layout.places
        found = [place.get() for place in places]
        slots = zip(self.phase.variables, fakes, strict=True)
        self.given = [x.item() if slot.shape is None else x for slot, x in slots]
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
                yield
        finally:
            for place, value in zip(places, found, strict=True):
                place.set(value)

    def needs(self, error: BaseException | None) -> set[str]:
        """The paths of the numbers whose values a failed trace needed."""
        needed = torch_compat.needed_symbols(error)
        variables = zip(self.phase.variables, self.given, strict=False)
        return {slot.path for slot, x in variables if needed & set(torch_compat.symbols_in(x))}

    def needs_phases(self, error: BaseException) -> bool:
        """Whether a failed trace needed a counter that can have a phase for each value."""
        return bool(self.needs(error) & (self.layout.counters - self.layout.staged))

    def read_table_with_int_keys(self) -> bool:
        """Whether the call read a dict or a set with integer keys, other than its own cache."""
        tables = (
            place.owner
            for place in self.observer.heap.reads
            if place.key in (dict, OrderedDict, set) and place not in self.changed
        )
        frozen = (x for x in self.observer.heap.objects if type(x) is frozenset)
        return any(isinstance(x, int) for table in (*tables, *frozen) for x in leaves(list(table)))

    def collect(self) -> list[Any]:
        """Records the state after the call, and returns its variables."""
        heap = self.observer.heap
        self.after = Splitter(lambda value: not heap.knows(value), self.layout.counters)
        self.next = phase_of(self.layout, self.after)
        self.changed = {}
        for place in (x for x in heap.effects() if x not in self.layout.places):
            splitter = Splitter(lambda x: skeletons.can_split(x) and not heap.knows(x))
            # That is an error only if the place turns out to be state.
            try:
                splitter.place(place)
                Splitter(lambda x: not heap.knows(x)).place(place)  # As state would be split.
            except UnstorableError:
                self.unstorable.add(place)
            self.changed[place] = splitter.variables
        return self.after.variables

    def note_attributes_of_weights(self, tables: Mapping[int, dict[str, Any]]) -> None:
        """`tables` has the `vars` of each real weight, by the `id` of its fake's."""
        reads = self.observer.heap.reads
        self.kept_on_weights = [
            Item(tables[id(x.owner)], x.key, x.path)
            for x in self.changed
            if id(x.owner) in tables and (x in reads or MemberNames(x.owner, "") in reads)
        ]


def phase_of(layout: StateLayout, splitter: Splitter) -> Phase:
    found = tuple(map(splitter.place, layout.places))
    for path, variable in zip(splitter.paths, splitter.variables, strict=True):
        if isinstance(variable, Tensor) and not all(isinstance(x, int) for x in variable.shape):
            raise UnstorableError(
                path,
                f"keeps a tensor of a dynamic size in {path}",
                "state has fixed sizes, so make that axis static, or pass the tensor in and out; "
                "if it is only a cache, have the model compute it on every call",
            )
    return Phase(found, tuple(map(_slot, splitter.paths, splitter.variables)))


def _slot(path: str, variable: Any) -> VariableSlot:
    if isinstance(variable, Tensor):
        return VariableSlot(path, variable.dtype, tuple(variable.shape))
    return VariableSlot(path, torch_compat.number_dtype(variable), None)
