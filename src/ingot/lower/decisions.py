"""The record of how each call of an operator was compiled."""

from dataclasses import dataclass

from ingot.ir.graph import Origin
from ingot.lower.lowering import Lowering, OpOverload
from ingot.lower.rule import Rule


@dataclass(frozen=True)
class Decision:
    """How one call was compiled. In a list, a decomposed call precedes those of its rule."""

    operator: OpOverload
    choice: Lowering | Rule | None
    """The lowering or rule that accepted the call, or None if it is unsupported."""
    depth: int
    """The number of enclosing decompositions: 0 for a call in the model itself."""
    origin: Origin
    reason: str = ""
    """Why the call is unsupported."""
