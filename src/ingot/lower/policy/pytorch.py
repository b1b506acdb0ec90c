"""PyTorch's rules: the curated ones, which Ingot trusts, and the experimental rest."""

from collections.abc import Callable
from typing import Any

from ingot import torch_compat
from ingot.lower.lowering import OpOverload
from ingot.lower.ops import CURATED
from ingot.lower.policy.categories import category_of
from ingot.lower.rule import Rule


def curated_rule(operator: OpOverload) -> Rule | None:
    """Returns PyTorch's rule if it is curated, or else the composite kernel that eager runs."""
    listed = torch_compat.registered_decomposition(operator) if _is_listed(operator) else None
    return _rule(operator, listed or torch_compat.composite_kernel(operator))


def experimental_rule(operator: OpOverload) -> Rule | None:
    if _is_listed(operator):
        return None
    return _rule(operator, torch_compat.registered_decomposition(operator))


def _is_listed(operator: OpOverload) -> bool:
    return str(operator) in CURATED or str(operator.overloadpacket) in CURATED


def _rule(operator: OpOverload, function: Callable[..., Any] | None) -> Rule | None:
    return Rule(function, "pytorch", category_of(operator)) if function else None
