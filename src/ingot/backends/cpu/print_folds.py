"""Prints the accumulator of a vector loop: a reduction, or a scan."""

from typing import NamedTuple

from ingot.backends.c import vectors
from ingot.backends.c.syntax import literal, value_type
from ingot.backends.c.vectors import Vector
from ingot.ir.dtypes import INTEGERS, DType
from ingot.ir.loops import Fold
from ingot.ir.primitives import Pointwise


class FoldLines(NamedTuple):
    before: list[str]
    """The lines before the loop."""
    update: list[str]
    after: list[str]


def identity(fold: Fold) -> str:
    return literal(fold.combiner.identity(fold.result.dtype), fold.result.dtype)


def combined(fold: Fold, left: Vector, right: Vector) -> Vector:
    op = Pointwise(fold.combiner.function)
    return vectors.expression(op, [left, right], fold.result.dtype)


def reduction(fold: Fold, value: Vector) -> FoldLines:
    """Masked lanes keep their partial results.

    Two accumulators take turns, so that an iteration need not wait for the one before.
    """
    total, dtype = fold.result, fold.result.dtype
    names = f"{total}_lanes", f"{total}_other", f"{total}_new"
    own, other, new = (vectors.variable(name, dtype) for name in names)
    live = vectors.select("ig_first_lanes(count)", combined(fold, own, value), own, dtype)
    return FoldLines(
        [vectors.definition(x, dtype, vectors.splat(identity(fold), dtype)) for x in names[:2]],
        [
            vectors.definition(names[2], dtype, live),
            vectors.assignment(names[0], dtype, other),
            vectors.assignment(names[1], dtype, new),
        ],
        [vectors.assignment(names[0], dtype, combined(fold, own, other)), *_across(fold, names[0])],
    )


def _across(fold: Fold, name: str) -> list[str]:
    """Combines the lanes of a variable."""
    total, dtype = fold.result, fold.result.dtype
    declared, (first, *others) = f"{value_type(dtype)} {total}", vectors.variable(name, dtype)
    lines = [f"{first} = {combined(fold, [first], [other])[0]};" for other in others]
    if dtype not in INTEGERS:
        return [
            *lines,
            f"{declared} = {fold.combiner.across_lanes}_{vectors.suffix(dtype)}({first});",
        ]
    (both,) = combined(fold, [first], ["other"])
    swapped = _permuted(first, f"{_lane_numbers(dtype)} ^ distance", dtype)
    step = [f"{vectors.register_type(dtype)} other = {swapped};", f"{first} = {both};"]
    return [*lines, *_each_distance(dtype, step), f"{declared} = {first}[0];"]


def scan(fold: Fold, value: Vector) -> FoldLines:
    """Hillis and Steele's scan within each register, after which the total so far joins in."""
    total, dtype = fold.result, fold.result.dtype
    kind, numbers, carry = vectors.register_type(dtype), _lane_numbers(dtype), f"{total}_carry"
    update = [vectors.definition(total.name, dtype, value)]
    back = f"({numbers} - distance) & ({numbers} >= distance)"
    for part in vectors.variable(total.name, dtype):
        (both,) = combined(fold, [part], ["earlier"])
        if fold.combiner.name in ("add", "mul"):  # The others may take the first lane twice.
            both = f"IG_SELECT({vectors.suffix(dtype)}, {numbers} < distance, {part}, {both})"
        step = [f"{kind} earlier = {_permuted(part, back, dtype)};", f"{part} = {both};"]
        update += [
            *_each_distance(dtype, step),
            f"{part} = {combined(fold, [part], [carry])[0]};",
            f"{carry} = {_permuted(part, f'{numbers} | ({_lanes(dtype)} - 1)', dtype)};",
        ]
    return FoldLines([f"{kind} {carry} = {vectors.splat(identity(fold), dtype)[0]};"], update, [])


def _lanes(dtype: DType) -> str:
    return "IG_HALF_LANES" if vectors.is_wide(dtype) else "IG_LANES"


def _lane_numbers(dtype: DType) -> str:
    return f"ig_lane_numbers_{vectors.suffix(dtype)}()"


def _permuted(register: str, index: str, dtype: DType) -> str:
    typed = vectors.suffix(dtype)
    return (
        f"({vectors.register_type(dtype)})ig_permute_{typed}((ig_vec_{typed}){register}, {index})"
    )


def _each_distance(dtype: DType, step: list[str]) -> list[str]:
    head = f"IG_UNROLL_FULLY for (int distance = 1; distance < {_lanes(dtype)}; distance *= 2) {{"
    return [head, *(f"  {line}" for line in step), "}"]
