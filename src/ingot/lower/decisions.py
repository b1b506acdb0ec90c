"""The record of how each call of an operator was compiled."""

from dataclasses import dataclass

from ingot.ir.graph import Origin
from ingot.lower.lowering import Lowering, OpOverload
from ingot.lower.rule import Rule


@dataclass(frozen=True)
class Decision:
    """In a list of them, the calls that a rule made follow the call that it opened."""

    operator: OpOverload
    choice: Lowering | Rule | None
    """What served the call; None if nothing did."""
    depth: int
    """The number of rules that led to it: 0 for a call of the model's own."""
    origin: Origin
    reason: str = ""
    """Why nothing did."""
