"""The operations that bring sizes from data into a Graph, and check them as the run goes."""

from dataclasses import dataclass

from ingot.ir.dtypes import DType
from ingot.ir.graph import Op, TensorType, require
from ingot.ir.sizes import Size, Symbol


@dataclass(frozen=True)
class Measure(Op):
    """Gives `symbol` the value of its operand, for the nodes after it in the same Graph.

    The run fails if that is negative or above the symbol's bound.
    """

    symbol: Symbol

    @property
    def defined_sizes(self) -> tuple[Symbol, ...]:
        return (self.symbol,)

    @property
    def has_effect(self) -> bool:
        return True

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(operands == (TensorType(DType.int64, ()),), "a size is one int64")
        return ()


@dataclass(frozen=True)
class Require(Op):
    """Fails the run if `margin`, a formula of sizes from data, is negative."""

    margin: Size
    message: str

    @property
    def has_effect(self) -> bool:
        return True

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return ()
