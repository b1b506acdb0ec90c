"""Puts one phase of a model's state into its objects for a trace, and reads the next one back."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ingot import torch_compat
from ingot.capture.exported import Storage
from ingot.capture.python.heap import Restoring
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import Place
from ingot.capture.python.purity import Effect
from ingot.capture.state import skeletons
from ingot.capture.state.skeletons import Skeleton, Splitter, UnstorableError
from ingot.lower.arguments import leaves

TOLERATED = (Effect.OUTPUT, Effect.SAVING, Effect.SCRIPTED)
"""None changes a compiled model's results. A gradient that a hook would change is refused."""


def eager_observer() -> Observer:
    return Observer(TOLERATED, is_eager=True, restores=Restoring.AUTOGRAD)


@dataclass(frozen=True)
class Phase:
    skeletons: tuple[Skeleton, ...]
    variables: tuple[tuple[Any, ...], ...]
    """The path and the type of each."""


@dataclass(frozen=True)
class StateLayout:
    """Where the state lies. It is the same in all phases."""

    places: tuple[Place, ...] = ()
    owned: frozenset[int] = frozenset()
    """The identities of the containers that are part of the first phase."""
    counters: frozenset[str] = frozenset()
    """The paths of the Python numbers that are variables."""


@dataclass
class PhaseRun:
    """The state's side of one trace, which calls the model and `collect` within `installed`."""

    layout: StateLayout
    phase: Phase
    storage: Sequence[Storage]
    observer: Observer = field(default_factory=lambda: Observer(TOLERATED))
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
                yield
        finally:
            for place, value in zip(places, found, strict=True):
                place.set(value)

    def needs(self, error: BaseException | None) -> set[str]:
        """The paths of the numbers whose values a trace failed for want of."""
        needed = torch_compat.needed_symbols(error)
        variables = zip(self.phase.variables, self.given, strict=False)
        return {key[0] for key, x in variables if needed.intersection(torch_compat.symbols_in(x))}

    def has_table_by_number(self) -> bool:
        """Whether the call read a dict or a set with numbers for keys that is not its cache."""
        tables = (
            place.owner
            for place in self.observer.heap.reads
            if place.key in (dict, OrderedDict, set) and place not in self.changed
        )
        frozen = (x for x in self.observer.heap.objects if type(x) is frozenset)
        return any(isinstance(x, int) for table in (*tables, *frozen) for x in leaves(list(table)))

    def collect(self) -> list[Any]:
        """The variables after the call."""
        heap = self.observer.heap
        self.after = Splitter(lambda value: not heap.knows(value), self.layout.counters)
        self.next = phase_of(self.layout, self.after)
        self.changed = {}
        for place in (x for x in heap.effects() if x not in self.layout.places):
            splitter = Splitter(lambda x: skeletons.can_open(x) and not heap.knows(x))
            # That is an error only if the place turns out to be state.
            with contextlib.suppress(UnstorableError):
                splitter.place(place)
            self.changed[place] = splitter.variables
        return self.after.variables


def phase_of(layout: StateLayout, splitter: Splitter) -> Phase:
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
