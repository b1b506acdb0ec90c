"""Records a jitted function's side effects on Python objects, so that each call can replay them."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot._jit.arguments import ArgumentGradient, CurrentArguments
from ingot._jit.hyperparameters import Hyperparameters
from ingot.capture.python.heap import Heap
from ingot.capture.python.places import ContainerContents, Gradient, Place, is_same
from ingot.capture.state import skeletons
from ingot.capture.state.skeletons import Container, Skeleton, Splitter
from ingot.errors import UnsupportedError
from ingot.ir.sizes import LARGEST_SIZE


@dataclass(frozen=True)
class CarriedState:
    """The places that a function changes: its state, carried from one call to the next.

    The value of each is split into a fixed skeleton and variables, which are tensors and counters.
    The variables of the places that it reads are inputs of the compiled code.
    """

    read: tuple[Place, ...] = ()
    before: tuple[Skeleton, ...] = ()
    """The skeleton of each place in `read`, before the call."""
    paths: tuple[str, ...] = ()
    kinds: tuple[type, ...] = ()
    """For each variable in `paths`, whether it is a `Tensor`, an `int` or a `float`."""
    assigned: tuple[Place, ...] = ()
    """The places that the function sets without reading them."""
    appended: tuple[Place, ...] = ()
    """The lists that the function only appends to."""
    owners: frozenset[int] = frozenset()
    """The ids of the containers that these places held during the survey."""
    arguments: CurrentArguments | None = None
    """If some places are gradients of arguments, a call must bind its own to this."""

    def covers(self, place: Place) -> bool:
        return place in self.places or id(place.owner) in self.owners

    @property
    def places(self) -> tuple[Place, ...]:
        return self.read + self.assigned + self.appended

    def match(self) -> tuple[list[Any], list[Any]] | None:
        """Returns the current variables and containers, or None if a skeleton has changed."""
        variables, containers = list[Any](), list[Any]()
        for place, skeleton in zip(self.read, self.before, strict=True):
            if not skeletons.match(skeleton, place.get(), variables, containers):
                return None
        for variable, kind in zip(variables, self.kinds, strict=True):
            fits = isinstance(variable, Tensor) if kind is Tensor else type(variable) is kind
            if not fits or (kind is int and abs(variable) >= LARGEST_SIZE):
                return None
        return variables, containers

    @contextlib.contextmanager
    def installed(self, variables: Sequence[Any]) -> Iterator[list[Any]]:
        """Temporarily puts these variables in the places, and yields their new containers."""
        saved, containers = [place.get() for place in self.places], list[Any]()
        try:
            for place, skeleton in zip(self.read, self.before, strict=True):
                place.set(skeletons.join(skeleton, variables, containers))
            yield containers
        finally:
            for place, value in zip(self.places, saved, strict=True):
                if not place.holds(value):
                    place.set(value)


@dataclass(frozen=True)
class Replay:
    """Applies a call's side effects, given the new values of the variables."""

    carried: CarriedState
    refilled: tuple[tuple[int, Container], ...]
    """Containers of the state, by number, with what each holds after the call."""
    after: tuple[tuple[Place, Skeleton], ...]
    """For each place that changes, its value."""
    added: tuple[tuple[Place, Skeleton], ...]
    """For each list that grows, what is added."""

    def containers(self) -> list[Any]:
        """The containers of the state, before a call that has passed its guard."""
        found = self.carried.match() if self.refilled else None
        return found[1] if found else []

    def run(self, variables: Sequence[Any], containers: list[Any]) -> None:
        for number, contents in self.refilled:
            skeletons.refill(containers[number], skeletons.join(contents, variables, containers))
        for place, skeleton in self.after:
            place.set(skeletons.join(skeleton, variables, containers))
        for place, skeleton in self.added:
            place.owner.extend(skeletons.join(skeleton, variables, containers))


@dataclass(frozen=True)
class StateForm:
    """What a place holds, by path: the dtype and rank of each tensor, and all other values."""

    tensors: dict[str, tuple[Any, int]]
    constants: dict[str, Any]

    @staticmethod
    def of(place: Place) -> "StateForm":
        splitter = Splitter(skeletons.can_split)
        with contextlib.suppress(UnsupportedError):  # `carried_by` raises it again if it matters.
            splitter.place(place)
        variables = zip(splitter.paths, splitter.variables, strict=True)
        tensors = {path: (x.dtype, x.ndim) for path, x in variables if isinstance(x, Tensor)}
        # A number that depends on data has no value to compare, and counts as having changed.
        numbers = zip(splitter.paths, splitter.variables, strict=True)
        unknown = {path: x for path, x in numbers if not isinstance(x, Tensor)}
        return StateForm(tensors, splitter.constants | unknown)


