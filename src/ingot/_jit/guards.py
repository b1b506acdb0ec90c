"""Guards: what must hold for a specialization to serve a call.

`Guard.failure` is the full check, and gives a reason. `Guard.passes_quickly` only recognizes a call
that is like the last one that passed, down to the identities of the Python values.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot._jit import inputs
from ingot._jit.dependencies import Dependencies, Watch
from ingot._jit.effects import CarriedState
from ingot._jit.inputs import CallInputs
from ingot._native import check_watch
from ingot.errors import UnsupportedError

_CACHED_SIZES = 256
_READS_GRAD_MODE = {"is_grad_enabled", "enable_grad", "set_grad_enabled", "requires_grad", "grad"}


@dataclass(frozen=True)
class SizeGuard:
    """Tensors' sizes and strides, as numbers or sympy formulas, and the trace's assumptions."""

    shapes: Sequence[Sequence[Any]]
    strides: Sequence[Sequence[Any]]
    counters: Sequence[Any]
    """The symbol of each Python integer that is an input."""
    assumptions: Sequence[Any]

    def failure(
        self, names: Sequence[str], found: Sequence[tuple[Any, Any]], numbers: Sequence[int]
    ) -> str | None:
        """Solves for the symbols from the `found` shapes and strides, and returns any mismatch."""
        values: dict[Any, int] = dict(zip(self.counters, numbers, strict=False))
        for what, formulas in (("shape", self.shapes), ("strides", self.strides)):
            for name, wanted, (shape, strides) in zip(names, formulas, found, strict=True):
                given = shape if what == "shape" else strides
                fits = len(wanted) == len(given)
                for formula, number, size in zip(wanted, given, shape, strict=False):
                    if getattr(formula, "is_Symbol", False) and number > 1:
                        values.setdefault(formula, number)
                    value = formula if isinstance(formula, int) else formula.xreplace(values)
                    is_irrelevant = what == "strides" and size == 1
                    fits = fits and (value == number or is_irrelevant)
                if not fits:
                    return f"{name} has the {what} {list(given)}, not {list(wanted)}"
        for assumption in self.assumptions:
            if assumption.xreplace(values) != True:  # noqa: E712
                return f"the sizes and counters {values} break {assumption}"
        return None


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
    carried: CarriedState
    queries: Collection[Callable[[], object]]
    """Functions, such as PyTorch's getters of settings, whose results must not change."""
    names: Collection[str]
    """The names of the globals and attributes that the code read."""
    names_on_tensors: Collection[str]
    """The attributes that the code looked for on tensors."""


