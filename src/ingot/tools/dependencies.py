"""The dependency graph under a policy, with the user's rules and custom operators."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping

from ingot import torch_compat
from ingot.artifacts.operators import dependencies
from ingot.artifacts.operators.dependencies import (
    EVERYTHING,
    DependencyGraph,
    DependencyRow,
    packet_of,
)
from ingot.artifacts.operators.operator_list import OperatorUse, listed_name
from ingot.backends.bytecode.kernel_table import CustomClass, CustomFunction, MapLoop, TableEntry
from ingot.custom_ops.definitions import CLASSES, NATIVES
from ingot.custom_ops.functions import CFunction
from ingot.errors import IngotError, warn_user
from ingot.ir.dtypes import DType
from ingot.ir.primitives import Pointwise
from ingot.lower import complex_rules
from ingot.lower.lowering import DeclinedError, Lowering, OpOverload
from ingot.lower.policy import names
from ingot.lower.policy.forms import functional_forms
from ingot.lower.policy.policy import Policy
from ingot.lower.rule import Rule

_EVERY_DTYPE = frozenset(f"{dependencies.DTYPE}{dtype}" for dtype in DType)


class PolicyGraph(DependencyGraph):
    """It asks PyTorch what names mean. Each overload of a custom operator is a node of its own."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._natives = {listed_name(str(operator)): x for operator, x in NATIVES.items()}
        self.custom_operators, self.custom_classes = self._natives.keys(), CLASSES.keys()
        self._rows: dict[str, DependencyRow] = {}

    def custom_entries(self, name: str) -> list[TableEntry]:
        if name in CLASSES:
            return [CustomClass(CLASSES[name]._kind.export())]
        native = self._natives[name]
        if isinstance(native, CFunction):
            export = native.export()
            classes = (CustomClass(x.owner) for x in export.parameters if x.owner)
            return [CustomFunction(export), *classes]
        pairs = itertools.product(native.functions(), DType)
        return [MapLoop(Pointwise(x), dtype) for x, dtype in pairs if x.template(dtype)]

    def operators(self) -> Iterable[str]:
        every = (*torch_compat.aten_operators(), *self._policy.user_rules, *self._policy.custom)
        others = (name for name in super().operators() if not name.startswith("aten::"))
        return {*self._nodes(filter(self._can_occur, every)), *others}

    def resolve(self, listed: Mapping[str, OperatorUse]) -> dict[str, set[str]]:
        """It raises one error for all unknown names, and warns of those that cannot be compiled."""
        found, mistakes = {}, []
        for name, use in listed.items():
            try:
                found[name] = overloads_of(name, use.include_all_overloads)
            except IngotError as error:
                mistakes.append(str(error))
        if len(mistakes) > 1:
            raise IngotError("\n  ".join([f"{len(mistakes)} listed names are unknown:", *mistakes]))
        if mistakes:
            raise IngotError(mistakes[0])
        nodes = {name: self._nodes(operators) for name, operators in found.items()}
        # An operator that only returns a size or the like needs no support.
        computing = (name for name in found if any(map(torch_compat.returns_tensors, found[name])))
        if skipped := ", ".join(name for name in computing if not nodes[name]):
            warn_user(f"left out, since Ingot cannot compile them: {skipped}")
        return nodes

    def row(self, node: str) -> DependencyRow:
        if node not in self._rows:
            self._rows[node] = self._make_row(node)
        return self._rows[node]

    def _make_row(self, node: str) -> DependencyRow:
        recorded = dependencies.recorded_rows().get(node)
        forward = set(recorded.forward if recorded else ())
        if node == EVERYTHING:
            forward.update(self.custom_operators)
        namespace, _, packet = packet_of(node).partition("::")
        for operator in filter(self._can_occur, torch_compat.overloads(namespace, packet)):
            if self._node(operator) != node or not (choices := self._choices(operator)):
                continue
            first = next((x for x in choices if isinstance(x, Rule) and x.source == "user"), None)
            if first and first.emits is not None:
                # A declaration leaves out casts, so the rule may compute in any dtype.
                forward |= self._nodes(first.emits) | _EVERY_DTYPE
            elif first or not (recorded or operator in NATIVES):
                forward.add(EVERYTHING)
        return DependencyRow(
            frozenset(forward), recorded.backward if recorded else frozenset({EVERYTHING})
        )

    def _can_occur(self, operator: OpOverload) -> bool:
        """Whether a captured graph can hold the operator."""
        return torch_compat.is_functional(operator) or operator in self._policy.custom

    def _choices(self, operator: OpOverload) -> list[Lowering | Rule]:
        """Those for real tensors and those for complex ones."""
        for_complex = complex_rules.choices(operator, lambda _: [])
        found: list[Lowering | Rule] = [x for x in for_complex if isinstance(x, Rule)]
        with contextlib.suppress(DeclinedError):
            found += self._policy.choices(operator)
        return found

    def _node(self, operator: OpOverload) -> str:
        name = listed_name(str(operator))
        return name if operator in self._policy.custom else packet_of(name)

    def _nodes(self, operators: Iterable[OpOverload]) -> set[str]:
        """The nodes of those operators that can be compiled."""
        return {self._node(operator) for operator in operators if self._choices(operator)}


def overloads_of(name: str, all_overloads: bool) -> list[OpOverload]:
    """The functional overloads that a listed name stands for; none if it is an interpreter's."""
    if dependencies.is_for_interpreters(name):
        return []
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    chosen = every = torch_compat.overloads(namespace, packet)
    if overload or not all_overloads:
        chosen = [x for x in every if x.__name__ == f"{packet}.{overload or 'default'}"]
    if not chosen and torch_compat.has_schema(name):
        return []
    if not every and not any(
        x.startswith(f"{namespace}::") for x in torch_compat.dispatched_names()
    ):
        raise IngotError(
            f"unknown operator '{name}': nothing defines the namespace '{namespace}'; "
            "import its library first, or pass --library"
        )
    if not chosen and (overload or not every):
        names.canonical(name)  # It raises the error, with suggestions.
    dispatched = filter(torch_compat.is_dispatched, chosen or every)
    return list(dict.fromkeys(form for x in dispatched for form in functional_forms(x)))