def possible_changes(heap: Heap) -> dict[Place, Any]:
    """Returns the places that a run may change, with the value that each had before.

    A number that was assigned its old value counts, since a later call may assign another.
    """
    assigned = {x: x.get() for x, is_certain in heap.overwritten.items() if is_certain}
    numbers = {k: x for k, x in assigned.items() if isinstance(x, int | float | torch.Size)}
    # Each call has other arguments, so their gradients are fetched as state is.
    gradients = {x: x.get() for x in heap.reads if isinstance(x, ArgumentGradient)}
    stored = {k: x for k, x in assigned.items() if isinstance(k, Gradient)}
    return numbers | gradients | stored | heap.effects()


def carried_by(
    heap: Heap,
    changes: dict[Place, Any],
    final_forms: dict[Place, StateForm],
    hyperparameters: Hyperparameters,
) -> tuple[CarriedState, bool]:
    """Returns the state of an undone run, and whether the run left its form unchanged."""
    read, owned = skeletons.owned_by([x for x in changes if x in heap.reads], changes, [heap])
    inner = skeletons.owners(owned.values())
    unread = [x for x in changes if x not in heap.reads and id(x.owner) not in inner]
    (groups, counters), is_steady = hyperparameters.read_from(heap), True
    for old, new in ((StateForm.of(place), final_forms[place]) for place in read):
        is_steady &= old.tensors == new.tensors and old.constants.keys() == new.constants.keys()
        for path, value in old.constants.items():
            after = new.constants.get(path)
            if isinstance(after, torch.SymBool) and isinstance(value, bool):
                continue  # Each of its two values gets a specialization.
            if not (skeletons.moves(value, after) or _is_symbolic_form_of(value, after)):
                is_steady &= is_same(value, after)
            elif isinstance(value, float) and path not in counters:
                raise UnsupportedError(f"it changes the float in {path}; keep that in a tensor")
            else:
                counters.add(path)
    read += (x for x in groups if x not in read)
    splitter = Splitter(lambda value: id(value) in owned, counters)
    arguments = (x.owner for x in changes if isinstance(x, ArgumentGradient))
    carried = CarriedState(
        tuple(read),
        tuple(map(splitter.place, read)),
        tuple(splitter.paths),
        tuple(Tensor if isinstance(x, Tensor) else type(x) for x in splitter.variables),
        tuple(x for x in unread if not isinstance(x, ContainerContents)),
        tuple(x for x in unread if isinstance(x, ContainerContents)),
        frozenset(inner),
        next(arguments, None),
    )
    return carried, is_steady


def _is_symbolic_form_of(value: Any, other: Any) -> bool:
    return (type(value), type(other)) in ((int, torch.SymInt), (float, torch.SymFloat))


def replay_of(
    carried: CarriedState,
    heap: Heap,
    given: Sequence[Any],
    containers: list[Any],
    lengths: Sequence[int],
) -> tuple[Replay, list[Any]]:
    """Returns the Replay for a trace that has just ended, and the variables that it takes.

    At the start of the trace, the variables were `given`, and the `carried.appended` lists had
    these `lengths`.
    """
    if unexpected := heap.effects().keys() - set(carried.places):
        path = unexpected.pop().path
        raise UnsupportedError(f"it changes {path} only at times; do that outside it")
    splitter = Splitter(lambda value: not heap.knows(value), containers=list(containers))
    refilled = tuple(enumerate(splitter.contents(x, "its state") for x in containers))
    kept = {
        place
        for place, skeleton in zip(carried.read, carried.before, strict=True)
        if not containers and place.holds(skeletons.join(skeleton, given, []))
    }
    after = tuple(
        (x, splitter.place(x)) for x in (*carried.read, *carried.assigned) if x not in kept
    )
    grown = zip(carried.appended, lengths, strict=True)
    added = tuple((x, splitter.split(x.get()[length:], x.path)) for x, length in grown)
    return Replay(carried, refilled, after, added), splitter.variables
