"""A set of rules from one source, by operator."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from ingot.errors import IngotError
from ingot.lower.lowering import OpOverload
from ingot.lower.policy import names
from ingot.lower.policy.signatures import fitted
from ingot.lower.rule import Rule, Source

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Registry(Mapping[OpOverload, Rule]):
    def __init__(self, rules: Iterable[tuple[OpOverload, Rule]] = ()) -> None:
        self._rules: dict[OpOverload, Rule] = {}
        for operator, rule in rules:
            self.add(operator, rule)

    def add(self, operator: OpOverload, rule: Rule) -> None:
        if operator in self._rules:
            raise duplicate(operator, self._rules[operator], rule)
        self._rules[operator] = rule

    def __getitem__(self, operator: OpOverload) -> Rule:
        return self._rules[operator]

    def __iter__(self) -> Iterator[OpOverload]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)


class Category(Registry):
    """A registry that one module fills, with the decorator `rule`."""

    def __init__(self, name: str, source: Source = "ingot", curated: str = "") -> None:
        """`curated` lists the packets and overloads here for which PyTorch's rules will do."""
        super().__init__()
        self.name, self.curated, self._source = name, curated.split(), source

    def rule(
        self, *operators: OpOverload, emits: Iterable[object] | None = None
    ) -> Callable[[_Function], _Function]:
        """`emits` declares the operators that it calls, where its code does not show them."""
        declared = None if emits is None else names.declared(emits)

        def register(function: _Function) -> _Function:
            code = getattr(function, "__code__", None)
            place = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)
            for operator in operators:
                fit = fitted(function, operator)
                self.add(operator, Rule(fit, self._source, self.name, place, declared))
            return function

        return register


def duplicate(operator: OpOverload, first: Rule, second: Rule) -> IngotError:
    return IngotError(
        f"{operator} has two decompositions from one source: one is already registered at "
        f"{first.place}, and the other is at {second.place}; remove one"
    )
