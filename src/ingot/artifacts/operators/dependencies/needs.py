"""What an operator needs of a runtime."""

from dataclasses import dataclass

from ingot.ir.dtypes import DType
from ingot.lower.lowering import OpOverload

ALWAYS = frozenset({DType.bool, DType.int64, DType.float32})
"""The dtypes of masks, indices and plain arithmetic, which no `Needs` lists."""


@dataclass(frozen=True)
class Needs:
    primitives: frozenset[str] = frozenset()
    """As `op_name` calls them. Views, constants and control flow need no kernel."""
    dtypes: frozenset[DType] = frozenset()
    """Those that it computes in, beyond those of its operands and results and beyond `ALWAYS`."""
    custom: frozenset[OpOverload] = frozenset()
    """The operators of an `ingot.Library` whose C it reaches."""

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(
            self.primitives | other.primitives,
            self.dtypes | other.dtypes,
            self.custom | other.custom,
        )
