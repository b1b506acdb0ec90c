"""The graph in which each operator points to all that its lowering and its rules can emit."""

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ingot.decompose.policy import Policy
from ingot.frontend import complex_rules, torch_private
from ingot.frontend.capture import tracing_alone
from ingot.frontend.diagnostics import quiet
from ingot.frontend.lowering import DeclinedError, Lowering, OpOverload, RefusedError
from ingot.frontend.rule import INCIDENTAL, Rule
from ingot.frontend.tensors import dtype_of, torch_dtype
from ingot.selective.dependencies.callees import Callees, mentioned
from ingot.selective.dependencies.mentions import Reader
from ingot.selective.dependencies.needs import ALWAYS, Needs
from ingot.selective.dependencies.primitives import EVERYTHING, emitted
from ingot.selective.dependencies.probes import Prober

_ANY_DTYPE = frozenset(map(torch_dtype, EVERYTHING.dtypes))


@dataclass(frozen=True)
class Edges:
    needs: Needs = field(default_factory=Needs)
    operators: frozenset[OpOverload] = frozenset()

    def __or__(self, other: "Edges") -> "Edges":
        return Edges(self.needs | other.needs, self.operators | other.operators)


@contextlib.contextmanager
def deriving() -> Iterator[None]:
    with tracing_alone(), quiet():
        yield


class DependencyGraph:
    """An operator's edges are derived when they are first asked for, which needs `deriving`."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._reader, self._prober = policy, Reader(), Prober()
        self.forward = functools.cache(self._forward)
        self.backward = functools.cache(self._backward)

    def is_supported(self, operator: OpOverload) -> bool:
        return bool(self._choices(operator))

    def warn_of_unsupported(self, named: Mapping[str, Sequence[OpOverload]]) -> None:
        """An operator that only tells a size or the like needs no support."""
        if skipped := ", ".join(
            name
            for name, operators in named.items()
            if any(map(torch_private.returns_tensors, operators))
            and not any(map(self.is_supported, operators))
        ):
            warnings.warn(f"left out, since Ingot cannot compile them: {skipped}", stacklevel=3)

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
        return functools.reduce(Edges.__or__, self._each(operator), Edges())

    def _each(self, operator: OpOverload) -> Iterator[Edges]:
        for choice in self._choices(operator):
            if isinstance(choice, Rule):
                yield _edges(self._callees(operator, choice))
            elif operator in self._policy.custom:
                yield Edges(Needs(frozenset({"cast"}), custom=frozenset({operator})))
            else:
                yield Edges(emitted(self._reader, [choice]))

    def _callees(self, operator: OpOverload, rule: Rule) -> Callees | None:
        if rule.emits is not None:
            # A declaration has no dtypes, so those are still derived.
            derived = self._callees(operator, replace(rule, emits=None))
            return Callees(rule.emits | INCIDENTAL, derived.dtypes if derived else _ANY_DTYPE)
        if torch_private.is_native(rule.function):
            if not torch_private.returns_tensors(operator):
                return Callees()
            # These trust autograd for their arguments, and crash on invented ones.
            is_formula = "_backward" in str(operator)
            return None if is_formula else self._prober.rule(operator, rule.function)
        read = mentioned(self._reader, rule.function)
        if read and rule.source != "user":
            return read
        # A user's code may reach operators in ways that reading does not follow.
        probed = self._prober.rule(operator, rule.function)
        return read and read | (probed or Callees())

    def _backward(self, operator: OpOverload) -> Edges:
        if not torch_private.returns_tensors(operator) or not self.is_supported(operator):
            return Edges()
        return _edges(self._prober.gradient(operator))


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