class Guard:
    """Checks a call against the one that was traced, and gathers the compiled code's inputs.

    A call's tensors are its arguments, its carried state, and then the live tensors. The compiled
    code takes the distinct ones among them, and then the counters.
    """

    def __init__(
        self, given: CallInputs, reads: Reads, sizes: SizeGuard, order: Sequence[Tensor]
    ) -> None:
        """`order` has the distinct tensors, in the order in which the code takes them."""
        self.key, self.arity = given.key, len(given.tensors)
        self._objects = given.objects  # Kept alive, since the key has their ids.
        self._reads, self._carried = reads, reads.carried
        self._modes, self._grad_enabled = _modes(), torch.is_grad_enabled()
        self._exact_grad_mode = not _READS_GRAD_MODE.isdisjoint(reads.names)
        queries = (x for x in reads.queries if x not in torch_compat.SETTINGS)
        self._answers: Mapping[Callable[[], object], object] = {x: x() for x in queries}
        carried = zip(self._carried.paths, self._carried.kinds, strict=True)
        self.names = [*given.tensors, *(path for path, kind in carried if kind is Tensor)]
        are_tensors = [kind is Tensor for kind in self._carried.kinds]
        self._selectors = are_tensors, [not x for x in are_tensors]
        self.names += (x.path for x in reads.objects.live)
        found = self._gather(tuple(given.tensors.values()))
        assert found is not None
        tensors = (*found[0], *(x.get() for x in reads.objects.live))
        self._properties = [self._properties_of(x, self._grad_enabled) for x in tensors]
        self._aliases = _first_positions(tensors)
        positions = {id(x): first for x, first in zip(tensors, self._aliases, strict=True)}
        self.distinct = [positions[id(x)] for x in order]
        self._sizes_failure = functools.lru_cache(_CACHED_SIZES)(
            functools.partial(sizes.failure, [self.names[at] for at in self.distinct])
        )
        constrained = {symbol for x in sizes.assumptions for symbol in x.free_symbols}
        self._constrains_counters = not constrained.isdisjoint(sizes.counters)
        self.is_flat = given.is_flat
        self._fast_path: tuple[Watch, Callable[..., bool]] | None = None

    def _gather(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[int, ...]] | None:
        """Returns the arguments followed by the carried tensors, and the counters."""
        if self._carried.arguments:
            self._carried.arguments.bind(arguments)
        if (found := self._carried.match()) is None:
            return None
        tensors, numbers = (itertools.compress(found[0], x) for x in self._selectors)
        return (*arguments, *tensors), tuple(numbers)

    def _properties_of(self, tensor: Tensor, grad_enabled: bool) -> dict[str, object]:
        return {
            "dtype": tensor.dtype,
            "device": tensor.device,
            "layout": (tensor.layout, tensor.is_nested),
            "pending negation or conjugation": (tensor.is_neg(), tensor.is_conj()),
            "requires_grad": tensor.requires_grad and (grad_enabled or self._exact_grad_mode),
            "type": type(tensor),
        }

    def passes_quickly(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        """Returns the code's inputs, or None. The caller has compared the non-tensor arguments."""
        if (fast_path := self._fast_path) is None:
            return None
        watch, same_metadata = fast_path
        if self._watch_suffices:
            tensors = check_watch(watch, arguments)
            return tensors if tensors is not None and same_metadata(*tensors) else None
        if (found := self._gather(arguments)) is None:
            return None
        given, numbers = found
        if self._repeated and any(given[at] is not given[first] for at, first in self._repeated):
            return None
        unique = tuple(itertools.compress(given, self._is_first))
        if (tensors := check_watch(watch, unique)) is None or not same_metadata(*tensors):
            return None
        if self._also_live and any(x.get() is not given[first] for x, first in self._also_live):
            return None
        inputs = list(map(tensors.__getitem__, self._order))
        failed = (self._reads.names_on_tensors and self._probed_attribute(given)) or (
            self._constrains_counters and self._sizes_failure(layouts(inputs), numbers)
        )
        return None if failed else [*inputs, *numbers]

    def failure(self, given: CallInputs) -> str | list[Any]:
        """Returns why the call fails the guard; or, if it passes, the code's inputs."""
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
        if attribute := self._probed_attribute(found[0]):
            return f"a tensor has the attribute {attribute}"
        live, numbers = self._reads.objects.live, found[1]
        tensors = (*found[0], *(x.get() for x in live))
        rows = zip(self.names, tensors, self._aliases, _first_positions(tensors), strict=True)
        for (name, tensor, first, first_now), expected in zip(rows, self._properties, strict=True):
            if first_now != first:
                if tensor is tensors[first]:
                    return f"{name} is now the same tensor as {self.names[first_now]}"
                return f"{name} is no longer the same tensor as {self.names[first]}"
            for key, now in self._properties_of(tensor, grad_enabled).items():
                if now != expected[key]:
                    return f"the {key} of {name} is {now}, not {expected[key]}"
        distinct = tuple(tensors[position] for position in self.distinct)
        constrained = numbers if self._constrains_counters else ()
        if reason := self._sizes_failure(layouts(distinct), constrained):
            return reason
        self._prepare_fast_path(tensors, len(found[0]))
        return [*distinct, *numbers]

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Turns autocast on where the trace had it."""
        with contextlib.ExitStack() as stack:
            for device, name in (("cpu", "autocast"), ("cuda", "autocast on the GPU")):
                if isinstance(dtype := self._modes[name], torch.dtype):
                    stack.enter_context(torch.autocast(device, dtype))
            yield

    def positions(self, arguments: Sequence[Tensor]) -> dict[int, int]:
        """By the `id` of these arguments and of the live tensors, their places among the inputs."""
        if change := next(self._reads.objects.changes(), None):
            raise UnsupportedError(f"{change} since the forward pass")
        live = [x.get() for x in self._reads.objects.live]
        firsts = (*self._aliases[: self.arity], *self._aliases[len(self._aliases) - len(live) :])
        pairs = zip((*arguments, *live), firsts, strict=True)
        return {id(x): self.distinct.index(first) for x, first in pairs}

    def _probed_attribute(self, tensors: Sequence[Tensor]) -> str | None:
        """Returns an attribute that the trace looked for in vain, if a tensor now has it."""
        return next(
            (x for x in self._reads.names_on_tensors for t in tensors if hasattr(t, x)), None
        )

    def _prepare_fast_path(self, tensors: Sequence[Tensor], given: int) -> None:
        live = list(enumerate(self._reads.objects.live, given))
        aliases, firsts = self._aliases, sorted(self.distinct)
        self._is_first = [first == at for at, first in enumerate(aliases[:given])]
        self._repeated = [(at, first) for at, first in enumerate(aliases[:given]) if first != at]
        self._also_live = [(x, aliases[at]) for at, x in live if aliases[at] < given]
        self._order = list(map(firsts.index, self.distinct))
        is_stateless = not (self._carried.places or self._reads.names_on_tensors)
        is_simple = firsts == self.distinct and not (self._repeated or self._also_live)
        self._watch_suffices = is_stateless and is_simple
        settings = (*torch_compat.SETTINGS, *torch_compat.further_settings(), *self._answers)
        fetched = [x for at, x in live if aliases[at] == at]
        shared = {id(tensors[at]) for at, _ in live if aliases[at] != at}
        self._fast_path = (
            self._reads.objects.watch(fetched, shared, settings),
            torch_compat.tensor_guard([tensors[at] for at in sorted(self.distinct)]),
        )


def _first_positions(tensors: Sequence[Any]) -> list[int]:
    """Returns the position at which each tensor first occurs, which shows the aliases."""
    first: dict[int, int] = {}
    return [first.setdefault(id(x), position) for position, x in enumerate(tensors)]


def layouts(tensors: Sequence[Tensor]) -> tuple[tuple[Any, Any], ...]:
    return tuple((x.shape, x.stride()) for x in tensors)
