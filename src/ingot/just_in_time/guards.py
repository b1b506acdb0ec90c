"""What must hold for a specialization to serve a call.

`failure` is the truth, and explains itself. `passes_quickly` only recognizes a call that is like
the last one that passed, down to the identities of the Python values.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot.frontend import torch_private
from ingot.just_in_time import inputs, places
from ingot.just_in_time.inputs import PLAIN, Inputs
from ingot.just_in_time.places import Place, Reach
from ingot.just_in_time.profiling import Profile
from ingot.just_in_time.watch import Watch, look

_REMEMBERED_SIZES = 256
_READS_GRAD_MODE = {"is_grad_enabled", "enable_grad", "set_grad_enabled", "requires_grad", "grad"}


@dataclass(frozen=True)
class Sizes:
    """The sizes and strides of some tensors, as numbers or sympy formulas, and what they obey."""

    shapes: Sequence[Sequence[Any]]
    strides: Sequence[Sequence[Any]]
    assumptions: Sequence[Any] = ()

    def failure(self, names: Sequence[str], found: Sequence[tuple[Any, Any]]) -> str | None:
        values: dict[Any, int] = {}
        for kind, formulas in enumerate((self.shapes, self.strides)):
            for name, wanted, actual in zip(names, formulas, found, strict=True):
                shape, numbers = actual[0], actual[kind]
                fits = len(wanted) == len(numbers)
                for formula, number, size in zip(wanted, numbers, shape, strict=False):
                    if getattr(formula, "is_Symbol", False) and number > 1:
                        values.setdefault(formula, number)
                    value = formula if isinstance(formula, int) else formula.xreplace(values)
                    fits = fits and (value == number or (kind == 1 and size == 1))
                if not fits:
                    what = ("shape", "strides")[kind]
                    return f"{name} has the {what} {list(numbers)}, not {list(wanted)}"
        broken = (x for x in self.assumptions if x.xreplace(values) != True)  # noqa: E712
        return next((f"the sizes {values} break {claim}" for claim in broken), None)


def _modes() -> dict[str, object]:
    def autocast(device: str) -> object:
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)

    return {
        "autocast": autocast("cpu"),
        "autocast on the GPU": autocast("cuda"),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "the current GPU": torch_private.current_gpu(),
        "the default device": torch_private.default_device(),
        "the default dtype": torch.get_default_dtype(),
    }


class Guard:
    """Made before the call that it describes, whose tensors may change in it."""

    def __init__(self, given: Inputs) -> None:
        self.key = given.key
        self._objects = given.objects  # The key has their ids, which must not be used again.
        self.is_flat = given.is_flat
        self.names: list[str] = list(given.tensors)
        self.arity = len(given.tensors)
        self._modes, self._grad_enabled = _modes(), torch.is_grad_enabled()
        self._quick: tuple[Watch, Callable[..., bool]] | None = None

    def watch(self, given: Inputs, reach: Reach, profile: Profile) -> list[Tensor]:
        """Takes in what the profiled call reached, and gives the distinct tensors that it used."""
        held = [x for x in reach.places if isinstance(x.value, Tensor)]
        self._live = live = [x for x in held if id(x.value) in profile.tensors]
        unused = (x for x in held if id(x.value) not in profile.tensors)
        self._fixed = [x for x in reach.places if not isinstance(x.value, Tensor)]
        self._tested = list(places.tested_tensors(unused, profile.user_names))
        self._lengths, self._tables, self._mentioned = reach.lengths, reach.tables, profile.names
        self.names += [place.path for place in live]
        self._exact_grad_mode = not profile.user_names.isdisjoint(_READS_GRAD_MODE)
        tensors = [*given.tensors.values(), *(place.value for place in live)]
        self._traits = [self._traits_of(x, self._grad_enabled) for x in tensors]
        first: dict[int, int] = {}
        self._twins = [first.setdefault(id(x), position) for position, x in enumerate(tensors)]
        self.distinct = list(first.values())
        return [tensors[position] for position in self.distinct]

    def ignore(self, paths: Sequence[str]) -> None:
        self._fixed = [place for place in self._fixed if place.path not in paths]
        self._lengths = [place for place in self._lengths if place.path not in paths]

    def set_sizes(self, sizes: Sizes) -> None:
        names = [self.names[position] for position in self.distinct]
        self._sizes_failure = functools.lru_cache(_REMEMBERED_SIZES)(
            functools.partial(sizes.failure, names)
        )
        # A specialization must not keep the weights that it was traced with alive.
        self._live = [Place(x.container, x.key, None, x.path) for x in self._live]
        self._pairs = [(at, twin) for at, twin in enumerate(self._twins) if at != twin]

    def _traits_of(self, tensor: Tensor, grad_enabled: bool) -> dict[str, object]:
        traits = {
            "dtype": tensor.dtype,
            "device": tensor.device,
            "layout": tensor.layout,
            "pending negation or conjugation": (tensor.is_neg(), tensor.is_conj()),
            "requires_grad": tensor.requires_grad and (grad_enabled or self._exact_grad_mode),
        }
        return traits if torch_private.is_ordinary(tensor) else traits | {"type": type(tensor)}

    def passes_quickly(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """The distinct tensors, if it passes. The caller has compared the other arguments."""
        if (quick := self._quick) is None:
            return None
        watch, same_tensors = quick
        if (tensors := look(watch, arguments)) is None or not same_tensors(*tensors):
            return None
        if not self._pairs:
            return tensors
        if all(tensors[at] is tensors[twin] for at, twin in self._pairs):
            return tuple(tensors[position] for position in self.distinct)
        return None

    def failure(self, given: Inputs) -> str | tuple[Any, ...]:
        """Why the call does not pass; or, if it does, its distinct tensors."""
        if given.key != self.key:
            return next(inputs.differences(given, self.key))
        for name, now in _modes().items():
            if now != self._modes[name]:
                return f"{name} is {now}, not {self._modes[name]}"
        if change := next(self._changes(), None):
            return change
        grad_enabled = torch.is_grad_enabled()
        if self._exact_grad_mode and grad_enabled != self._grad_enabled:
            return f"grad mode is {grad_enabled}, not {self._grad_enabled}"
        tensors = (*given.tensors.values(), *map(places.current, self._live))
        for name, tensor, traits, twin in zip(
            self.names, tensors, self._traits, self._twins, strict=True
        ):
            if not isinstance(tensor, Tensor):
                return f"{name} is no longer a tensor"
            if tensor is not tensors[twin]:
                return f"{name} is no longer the same tensor as {self.names[twin]}"
            for trait, now in self._traits_of(tensor, grad_enabled).items():
                if now != traits.get(trait):
                    return f"the {trait} of {name} is {now}, not {traits.get(trait, Tensor)}"
        distinct = tuple(tensors[position] for position in self.distinct)
        if reason := self._sizes_failure(tuple((x.shape, x.stride()) for x in distinct)):
            return reason
        self._quick = self._as_it_is_now(), torch_private.tensor_guard(tensors)
        return distinct

    def _changes(self) -> Iterator[str]:
        for place in places.changed(self._fixed):
            now = places.current(place)
            if isinstance(now, PLAIN) and isinstance(place.value, PLAIN):
                yield f"{place.path} is {now!r:.40}, not {place.value!r:.40}"
            else:
                yield f"{place.path} has changed"
        yield from (f"{x.path} is no longer a tensor" for x in places.changed(self._tested))
        yield from (f"{x.path} has changed" for x in places.resized(self._lengths))
        yield from (f"{path} is new" for path in places.added(self._tables, self._mentioned))

    def _as_it_is_now(self) -> Watch:
        fixed, settings = (*self._fixed, *self._tested), torch_private.SETTINGS
        watched = (*self._live, *fixed)
        collections = tuple(place.container for place in (*self._lengths, *self._tables))
        return Watch(
            tuple(place.container for place in watched),
            tuple(place.key for place in watched),
            tuple(map(places.current, fixed)),
            collections,
            tuple(map(len, collections)),
            settings,
            tuple(map(operator.call, settings)),
        )
