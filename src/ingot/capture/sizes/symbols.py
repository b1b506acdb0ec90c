"""Gives the dynamic sizes of an entry point their names, ranges and bindings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ingot import torch_compat
from ingot.capture.exported import Exported, FixedSizes, input_tensors
from ingot.capture.sizes import dynamic
from ingot.errors import IngotError, UnsupportedError
from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.program import Binding
from ingot.ir.sizes import LARGEST_SIZE, Shape, Symbol
from ingot.lower.symbolic import SizeTable
from ingot.lower.tensors import claim
from ingot.torch_compat import DimRequest

_RESERVED = re.compile(
    r"(i|r|step|data)\d+(_limit)?|"
    r"asm|auto|bool|break|case|char|const|continue|default|do|double|else|enum|extern"
    r"|false|float|for|goto|if|inline|int|linux|long|register|restrict|return|short|signed|sizeof"
    r"|static|struct|switch|true|typedef|typeof|union|unix|unsigned|void|volatile|while"
)


@dataclass(frozen=True)
class DynamicSizes:
    """The symbolic shapes of an entry point's inputs, shared by all its traces."""

    shapes: Sequence[Shape]
    bindings: Sequence[Binding]
    examples: Mapping[Symbol, int]

    def narrowed(self, values: Mapping[Symbol, int]) -> "DynamicSizes":
        return DynamicSizes(
            [tuple(sizes.substitute(size, values) for size in shape) for shape in self.shapes],
            [binding for binding in self.bindings if binding.symbol not in values],
            {symbol: size for symbol, size in self.examples.items() if symbol not in values},
        )

    def fixed_axes(self, general: "DynamicSizes") -> FixedSizes:
        return frozenset(
            ((port, axis), size)
            for port, shape in enumerate(self.shapes)
            for axis, size in enumerate(shape)
            if isinstance(size, int) and size != general.shapes[port][axis]
        )

    def table_for(self, exported: Exported, builder: Builder) -> SizeTable:
        """Maps a trace's sympy symbols to sizes, and demands the ranges that the trace assumed."""
        table = SizeTable()
        for symbol, uses in _uses(exported).items():
            use = _simplest(uses)
            size = (self.shapes[use.port][use.axis] - use.offset) // use.scale
            table.define(symbol, size)
            if (bounds := exported.ranges.get(symbol)) is not None:
                if bounds.lower > 2:
                    builder.demand(size - int(bounds.lower), f"{size} >= {bounds.lower}")
                if bounds.upper < LARGEST_SIZE:
                    builder.demand(int(bounds.upper) - size, f"{size} <= {bounds.upper}")
        return table


@dataclass(frozen=True)
class _Use:
    """An input's axis whose size is `scale * symbol + offset`."""

    port: int
    axis: int
    scale: int
    offset: int
    size: torch.SymInt
    request: DimRequest | None

    @property
    def least(self) -> int | None:
        """The least value of the symbol that the request allows."""
        if self.request is None or self.request.low is None:
            return None
        size = self.request.scale * self.request.low + self.request.offset
        return -((self.offset - size) // self.scale)

    @property
    def most(self) -> int | None:
        if self.request is None or self.request.high is None:
            return None
        size = self.request.scale * self.request.high + self.request.offset
        return (size - self.offset) // self.scale


def _uses(exported: Exported) -> dict[Any, list[_Use]]:
    ports, requests = exported.arguments.ports, dynamic.requests(exported.dims)
    uses: dict[Any, list[_Use]] = {}
    for port, tensor in enumerate(input_tensors(exported.program)):
        for axis, size in enumerate(tensor.shape):
            formula, request = torch_compat.expression(size), requests.get((port, axis))
            if formula.is_number and request and not request.optional:
                raise IngotError(
                    f"axis {axis} of '{ports[port]}' is fixed at {formula} in the exported "
                    "program; export the model again with that axis in dynamic_shapes"
                )
            offset, term = formula.as_coeff_Add()
            scale, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol and scale > 0:
                use = _Use(port, axis, int(scale), int(offset), size, request)  # type: ignore[arg-type]
                uses.setdefault(symbol, []).append(use)
    return uses


def _simplest(uses: Sequence[_Use]) -> _Use:
    return min(uses, key=lambda use: (use.scale, abs(use.offset)))


def bind_sizes(exported: Exported) -> DynamicSizes:
    ports, uses = exported.arguments.ports, _uses(exported)
    table, bindings, examples, taken = SizeTable(), [], {}, set[str]()
    for symbol, places in uses.items():
        use = _simplest(places)
        named = (place.request.root for place in places if place.request and place.request.root)
        name = claim(_identifier(next(named, f"{ports[use.port]}_dim{use.axis}")), taken)
        own = Symbol(name, *_range(name, exported.ranges.get(symbol), places, exported.is_adopted))
        example = torch_compat.example_size(use.size)
        table.define(symbol, own)
        bindings.append(Binding(own, use.port, use.axis, use.scale, use.offset))
        examples[own] = (
            sizes.typical(own) if example is None else (example - use.offset) // use.scale
        )
    inputs = input_tensors(exported.program)
    for name, tensor in zip(ports, inputs, strict=True):
        if any(torch_compat.expression(size).free_symbols - set(uses) for size in tensor.shape):
            raise UnsupportedError(
                f"the sizes of '{name}' cannot be told apart; give each its own torch.export.Dim"
            )
    return DynamicSizes([table.shape(x.shape) for x in inputs], bindings, examples)


def _range(name: str, exported: Any, uses: list[_Use], narrows_only: bool) -> tuple[int, int]:
    low, high = 0, LARGEST_SIZE
    if exported is not None:
        low, high = int(max(exported.lower, 0)), int(min(exported.upper, high))
    least = [size for use in uses if (size := use.least) is not None]
    most = [size for use in uses if (size := use.most) is not None]
    # Export assumes sizes of at least 2, and reports that bound if it was given no minimum.
    if low == 2 and (high == LARGEST_SIZE or any(use.request for use in uses)):
        low = 0 if least == [0] * len(uses) and not narrows_only else 1
    beyond = any(0 < size < low for size in least) or any(size > high for size in most)
    lowest = max(low, *least, *(-(use.offset // use.scale) for use in uses))
    highest = min([high, *most])
    if lowest > highest or (beyond and narrows_only):
        raise IngotError(
            f"a dynamic shape can only narrow the range of {name}, which is {low}..{high}; "
            "export the model again for another"
        )
    return lowest, highest


def _identifier(name: str) -> str:
    """A name that is valid in C, and clashes with no keyword or loop counter."""
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name).lstrip("_")
    if not plain[:1].isalpha():
        plain = f"size_{plain}"
    return f"{plain}_" if _RESERVED.fullmatch(plain) else plain
