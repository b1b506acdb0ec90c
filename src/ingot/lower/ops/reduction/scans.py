"""Running sums, products, extremes and log-sum-exp."""

import math
from collections.abc import Sequence

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.functions import COMBINERS
from ingot.ir.graph import Value
from ingot.ir.primitives import Scan
from ingot.ir.sizes import Symbol
from ingot.lower.lowering import Context, Lowering, Table
from ingot.lower.ops.common import axis_of, finish, operand, replaced, rounded
from ingot.lower.ops.movement.views import move
from ingot.lower.ops.terms import Term, function_for, where


def running(x: Term, combiner: str, axis: int, accumulator: DType | None = None) -> Term:
    if not x.shape or x.shape[axis] == 1:
        return x
    scan = Scan(COMBINERS[function_for(combiner, x.dtype)], axis, accumulator)
    return Term(x.builder, x.builder.apply(scan, x.value))


def log_add_exp(left: Term, right: Term) -> Term:
    larger = left.map("max", right)
    total = larger + (-abs(left - right)).map("exp").map("log1p")
    return where(abs(larger).equals(math.inf), larger, total)


def _running_total(combiner: str) -> Lowering:
    def lower(context: Context, source: Value, dim: int, **_: object) -> Value:
        x, axis = operand(context, source), axis_of(dim, source.rank)
        # A running total drifts, so eager keeps it wider.
        wide = DType.float64 if context.result.dtype is DType.float32 else None
        return finish(context, running(x, combiner, axis, wide))

    return lower


def _running_extreme(combiner: str) -> Lowering:
    def lower(context: Context, source: Value, dim: int) -> Sequence[Value]:
        """Also returns the last position so far that holds the extreme, or a NaN."""
        x, axis = operand(context, source), axis_of(dim, source.rank)
        at = indexing.axes(x.shape)[axis] if source.rank else 0
        positions, peaks = Term(x.builder, x.builder.iota(x.shape, at)), running(x, combiner, axis)
        records = where(x.equals(peaks) | x.is_nan(), positions, 0)
        return rounded(context, peaks, running(records, "max", axis))

    return lower


def _logcumsumexp(context: Context, source: Value, dim: int) -> Value:
    """Loops over the axis. Shifting by the whole row's maximum would underflow the early sums."""
    if not source.rank:
        return source
    builder, axis = context.builder, axis_of(dim, source.rank)
    wide = builder.cast(source, DType.float64)

    def step(body: Builder, at: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
        total = log_add_exp(Term(body, carried[0]), Term(body, body.select(wide, axis, at)))
        return total.value, finish(context, total)

    nothing = builder.full(replaced(source.shape, axis), -math.inf, wide.dtype)
    _, totals = builder.loop(source.shape[axis], [nothing], step)
    return move(builder, totals, 0, axis)


TABLE: Table = {
    "cumsum": _running_total("add"),
    "cumprod": _running_total("mul"),
    "cummax": _running_extreme("max"),
    "cummin": _running_extreme("min"),
    "logcumsumexp _logcumsumexp": _logcumsumexp,
}
