"""Chooses, for each operator, among a lowering and the rules that there are for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ingot.decompose.pytorch import curated_rule
from ingot.decompose.rules import RULES
from ingot.frontend.lowering import Lowering, OpOverload
from ingot.frontend.lowerings import LOWERINGS
from ingot.frontend.rule import Rule


@dataclass(frozen=True)
class Policy:
    user_rules: Mapping[OpOverload, Rule] = field(default_factory=dict)
    """These are tried even before a lowering."""
    enabled: frozenset[OpOverload] = frozenset()
    """Operators to decompose although they have a lowering."""
    disabled: frozenset[OpOverload] = frozenset()
    """Operators to keep whole."""

    def choices(self, operator: OpOverload) -> Sequence[Lowering | Rule]:
        lowering = [LOWERINGS.get(operator)]
        rules = [] if operator in self.disabled else [RULES.get(operator), curated_rule(operator)]
        ordered = [*rules, *lowering] if operator in self.enabled else [*lowering, *rules]
        return [choice for choice in (self.user_rules.get(operator), *ordered) if choice]
