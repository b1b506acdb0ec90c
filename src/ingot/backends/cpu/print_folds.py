"""Prints the accumulator of a vector loop: a reduction, or a scan."""

from typing import NamedTuple

from ingot.backends.c import elements, vectors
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


def combined(fold: Fold, earlier: Vector, later: Vector) -> Vector:
    op = Pointwise(fold.combiner.function)
    return vectors.expression(op, [earlier, later], fold.result.dtype)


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
    declared, op = f"{value_type(dtype)} {total}", Pointwise(fold.combiner.function)
    if dtype in INTEGERS:
        step = elements.scalar_expression(op, [total.name, vectors.lane(name, dtype)], dtype)
        each_lane = "for (int lane = 0; lane < IG_LANES; lane++)"
        return [f"{declared} = {identity(fold)};", f"{each_lane} {total} = {step};"]
    if dtype is DType.float64:
        low, high = vectors.variable(name, dtype)
        (name,) = combined(fold, [low], [high])
    return [f"{declared} = {fold.combiner.across_lanes}_{vectors.suffix(dtype)}({name});"]


def scan(fold: Fold, value: Vector) -> FoldLines:
    """Hillis and Steele's scan within each register, after which the total so far joins in."""
    total, dtype = fold.result, fold.result.dtype
    kind, typed, carry = vectors.register_type(dtype), vectors.suffix(dtype), f"{total}_carry"
    lanes = "IG_HALF_LANES" if vectors.is_wide(dtype) else "IG_LANES"
    numbers = f"ig_lane_numbers_{typed}()"

    def permuted(part: str, index: str) -> str:
        return f"({kind})ig_permute_{typed}((ig_vec_{typed}){part}, {index})"

    update = [vectors.definition(total.name, dtype, value)]
    for part in vectors.variable(total.name, dtype):
        (both,) = combined(fold, ["earlier"], [part])
        update += [
            f"IG_UNROLL_FULLY for (int distance = 1; distance < {lanes}; distance *= 2) {{",
            f"  {kind} earlier = {permuted(part, f'{numbers} - distance')};",
            f"  {part} = IG_SELECT({typed}, {numbers} < distance, {part}, {both});",
            "}",
            f"{part} = {combined(fold, [carry], [part])[0]};",
            f"{carry} = {permuted(part, f'{numbers} | ({lanes} - 1)')};",
        ]
    return FoldLines([f"{kind} {carry} = {vectors.splat(identity(fold), dtype)[0]};"], update, [])
