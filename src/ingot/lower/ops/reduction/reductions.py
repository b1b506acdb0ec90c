"""Reductions, and the differences of neighbours."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ingot.ir import indexing, sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context, DeclinedError, Lowered, Lowering, Number
from ingot.lower.ops.common import (
    axes_of,
    axis_of,
    demand_at_most,
    finish,
    operand,
    rounded,
    table,
    unrounded,
)
from ingot.lower.ops.elementwise.pointwise import power
from ingot.lower.ops.elementwise.promotion import common_dtype
from ingot.lower.ops.terms import Term, where

Dims: TypeAlias = int | Sequence[int] | None
Axes: TypeAlias = Sequence[int]


def position_dtype(count: Size) -> DType:
    """The narrowest dtype that holds every position below `count`, and `count` itself."""
    return DType.int32 if sizes.at_most(count, 2**31 - 1) else DType.int64


def moments(x: Term, axes: Axes) -> tuple[Term, Term, Term]:
    """The mean, the deviations and their sum of squares. Two passes avoid cancellation."""
    mean = x.mean(axes)
    deviations = x - mean
    return mean, deviations, (deviations * deviations).reduce("add", axes)


def _count(x: Term, axes: Axes) -> Size:
    return sizes.product(x.shape[axis] for axis in axes)


def _dropped(x: Term, axes: Axes, keepdim: bool) -> Term:
    kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return x if keepdim else x.reshape(kept)


def _reduction(formula: Callable[[Term, Axes], Term]) -> Lowering:
    """`formula` takes the input in the result's dtype, and keeps the axes that it reduces."""

    def lower(
        context: Context, source: Value, dims: Dims = None, keepdim: bool = False, **_: object
    ) -> Value:
        axes = axes_of(dims, source.rank)
        return finish(context, _dropped(formula(operand(context, source), axes), axes, keepdim))

    return lower


def _combining(combiner: str) -> Lowering:
    return _reduction(lambda x, axes: x.reduce(combiner, axes))


def _extreme(combiner: str, x: Term, axes: Axes) -> Term:
    for axis in axes:
        demand_at_most(x.builder, 1, x.shape[axis], f"an empty axis has no {combiner}imum")
    return x.reduce(combiner, axes)


def _literal_axes(lowering: Lowering) -> Lowering:
    """For operators to which an empty list of axes means none."""

    def lower(context: Context, source: Value, dims: Dims, *rest: bool, **_: object) -> Lowered:
        if dims == ():
            source = context.builder.reshape(source, (*source.shape, 1))
            dims, rest = -1, ()
        return lowering(context, source, dims, *rest)

    return lower


