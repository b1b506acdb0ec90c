"""The graph in which each operator points to all that its lowering and its rules can emit."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ingot import torch_compat
from ingot.artifacts.operators.dependencies import probes
from ingot.artifacts.operators.dependencies.callees import Callees, mentioned
from ingot.artifacts.operators.dependencies.isolation import Isolated
from ingot.artifacts.operators.dependencies.mentions import Reader
from ingot.artifacts.operators.dependencies.needs import ALWAYS, Needs
from ingot.artifacts.operators.dependencies.primitives import EVERYTHING, emitted
from ingot.capture.program import ONE_TRACE_AT_A_TIME
from ingot.errors import warn_user
from ingot.lower import complex_rules
from ingot.lower.arguments import BoundCall
from ingot.lower.diagnostics import quiet
from ingot.lower.lowering import DeclinedError, Lowering, OpOverload, RefusedError
from ingot.lower.policy.policy import Policy
from ingot.lower.rule import INCIDENTAL, Rule
from ingot.lower.tensors import dtype_of, torch_dtype

_ANY_DTYPE = frozenset(map(torch_dtype, EVERYTHING.dtypes))


@dataclass(frozen=True)
class Edges:
    needs: Needs = field(default_factory=Needs)
    operators: frozenset[OpOverload] = frozenset()

    def __or__(self, other: "Edges") -> "Edges":
        return Edges(self.needs | other.needs, self.operators | other.operators)


class DependencyGraph:
    """An operator's edges are derived when they are first asked for. Close it after use."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._reader, self._prober = policy, Reader(), Isolated(self._explore)
        self.forward = functools.cache(self._forward)
        self.backward = functools.cache(self._backward)

    def close(self) -> None:
        self._prober.close()

    def is_supported(self, operator: OpOverload) -> bool:
        return bool(self._choices(operator))

    def warn_of_unsupported(self, named: Mapping[str, Sequence[OpOverload]]) -> None:
        """An operator that only tells a size or the like needs no support."""
        if skipped := ", ".join(
            name
            for name, operators in named.items()
            if any(map(torch_compat.returns_tensors, operators))
            and not any(map(self.is_supported, operators))
        ):
            warn_user(f"left out, since Ingot cannot compile them: {skipped}")

    def needs(self, operators: Sequence[OpOverload], gradients: bool) -> Needs:
        start = Edges(operators=frozenset(operators))
        if gradients:
            start |= self.training(operators)
        found = (self.forward(x).needs for x in self.reachable(start.operators))
        return functools.reduce(Needs.__or__, found, start.needs)

    def training(self, operators: Iterable[OpOverload]) -> Edges:
        return functools.reduce(Edges.__or__, map(self.backward, operators), Edges())

    def reachable(self, operators: Iterable[OpOverload]) -> set[OpOverload]:
        seen = set(operators)
        pending = list(seen)
        while pending:
            new = self.forward(pending.pop()).operators - seen
            seen |= new
            pending += new
        return seen

    def _choices(self, operator: OpOverload) -> list[Lowering | Rule]:
        """Any choice may decline, so all count. Those for complex tensors do too."""
        choices = complex_rules.choices(operator, lambda _: [])
        found: list[Lowering | Rule] = [x for x in choices if isinstance(x, Rule)]
        with contextlib.suppress(DeclinedError):
            found += self._policy.choices(operator)
        return found

    def _forward(self, operator: OpOverload) -> Edges:
        total = Edges()
        for position, choice in enumerate(self._choices(operator)):
            if not isinstance(choice, Rule):
                total |= Edges(self._lowered(operator, choice))
                continue
            callees = self._callees(operator, choice, position)
            if choice.emits is not None:
                # A declaration has no dtypes, so those are still derived.
                dtypes = callees.dtypes if callees else _ANY_DTYPE
                callees = Callees(choice.emits | INCIDENTAL, dtypes)
            total |= _edges(callees)
        return total

    def _lowered(self, operator: OpOverload, lowering: Lowering) -> Needs:
        if operator in self._policy.custom:
            return Needs(frozenset({"cast"}), custom=frozenset({operator}))
        return emitted(self._reader, [lowering])

    def _callees(self, operator: OpOverload, rule: Rule, position: int) -> Callees | None:
        if torch_compat.is_native(rule.function):
            computes = torch_compat.returns_tensors(operator)
            return self._probe(operator, position) if computes else Callees()
        read = mentioned(self._reader, rule.function)
        if read and rule.source == "user":
            # A user's code may reach operators in ways that reading does not follow.
            return read | (self._probe(operator, position) or Callees())
        return read

    def _backward(self, operator: OpOverload) -> Edges:
        if not torch_compat.returns_tensors(operator) or not self.is_supported(operator):
            return Edges()
        return _edges(self._probe(operator, None))

    def _probe(self, operator: OpOverload, position: int | None) -> Callees | None:
        """What the choice at a position calls, or without one what autograd does."""
        # A fork in the middle of another thread's trace would inherit the tables that it changed.
        with ONE_TRACE_AT_A_TIME, warnings.catch_warnings(action="ignore"):
            answer = self._prober.answer((str(operator), position))
        return answer and Callees(frozenset(map(_overload, answer[0])), answer[1])

    def _explore(self, request: tuple[str, int | None], may_try: Callable[[str], bool]) -> Any:
        """This runs in the other process. Overloads cannot be pickled, so they go by name."""
        operator, position = _overload(request[0]), request[1]
        choice = None if position is None else self._choices(operator)[position]

        def run(call: BoundCall) -> object:
            if isinstance(choice, Rule):
                return call.apply(choice.function)
            return probes.differentiate(call)

        with torch_compat.outside_traces(), quiet():
            found = probes.explore(operator, run, may_try)
        return found and (list(map(str, found.operators)), found.dtypes)


def _overload(name: str) -> OpOverload:
    found: OpOverload = functools.reduce(getattr, name.split("."), torch.ops)  # type: ignore[arg-type]
    return found


def _edges(callees: Callees | None) -> Edges:
    if callees is None:
        return Edges(EVERYTHING)
    dtypes = set()
    for dtype in callees.dtypes:
        try:
            dtypes.add(dtype_of(dtype.to_real()))
        except RefusedError:
            continue
    return Edges(Needs(dtypes=frozenset(dtypes) - ALWAYS), callees.operators)
