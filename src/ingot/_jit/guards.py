"""What must hold for a specialization to serve a call.

`failure` is the truth, and explains itself. `passes_quickly` only recognizes a call that is like
the last one that passed, down to the identities of the Python values.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot._jit import inputs
from ingot._jit.dependencies import Dependencies, Watch
from ingot._jit.effects import Carried
from ingot._jit.inputs import Inputs
from ingot._native import check_watch

_REMEMBERED_SIZES = 256
_READS_GRAD_MODE = {"is_grad_enabled", "enable_grad", "set_grad_enabled", "requires_grad", "grad"}


@dataclass(frozen=True)
class Sizes:
    """The sizes and strides of some tensors, as numbers or sympy formulas, and what they obey."""

    shapes: Sequence[Sequence[Any]]
    strides: Sequence[Sequence[Any]]
    counters: Sequence[Any]
    """The symbol of each Python integer that is an input."""
    assumptions: Sequence[Any]

    def failure(
        self, names: Sequence[str], found: Sequence[tuple[Any, Any]], numbers: Sequence[int]
    ) -> str | None:
        values: dict[Any, int] = dict(zip(self.counters, numbers, strict=False))
        for kind, formulas in enumerate((self.shapes, self.strides)):
            for name, wanted, actual in zip(names, formulas, found, strict=True):
                shape, given = actual[0], actual[kind]
                fits = len(wanted) == len(given)
                for formula, number, size in zip(wanted, given, shape, strict=False):
                    if getattr(formula, "is_Symbol", False) and number > 1:
                        values.setdefault(formula, number)
                    value = formula if isinstance(formula, int) else formula.xreplace(values)
                    fits = fits and (value == number or (kind == 1 and size == 1))
                if not fits:
                    what = ("shape", "strides")[kind]
                    return f"{name} has the {what} {list(given)}, not {list(wanted)}"
        broken = (x for x in self.assumptions if x.xreplace(values) != True)  # noqa: E712
        return next((f"the sizes and counters {values} break {claim}" for claim in broken), None)


def _modes() -> dict[str, object]:
    def autocast(device: str) -> object:
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)

    return {
        "autocast": autocast("cpu"),
        "autocast on the GPU": autocast("cuda"),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "the current GPU": torch_compat.current_gpu(),
        "the default device": torch_compat.default_device(),
        "the default dtype": torch.get_default_dtype(),
    }


@dataclass(frozen=True)
class Reads:
    """What the traces of a function depended on, besides its arguments."""

    objects: Dependencies
    carried: Carried
    queries: Collection[Callable[[], object]]
    names: Collection[str]
    names_on_tensors: Collection[str]


class Guard:
    """A call's tensors are its arguments, those that it carries, and then the live ones.

    The compiled code takes the distinct ones among them, and then the counters.
    """

    def __init__(self, given: Inputs, reads: Reads, sizes: Sizes, order: Sequence[Tensor]) -> None:
        """`order` has the distinct tensors as the code takes them."""
        self.key, self.arity = given.key, len(given.tensors)
        self._objects = given.objects  # The key has their ids, which must not be used again.
        self._reads, self._carried = reads, reads.carried
        self._modes, self._grad_enabled = _modes(), torch.is_grad_enabled()
        self._exact_grad_mode = not _READS_GRAD_MODE.isdisjoint(reads.names)
        queries = (x for x in reads.queries if x not in torch_compat.SETTINGS)
        self._answers: Mapping[Callable[[], object], object] = {x: x() for x in queries}
        carried = zip(self._carried.paths, self._carried.are_numbers, strict=True)
        self.names = [*given.tensors, *(path for path, is_number in carried if not is_number)]
        self.names += (x.path for x in reads.objects.live)
        found = self._gather(tuple(given.tensors.values()))
        assert found is not None
        tensors = (*found[0], *(x.get() for x in reads.objects.live))
        self._traits = [self._traits_of(x, self._grad_enabled) for x in tensors]
        self._twins = _twins(tensors)
        positions = {id(x): twin for x, twin in zip(tensors, self._twins, strict=True)}
        self.distinct = [positions[id(x)] for x in order]
        self._sizes_failure = functools.lru_cache(_REMEMBERED_SIZES)(
            functools.partial(sizes.failure, [self.names[at] for at in self.distinct])
        )
        constrained = {symbol for claim in sizes.assumptions for symbol in claim.free_symbols}
        self._constrains_counters = not constrained.isdisjoint(sizes.counters)
        self.is_simple = not (self._carried.places or reads.names_on_tensors)
        """Whether `passes_quickly` is all that a call needs before its code."""
        self.is_flat = given.is_flat
        self._quick: tuple[Watch, Callable[..., bool]] | None = None

    def _gather(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[int, ...]] | None:
        """The arguments with the carried tensors, and the counters."""
        if (found := self._carried.match()) is None:
            return None
        numbers = tuple(x for x in found[0] if type(x) is int)
        return (*arguments, *(x for x in found[0] if type(x) is not int)), numbers

    def _traits_of(self, tensor: Tensor, grad_enabled: bool) -> dict[str, object]:
        return {
            "dtype": tensor.dtype,
            "device": tensor.device,
            "layout": (tensor.layout, tensor.is_nested),
            "pending negation or conjugation": (tensor.is_neg(), tensor.is_conj()),
            "requires_grad": tensor.requires_grad and (grad_enabled or self._exact_grad_mode),
            "type": type(tensor),
        }

    def passes_quickly(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """The code's inputs, if it passes. The caller has compared the other arguments."""
        if (quick := self._quick) is None:
            return None
        watch, same_tensors = quick
        if self._is_plain:
            tensors = check_watch(watch, arguments)
            return tensors if tensors is not None and same_tensors(*tensors) else None
        if (found := self._gather(arguments)) is None:
            return None
        given, numbers = found
        if any(given[at] is not given[twin] for at, twin in enumerate(self._twins[: len(given)])):
            return None
        unique = tuple(x for at, x in enumerate(given) if self._twins[at] == at)
        if (tensors := check_watch(watch, unique)) is None or not same_tensors(*tensors):
            return None
        by_position = dict(zip(sorted(self.distinct), tensors, strict=True))
        if any(x.get() is not by_position[twin] for x, twin in self._live_twins):
            return None
        distinct = tuple(by_position[at] for at in self.distinct)
        failed = self._has_foreign_attribute(given) or (
            self._constrains_counters and self._sizes_failure(_layouts(distinct), numbers)
        )
        return None if failed else (*distinct, *numbers)

    def failure(self, given: Inputs) -> str | tuple[Any, ...]:
        """Why the call does not pass; or, if it does, the code's inputs."""
        if given.key != self.key:
            return next(inputs.differences(given, self.key))
        for name, now in _modes().items():
            if now != self._modes[name]:
                return f"{name} is {now}, not {self._modes[name]}"
        for query, answer in self._answers.items():
            if (now := query()) != answer:
                return f"{query.__name__}() is {now}, not {answer}"
        if change := next(self._reads.objects.changes(), None):
            return change
        grad_enabled = torch.is_grad_enabled()
        if self._exact_grad_mode and grad_enabled != self._grad_enabled:
            return f"grad mode is {grad_enabled}, not {self._grad_enabled}"
        if (found := self._gather(tuple(given.tensors.values()))) is None:
            return f"the state in {', '.join(x.path for x in self._carried.read)} has another form"
        if attribute := self._has_foreign_attribute(found[0]):
            return f"a tensor has the attribute {attribute}"
        live, numbers = self._reads.objects.live, found[1]
        tensors = (*found[0], *(x.get() for x in live))
        for name, tensor, traits, twin, now_twin in zip(
            self.names, tensors, self._traits, self._twins, _twins(tensors), strict=True
        ):
            if now_twin != twin:
                if tensor is tensors[twin]:
                    return f"{name} is now the same tensor as {self.names[now_twin]}"
                return f"{name} is no longer the same tensor as {self.names[twin]}"
            for trait, now in self._traits_of(tensor, grad_enabled).items():
                if now != traits[trait]:
                    return f"the {trait} of {name} is {now}, not {traits[trait]}"
        distinct = tuple(tensors[position] for position in self.distinct)
        if reason := self._sizes_failure(
            _layouts(distinct), numbers if self._constrains_counters else ()
        ):
            return reason
        self._remember(tensors, len(found[0]))
        return (*distinct, *numbers)

    def _has_foreign_attribute(self, tensors: Sequence[Tensor]) -> str | None:
        return next(
            (x for x in self._reads.names_on_tensors for t in tensors if hasattr(t, x)), None
        )

    def _remember(self, tensors: Sequence[Tensor], given: int) -> None:
        live = list(enumerate(self._reads.objects.live, given))
        self._live_twins = [(x, self._twins[at]) for at, x in live if self._twins[at] != at]
        in_order = self.distinct == list(range(len(tensors)))
        self._is_plain = self.is_simple and in_order
        settings = (*torch_compat.SETTINGS, *torch_compat.further_settings(), *self._answers)
        self._quick = (
            self._reads.objects.watch([x for at, x in live if self._twins[at] == at], settings),
            torch_compat.tensor_guard([tensors[at] for at in sorted(self.distinct)]),
        )


def _twins(tensors: Sequence[Any]) -> list[int]:
    """For each, the position at which it first occurs."""
    first: dict[int, int] = {}
    return [first.setdefault(id(x), position) for position, x in enumerate(tensors)]


def _layouts(tensors: Sequence[Tensor]) -> tuple[tuple[Any, Any], ...]:
    return tuple((x.shape, x.stride()) for x in tensors)
