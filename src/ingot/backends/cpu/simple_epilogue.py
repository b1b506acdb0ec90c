"""Recognizes the commonest epilogues, which hot kernels apply to their sums while in registers."""

import math
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import TypeAlias

from ingot.backends.loops.build_loops import TILES
from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.hot import Option
from ingot.ir.loops import Apply, Block, For, Literal, Load, Memory, Statement, Store, Temp
from ingot.ir.primitives import COPY, Bitcast, Cast, Elementwise, Pointwise
from ingot.ir.quantization import ROUNDING_SHIFT
from ingot.ir.sizes import Size, Symbol

Place: TypeAlias = tuple[Memory, Size]
"""An operand, and the element at which it starts."""
_LARGEST_BYTE = 255


@dataclass(frozen=True)
class SimpleEpilogue:
    """`result = min(max(sums + bias + residual, low), high)`, in that order, as in `ig_simple`.

    A result of bytes is rounded too, as in `ig_byte_simple`. It has no bias, and its residual is
    bytes with a scale for each column.
    """

    result: Place
    stride: Size
    """Between the rows of the result, and those of the residual."""
    bias: Place | None = None
    residual: Place | None = None
    residual_scales: Place | None = None
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_bytes(self) -> bool:
        return self.result[0].dtype is DType.uint8

    @property
    def option(self) -> Option:
        return Option.BYTE_EPILOGUES if self.is_bytes else Option.SIMPLE_EPILOGUES

    @property
    def places(self) -> dict[str, Place]:
        names = "result", "bias", "residual", "residual_scales"
        return {name: place for name in names if (place := getattr(self, name))}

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
        dtypes = {dtype, DType.int32, DType.float32} if dtype is DType.uint8 else {dtype}
        if layout is None or not all(_is_plain(x, dtypes) for x in self.statements):
            return None
        found, value = SimpleEpilogue(*layout), self._beneath(store.value, COPY) or store.value
        if found.is_bytes:
            whole = self._beneath(value, Cast(DType.uint8))
            shifted = whole and self._beneath(whole, Bitcast(DType.int32))
            if (
                not (rounding := shifted and self._number(shifted, "add"))
                or rounding[0] != ROUNDING_SHIFT
            ):
                return None
            value = rounding[1]
        if bound := self._number(value, "min"):
            found, value = replace(found, high=bound[0]), bound[1]
        if bound := self._number(value, "max"):
            found, value = replace(found, low=bound[0]), bound[1]
        if found.is_bytes:
            if not 0 <= found.low <= found.high <= _LARGEST_BYTE:
                return None
            found, value = self._with_scaled_residual(found, value)
        else:
            if addend := self._operand(value, "add", found.stride):
                found, value = replace(found, residual=addend[0]), addend[1]
            if addend := self._operand(value, "add", 0):
                found, value = replace(found, bias=addend[0]), addend[1]
        sums = self.sources.get(self._beneath(value, COPY) or value)
        return found if isinstance(sums, Load) and sums.memory in TILES.values() else None

    def _with_scaled_residual(
        self, found: SimpleEpilogue, value: Temp
    ) -> tuple[SimpleEpilogue, Temp]:
        for rest, term in self._splits(value, "add"):
            scaled = isinstance(term, Apply) and self._operand(term.result, "mul", 0)
            steps = scaled and self._beneath(scaled[1], Cast(DType.float32))
            if scaled and steps and isinstance(load := self.sources[steps], Load):
                layout = self._layout(load)
                if layout and layout[1] == found.stride:
                    return replace(found, residual=layout[0], residual_scales=scaled[0]), rest
        return found, value

    def _beneath(self, value: Temp, op: Elementwise) -> Temp | None:
        """The operand of `op`, if that gives the value."""
        source = self.sources.get(value)
        return source.operands[0] if isinstance(source, Apply) and source.op == op else None

    def _splits(self, value: Temp, function: str) -> list[tuple[Temp, Statement]]:
        """If that function gives the value: each operand, with the source of the other."""
        match self.sources.get(value):
            case Apply(op=Pointwise(own), operands=(a, b)) if own.name == function:
                return [(a, self.sources[b]), (b, self.sources[a])]
        return []

    def _number(self, value: Temp, function: str) -> tuple[float, Temp] | None:
        """If the function gives the value from a number: that, and its other operand."""
        match self._splits(value, function):
            case [(rest, Literal(value=bound)), _] if not math.isnan(bound):
                return float(bound), rest
        return None

    def _operand(self, value: Temp, function: str, stride: Size) -> tuple[Place, Temp] | None:
        """If the function gives the value from a matrix with that stride: that, and the rest."""
        for rest, other in self._splits(value, function):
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


def _is_plain(statement: Statement, dtypes: Set[DType]) -> bool:
    """Whether it cannot fail, and gives one of those dtypes."""
    match statement:
        case Load(result) | Literal(result) | Apply(result, site=None):
            return result.dtype in dtypes
    return False
