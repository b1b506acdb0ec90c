"""The registry in which a module of `ops` declares its rules."""

from collections.abc import Callable
from typing import Any, TypeVar

from ingot.errors import IngotError
from ingot.lower.lowering import OpOverload
from ingot.lower.policy.signatures import fitted
from ingot.lower.rule import Rule

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Category(dict[OpOverload, Rule]):
    """Rules of one category, by operator. A module adds to it with the decorator `rule`."""

    def __init__(self, name: str, curated: str = "") -> None:
        """`curated` lists the packets and overloads for which PyTorch's rules are trusted."""
        super().__init__()
        self.name, self.curated = name, curated.split()

    def rule(self, *operators: OpOverload) -> Callable[[_Function], _Function]:
        def register(function: _Function) -> _Function:
            code = getattr(function, "__code__", None)
            place = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)
            for operator in operators:
                rule = Rule(fitted(function, operator), "ingot", self.name, place)
                if operator in self:
                    raise duplicate(operator, self[operator], rule)
                self[operator] = rule
            return function

        return register


def duplicate(operator: OpOverload, first: Rule, second: Rule) -> IngotError:
    return IngotError(
        f"{operator} has two decompositions from one source: one is already registered at "
        f"{first.place}, and the other is at {second.place}; remove one"
    )
