"""`ingot.Decompositions` and `ingot.decomposition`. They import PyTorch only when they are used."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ingot.errors import IngotError, warn_user

if TYPE_CHECKING:
    from ingot.lower.policy.policy import Policy

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, init=False)
class Decompositions:
    """Which operators to decompose into simpler ones, and which to keep whole.

    `enable` decomposes an operator even if Ingot has a kernel for it, and `disable` keeps it whole.
    Each takes overloads, packets, their names, or categories. `experimental` adds PyTorch's other
    rules.
    """

    enable: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    experimental: bool = False

    def __init__(self, enable: Any = (), disable: Any = (), experimental: bool = False) -> None:
        if not isinstance(experimental, bool):
            raise IngotError(f"experimental is {experimental!r}; give True or False")
        object.__setattr__(self, "enable", _operators_and_categories(enable))
        object.__setattr__(self, "disable", _operators_and_categories(disable))
        object.__setattr__(self, "experimental", experimental)
        if self.enable or self.disable:
            _warn(_resolved(self).overrides())

    def table(self) -> dict[Any, Callable[..., Any]]:
        """The rules by overload, for `ExportedProgram.run_decompositions` or `aot_autograd`.

        They yield only ATen operators. A rule that declines a call leaves it in place.
        """
        from ingot.lower.policy.table import table_of

        return table_of(policy_of(self))


def policy_of(request: Decompositions) -> "Policy":
    """Resolves a request against the current rules, and warns of parts that have no effect."""
    policy = _resolved(request)
    _warn(policy.overrides())
    idle = (name for name in request.enable if not policy.can_decompose(name))
    _warn(f"{name} is enabled, but it has no decomposition and stays whole" for name in idle)
    return policy


def decomposition(
    aten_op: Any, category: str | None = None, *, emits: Any = None
) -> Callable[[_Function], _Function]:
    """Registers the decorated function as the rule for an overload, or for all those of a packet.

    The function takes the arguments of the schema in their order, and computes the result with
    other operators, or returns `NotImplemented` to decline. It wins over Ingot's rules and kernels.
    `emits` declares all the operators that it can call, for runtimes built from a list of names.
    """
    from ingot.lower.policy import names, user

    if category is not None and not (isinstance(category, str) and _is_word(category)):
        raise IngotError(f"category is {category!r}; give one word, such as 'activation'")
    operators = [x for given in _listed(aten_op) for x in user.operators_for(given)]
    declared = None if emits is None else names.declared(_listed(emits))

    def register(function: _Function) -> _Function:
        user.register(operators, function, category or "user", sys._getframe(1), declared)
        return function

    return register


def _resolved(request: Decompositions) -> "Policy":
    from ingot.lower.policy.policy import Policy
    from ingot.lower.policy.user import IMPLEMENTED, user_rules

    own = user_rules(), dict(IMPLEMENTED)
    return Policy.named(request.enable, request.disable, request.experimental, *own)


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warn_user(message)


def _is_word(text: str) -> bool:
    return text.replace("-", "_").isidentifier()


def _listed(given: object) -> list[object]:
    # A packet is iterable too, over the names of its overloads.
    if isinstance(given, str | bytes) or callable(given) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def operator_names(given: object) -> tuple[str, ...]:
    """Returns the canonical names of one operator or several."""
    if given is None or not (items := _listed(given)):
        return ()
    from ingot.lower.policy import names

    return tuple(sorted(map(names.canonical, items)))


def _operators_and_categories(given: object) -> tuple[str, ...]:
    if given is None or not (items := _listed(given)):
        return ()
    from ingot.lower.policy import names, user
    from ingot.lower.policy.categories import CATEGORIES

    categories = CATEGORIES | {rule.category for rule in user.user_rules().values()}
    return tuple(sorted({names.canonical(item, categories) for item in items}))
