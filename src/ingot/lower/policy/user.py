"""The process-wide registries of the user's rules and custom operators."""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any

from ingot import torch_compat
from ingot.errors import IngotError
from ingot.lower.diagnostics import first_line
from ingot.lower.lowering import DeclinedError, Lowering, OpOverload, RefusedError
from ingot.lower.policy import names
from ingot.lower.policy.registry import duplicate
from ingot.lower.policy.signatures import fitted
from ingot.lower.rule import FaultyRuleError, Rule


@dataclass(frozen=True)
class _Site:
    """Where a function was registered. `spec` and `code` tell apart runs of the same source."""

    function: str
    module: str
    spec: object
    code: CodeType
    line: int

    @staticmethod
    def of(function: object, frame: FrameType) -> "_Site":
        module, spec = frame.f_globals.get("__name__", ""), frame.f_globals.get("__spec__")
        name = getattr(function, "__qualname__", "")
        return _Site(name, module, spec, frame.f_code, frame.f_lineno)

    def redefines(self, old: "_Site") -> bool:
        """Whether this replaces `old` because a notebook cell or a module was run again.

        Reloading gives a module a new spec. An edited cell has a new file name.
        """
        same_file = self.code.co_filename == old.code.co_filename
        same_name = self.function == old.function and (same_file or self.module == old.module)
        is_neighbour = same_file and self.spec is old.spec and self.line != old.line
        return same_name and self.code is not old.code and not is_neighbour


@dataclass(frozen=True)
class Implementation:
    """How an `ingot.Library` compiles one of its operators."""

    lowering: Lowering | None = None
    rule: Rule | None = None
    has_cuda: bool = False


REGISTERED: dict[OpOverload, tuple[Rule, _Site]] = {}
IMPLEMENTED: dict[OpOverload, Implementation] = {}


def user_rules() -> Mapping[OpOverload, Rule]:
    """Returns a snapshot, so that later registrations do not affect a compilation in progress."""
    return {operator: rule for operator, (rule, _) in list(REGISTERED.items())}


def operators_for(given: object) -> list[OpOverload]:
    """Returns the overloads that a rule registered for `given` applies to."""
    name = names.canonical(given)
    operators = names.compilable(name)
    if not all(map(torch_compat.is_functional, operators)):
        raise IngotError(
            f"{name} is never in a captured graph, where nothing is changed in place; "
            "write the rule for the operator that returns a new tensor"
        )
    return operators


def register(
    operators: list[OpOverload],
    function: Callable[..., Any],
    category: str,
    caller: FrameType,
    emits: frozenset[OpOverload] | None,
) -> None:
    """Registers `function` for all of the operators, or for none."""
    if not callable(function):
        raise IngotError(f"a decomposition must be a function, not {type(function).__name__}")
    site = _Site.of(function, caller)
    place, rules = f"{site.code.co_filename}:{site.line}", {}
    for operator in operators:
        try:
            rules[operator] = replace(user_rule(operator, function, category, place), emits=emits)
        except IngotError as error:
            if len(operators) == 1:
                raise
            choice = ", ".join(map(str, operators))
            raise IngotError(
                f"{error}. To write a rule for one overload, name it: {choice}"
            ) from None
        if operator in REGISTERED and not site.redefines(REGISTERED[operator][1]):
            raise duplicate(operator, REGISTERED[operator][0], rules[operator])
    REGISTERED.update((operator, (rule, site)) for operator, rule in rules.items())


def user_rule(
    operator: OpOverload, function: Callable[..., Any], category: str, place: str
) -> Rule:
    return Rule(_guarded(fitted(function, operator), operator, place), "user", category, place)


def _guarded(function: Callable[..., Any], operator: OpOverload, place: str) -> Callable[..., Any]:
    """Makes any exception in a user's rule fatal. As a decline, a lowering would hide the bug."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (DeclinedError, RefusedError):
            raise
        except Exception as error:  # The user's code may raise anything.
            file = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "")
            frames = traceback.extract_tb(error.__traceback__)
            places = [place, *(f"{file}:{x.lineno}" for x in frames if x.filename == file)]
            raise FaultyRuleError(
                f"the decomposition of {operator} failed at {places[-1]} "
                f"({type(error).__name__}: {first_line(error)}); "
                "mend it, or return NotImplemented to decline the call"
            ) from error

    return guarded
