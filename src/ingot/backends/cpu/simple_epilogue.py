"""Recognizes the commonest epilogues, which hot kernels apply to their sums while in registers."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

from ingot.backends.loops.build_loops import TILES
from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.functions import FUNCTIONS
from ingot.ir.loops import Apply, Block, For, Literal, Load, Memory, Statement, Store, Temp
from ingot.ir.primitives import Pointwise
from ingot.ir.sizes import Size, Symbol

Place: TypeAlias = tuple[Memory, Size]
"""An operand, and the element at which it starts."""


@dataclass(frozen=True)
class SimpleEpilogue:
    """`result = min(max(sums + bias + residual, low), high)`, in that order, as in `ig_simple`."""

    result: Place
    stride: Size
    """Between the rows of the result, and those of the residual."""
    bias: Place | None = None
    residual: Place | None = None
    low: float = -math.inf
    high: float = math.inf

    @property
    def places(self) -> dict[str, Place]:
        named = {"result": self.result, "bias": self.bias, "residual": self.residual}
        return {name: place for name, place in named.items() if place}

    @property
    def formulas(self) -> list[Size]:
        return [self.stride, *(start for _, start in self.places.values())]


def as_simple(epilogue: Block) -> SimpleEpilogue | None:
    match epilogue:
        case (*outer, For(row, body=(*inner, For(column, body=(*steps, Store() as store))))):
            return _Matcher(row, column, (*outer, *inner, *steps)).match(store)
    return None


class _Matcher:
    def __init__(self, row: Symbol, column: Symbol, statements: Block) -> None:
        self.row, self.column = row, column
        self.statements = statements
        self.sources = {x.result: x for x in statements if isinstance(x, Apply | Load | Literal)}

    def match(self, store: Store) -> SimpleEpilogue | None:
        """Peels each optional step off the stored value, last first, down to the sums."""
        layout, dtype = self._layout(store), store.memory.dtype
        if layout is None or not all(_is_plain(x, dtype) for x in self.statements):
            return None
        found, value = SimpleEpilogue(*layout), store.value
        if bound := self._bound(value, "min"):
            found, value = replace(found, high=bound[0]), bound[1]
        if bound := self._bound(value, "max"):
            found, value = replace(found, low=bound[0]), bound[1]
        if addend := self._addend(value, found.stride):
            found, value = replace(found, residual=addend[0]), addend[1]
        if addend := self._addend(value, 0):
            found, value = replace(found, bias=addend[0]), addend[1]
        sums = self.sources.get(value)
        if isinstance(sums, Apply) and sums.op == Pointwise(FUNCTIONS["copy"]):
            sums = self.sources[sums.operands[0]]
        return found if isinstance(sums, Load) and sums.memory in TILES.values() else None

    def _splits(self, value: Temp, function: str) -> list[tuple[Temp, Statement]]:
        """If that function gives the value: each operand, with the source of the other."""
        match self.sources.get(value):
            case Apply(op=Pointwise(own), operands=(a, b)) if own.name == function:
                return [(a, self.sources[b]), (b, self.sources[a])]
        return []

    def _bound(self, value: Temp, function: str) -> tuple[float, Temp] | None:
        """The number that the function clamps to, and what it clamps, if it gives the value."""
        match self._splits(value, function):
            case [(rest, Literal(value=bound)), _] if not math.isnan(bound):
                return float(bound), rest
        return None

    def _addend(self, value: Temp, stride: Size) -> tuple[Place, Temp] | None:
        """An operand with that stride which is added to give the value, and what it is added to."""
        for rest, other in self._splits(value, "add"):
            layout = self._layout(other) if isinstance(other, Load) else None
            if layout and layout[1] == stride:
                return layout[0], rest
        return None

    def _layout(self, access: Load | Store) -> tuple[Place, Size] | None:
        """Where a matrix with adjacent columns starts, and the stride of its rows."""
        across = sizes.linear_in(access.address, self.column)
        down = across and across[0] == 1 and sizes.linear_in(across[1], self.row)
        if not down or access.memory in TILES.values():
            return None
        stride, start = down
        return (access.memory, start), stride


def _is_plain(statement: Statement, dtype: DType) -> bool:
    """Whether it cannot fail, and gives that dtype."""
    match statement:
        case Load(result) | Literal(result) | Apply(result, site=None):
            return result.dtype is dtype
    return False
