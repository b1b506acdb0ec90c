"""Chooses, for each operator, among its lowering and its rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ingot import torch_compat
from ingot.errors import IngotError
from ingot.lower.lowering import DeclinedError, Lowering, OpOverload, RefusedError
from ingot.lower.ops import RULES, lowering_of
from ingot.lower.policy import names
from ingot.lower.policy.categories import WRAPPED, category_of
from ingot.lower.policy.pytorch import curated_rule, experimental_rule
from ingot.lower.policy.user import Implementation
from ingot.lower.rule import Rule


@dataclass(frozen=True)
class Policy:
    """Which operators to decompose. An operator's own name takes precedence over its category."""

    user_rules: Mapping[OpOverload, Rule] = field(default_factory=dict)
    """These are tried even before a lowering."""
    enabled: frozenset[OpOverload | str] = frozenset()
    """Operators and categories to decompose although they have a lowering."""
    disabled: frozenset[OpOverload | str] = frozenset()
    """Operators and categories to keep whole."""
    experimental: bool = False
    custom: Mapping[OpOverload, Implementation] = field(default_factory=dict)

    @staticmethod
    def named(
        enable: Sequence[str],
        disable: Sequence[str],
        experimental: bool,
        user_rules: Mapping[OpOverload, Rule],
        custom: Mapping[OpOverload, Implementation],
    ) -> "Policy":
        """Makes a policy from canonical names of operators and categories."""
        enabled, disabled = (
            {item: name for name in given for item in _expand(name)} for given in (enable, disable)
        )
        if both := min(enabled.keys() & disabled.keys(), key=str, default=None):
            first, second = enabled[both], disabled[both]
            how = "" if first == second else f" ({first} is enabled, and {second} is disabled)"
            raise IngotError(f"{both} is both enabled and disabled{how}; leave one of them out")
        inner = {x for name in enable for x in _wrapped(".".join(name.split(".")[:2]))}
        selected = frozenset(enabled.keys() | (inner - disabled.keys()))
        return Policy(user_rules, selected, frozenset(disabled), experimental, custom)

    def choices(self, operator: OpOverload) -> Sequence[Lowering | Rule]:
        users_rule, rules = self.user_rule(operator), self.rules(operator)
        lowering = self.lowering(operator)
        ordered: list[Lowering | Rule | None]
        if self.is_disabled(operator) and (rules or not lowering):
            if not users_rule and not lowering:
                raise DeclinedError(_kept_whole(operator, "it"))
            ordered = [lowering, _refusal(operator)]
        elif self.decomposes(operator):
            ordered = [*rules, lowering]
        else:
            ordered = [lowering, *rules]
        found = [choice for choice in (users_rule, *ordered) if choice]
        if not found and experimental_rule(operator):
            raise DeclinedError(
                f"there is no lowering or default decomposition of {operator}; enable it to use "
                "PyTorch's rule, which Ingot does not vouch for, or write it with other operators"
            )
        return found

    def lowering(self, operator: OpOverload) -> Lowering | None:
        return self.custom.get(operator, Implementation()).lowering or lowering_of(operator)

    def user_rule(self, operator: OpOverload) -> Rule | None:
        rule = self.user_rules.get(operator)
        is_off = rule and rule.category in self.disabled and operator not in self.enabled
        return None if is_off else rule

    def rules(self, operator: OpOverload) -> list[Rule]:
        """Ingot's and PyTorch's rules, best first, whether or not the operator is disabled."""
        takes_any = self.experimental or operator in self.enabled
        extra = experimental_rule(operator) if takes_any else None
        own = self.custom.get(operator, Implementation()).rule or RULES.get(operator)
        return [rule for rule in (own, curated_rule(operator), extra) if rule]

    def is_enabled(self, operator: OpOverload) -> bool:
        return _selects(self.enabled, self.disabled, operator)

    def is_disabled(self, operator: OpOverload) -> bool:
        return _selects(self.disabled, self.enabled, operator)

    def decomposes(self, operator: OpOverload) -> bool:
        """Whether an operator's rules are tried before its lowering."""
        inner = _wrapped(str(operator.overloadpacket))
        return self.is_enabled(operator) or any(
            self.user_rule(x) or (self.is_enabled(x) and self.rules(x)) for x in inner
        )

    def overrides(self) -> Iterator[str]:
        """Describes each rule of the user's that overrides enabling or disabling."""
        for operator in self.user_rules:
            if rule := self.user_rule(operator):
                overrides = f"the decomposition of {operator} at {rule.place} overrides"
                if self.is_disabled(operator):
                    yield f"{overrides} its being disabled (except in a table)"
                elif self.is_enabled(operator) and self.rules(operator):
                    yield f"{overrides} the one that is enabled"

    def can_decompose(self, name: str) -> bool:
        """Whether any operator that a canonical name refers to has a rule."""
        return any(isinstance(x, str) or self.user_rule(x) or self.rules(x) for x in _expand(name))


def _expand(name: str) -> Sequence[OpOverload | str]:
    return [name] if names.is_category(name) else names.overloads(name)


def _wrapped(packet: str) -> list[OpOverload]:
    every = (x for name in WRAPPED.get(packet, ()) for x in names.overloads(name))
    return [x for x in every if torch_compat.is_functional(x)]


def _selects(
    chosen: frozenset[OpOverload | str], opposite: frozenset[OpOverload | str], operator: OpOverload
) -> bool:
    if not chosen or operator in opposite:
        return False
    return operator in chosen or category_of(operator) in chosen


def _kept_whole(operator: OpOverload, what: str) -> str:
    return (
        f"the decomposition of {operator} is disabled, and Ingot has no kernel that runs {what} "
        f"whole; take it, or its category '{category_of(operator)}', out of `disable` or --keep"
    )


def _refusal(operator: OpOverload) -> Rule:
    """Makes a placeholder for disabled rules, which explains why a call that needs them fails."""

    def refuse(*_: object, **__: object) -> None:
        raise RefusedError(_kept_whole(operator, "this call"))

    return Rule(refuse, "ingot", category_of(operator))