def _logical(combiner: str) -> Lowering:
    def lower(context: Context, source: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        truth = operand(context, source, DType.bool)
        return finish(context, truth.reduce(combiner, axes_of(dims, source.rank), keepdim))

    return lower


def _logsumexp(x: Term, axes: Axes) -> Term:
    peak = x.reduce("max", axes)
    shift = where(abs(peak).equals(math.inf), 0, peak)
    return (x - shift).map("exp").reduce("add", axes).map("log") + shift


def _winner(combiner: str, x: Term, axes: Axes) -> tuple[Term, Term]:
    """The extreme, and the first row-major position among `axes` that holds it or a NaN."""
    peak, count = _extreme(combiner, x, axes), _count(x, axes)
    index = indexing.axes(x.shape)
    strides = indexing.dense_strides(tuple(x.shape[axis] for axis in axes))
    formula = indexing.address(tuple(index[axis] for axis in axes), strides)
    positions = Term(x.builder, x.builder.iota(x.shape, formula, position_dtype(count)))
    return peak, where(x.equals(peak) | x.is_nan(), positions, count).reduce("min", axes)


def _arg_extreme(combiner: str, with_values: bool) -> Lowering:
    def lower(context: Context, source: Value, dim: int | None, keepdim: bool) -> Lowered:
        axes = axes_of(dim, source.rank)
        found = _winner(combiner, operand(context, source, source.dtype), axes)
        peak, position = (_dropped(term, axes, keepdim) for term in found)
        return rounded(context, peak, position) if with_values else finish(context, position)

    return lower


def _spread(root: bool, with_mean: bool) -> Lowering:
    """The variance or the standard deviation, in each of their overloads."""

    def lower(
        context: Context,
        source: Value,
        dims: Dims | bool = None,
        correction: Number | None = None,
        keepdim: bool = False,
        **_: object,
    ) -> Value | Sequence[Value]:
        if isinstance(dims, bool):
            dims, correction = None, dims
        x, axes = operand(context, source), axes_of(dims, source.rank)
        mean, _deviations, squares = moments(x, axes)
        lost = unrounded(context, 1 if correction is None else correction)
        variance = squares / (x.lift(_count(x, axes)) - lost).clamp(low=0)
        terms = variance.map("sqrt") if root else variance, mean
        results = rounded(context, *(_dropped(term, axes, keepdim) for term in terms))
        return results if with_mean else results[0]

    return lower


def _vector_norm(
    context: Context, source: Value, order: Number, dims: Dims, keepdim: bool, **_: object
) -> Value:
    if not isinstance(order, int | float):
        raise DeclinedError("the order of the norm is not a constant")
    x, axes = operand(context, source), axes_of(dims, source.rank)
    if order == 0:
        norm = x.differs(0).cast(x.dtype).reduce("add", axes)
    elif math.isinf(order):
        norm = _extreme("max" if order > 0 else "min", abs(x), axes)
    else:
        norm = power(power(abs(x) if order % 2 else x, order).reduce("add", axes), 1 / order)
    return finish(context, _dropped(norm, axes, keepdim))


def _diff(
    context: Context, source: Value, order: int, dim: int, head: Value | None, tail: Value | None
) -> Value:
    if order == 0:
        return source
    builder, axis = context.builder, axis_of(dim, source.rank)
    pieces = [piece for piece in (head, source, tail) if piece]
    source = builder.concat([builder.cast(x, common_dtype(*pieces)) for x in pieces], axis)
    for _ in range(order):
        length = sizes.maximum(source.shape[axis] - 1, 0)
        old, new = (operand(context, builder.slice(source, axis, at, length)) for at in (0, 1))
        source = finish(context, new.differs(old) if new.dtype is DType.bool else new - old)
    return source


def _extremes(combiner: str) -> Lowering:
    return _reduction(lambda x, axes: _extreme(combiner, x, axes))


def _spread_overloads(packet: str) -> str:
    return f"{packet} {packet}.dim {packet}.correction"


TABLE = table(
    {
        "sum sum.dim_IntList": _combining("add"),
        "prod prod.dim_int": _combining("mul"),
        "max amax": _extremes("max"),
        "min amin": _extremes("min"),
        "any any.dim _is_any_true": _logical("or"),
        "all all.dim _is_all_true": _logical("and"),
        "any.dims": _literal_axes(_logical("or")),
        "all.dims": _literal_axes(_logical("and")),
        "prims::sum": _literal_axes(_combining("add")),
        "prims::prod": _literal_axes(_combining("mul")),
        "prims::amax": _literal_axes(_extremes("max")),
        "prims::amin": _literal_axes(_extremes("min")),
        "mean mean.dim": _reduction(Term.mean),
        "logsumexp": _reduction(_logsumexp),
        "argmax": _arg_extreme("max", with_values=False),
        "argmin": _arg_extreme("min", with_values=False),
        "max.dim": _arg_extreme("max", with_values=True),
        "min.dim": _arg_extreme("min", with_values=True),
        f"{_spread_overloads('var')} prims::var": _spread(root=False, with_mean=False),
        _spread_overloads("std"): _spread(root=True, with_mean=False),
        _spread_overloads("var_mean"): _spread(root=False, with_mean=True),
        _spread_overloads("std_mean"): _spread(root=True, with_mean=True),
        "linalg_vector_norm": _vector_norm,
        "diff": _diff,
    }
)
