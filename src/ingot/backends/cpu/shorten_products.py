"""Multiplies in 16 bits where the ranges of the factors allow it, as those of pixels often do.

On x86 that takes half the time of a product of 32 bits, or less.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ingot.ir import loops
from ingot.ir.dtypes import INTEGERS, DType, storage
from ingot.ir.functions import FUNCTIONS
from ingot.ir.loops import Apply, Block, For, Literal, Statement, Temp
from ingot.ir.primitives import Cast, Pointwise

Range: TypeAlias = tuple[int, int]
"""The least and the greatest value."""

_SHORT = 1 << 15
_PRODUCT = Pointwise(FUNCTIONS["mul"])
_IN_SHORTS = {frozenset({DType.int32}): "ig_multiply_shorts({0}, {1})"}
_SHORT_PRODUCT = Pointwise(replace(_PRODUCT.function, name="short_mul", vector=_IN_SHORTS))
_MONOTONIC: Mapping[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "min": min,
    "max": max,
    "shift_right": lambda x, count: x >> count if 0 <= count < 64 else 1 << 64,
}
"""These have their extremes where both operands have one."""


def shorten_products(block: Block) -> Block:
    ranges = _ranges(block)

    def shortened(statement: Statement) -> Statement:
        if not isinstance(statement, Apply) or statement.op != _PRODUCT:
            return statement
        if statement.result.dtype is not DType.int32 or not ranges.keys() >= {*statement.operands}:
            return statement
        lows, highs = zip(*(ranges[x] for x in statement.operands), strict=True)
        fits = min(lows) >= -_SHORT and max(highs) < _SHORT and max(lows) >= 0
        return replace(statement, op=_SHORT_PRODUCT) if fits else statement

    def changed(loop: For) -> list[For]:
        return [replace(loop, body=tuple(map(shortened, loop.body)))]

    return loops.map_loops(block, changed)


def _ranges(block: Block) -> dict[Temp, Range]:
    """The integers that are known to be narrower than their dtype."""
    ranges: dict[Temp, Range] = {}
    for statement in loops.walk(block):
        if isinstance(statement, Literal) and statement.result.dtype in INTEGERS:
            values = [int(statement.value)]
        elif isinstance(statement, Apply) and _is_on_integers(statement):
            given = [ranges.get(x) or _whole_range(x.dtype) for x in statement.operands]
            values = _extremes(statement, given)
        else:
            continue
        low, high = _whole_range(statement.result.dtype)
        if values and low <= min(values) and max(values) <= high:
            ranges[statement.result] = min(values), max(values)
    return ranges


def _is_on_integers(statement: Apply) -> bool:
    return all(x.dtype in INTEGERS for x in (statement.result, *statement.operands))


def _extremes(statement: Apply, given: list[Range]) -> list[int]:
    """Values among which the result's extremes are, unless it wraps. Empty if they are unknown."""
    match statement.op:
        case Cast():
            return list(given[0])
        case Pointwise(function) if function.name in _MONOTONIC:
            return [_MONOTONIC[function.name](x, y) for x in given[0] for y in given[1]]
        case Pointwise(function) if function.name == "and" and min(given[1]) >= 0:
            return [0, given[1][1]]
    return []


def _whole_range(dtype: DType) -> Range:
    limits = np.iinfo(storage(dtype))
    return int(limits.min), int(limits.max)
