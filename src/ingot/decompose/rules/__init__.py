"""Ingot's own rules, one module for each category."""

from ingot.decompose.registry import Registry
from ingot.decompose.rules import activation, indexing, linear_algebra

RULES = Registry(
    item for module in (activation, indexing, linear_algebra) for item in module.RULES.items()
)
