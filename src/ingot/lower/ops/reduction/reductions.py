"""Reductions, and `diff`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.ir import indexing, sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context, DeclinedError, Lowered, Lowering, Number, Table
from ingot.lower.ops.common import (
    axes_of,
    axis_of,
    demand_at_most,
    finish,
    operand,
    rounded,
    unrounded,
)
from ingot.lower.ops.elementwise.pointwise import power
from ingot.lower.ops.elementwise.promotion import common_dtype
from ingot.lower.ops.rule_helpers import aten
from ingot.lower.ops.terms import Term, where
from ingot.lower.policy.registry import Category

Dims: TypeAlias = int | Sequence[int] | None
Axes: TypeAlias = Sequence[int]


def position_dtype(count: Size) -> DType:
    """The narrowest dtype that holds every position below `count`, and `count` itself."""
    return DType.int32 if sizes.at_most(count, 2**31 - 1) else DType.int64


def moments(x: Term, axes: Axes) -> tuple[Term, Term, Term]:
    """Returns the mean, the deviations and their sum of squares. Two passes avoid cancellation."""
    mean = x.mean(axes)
    deviations = x - mean
    return mean, deviations, (deviations * deviations).reduce("add", axes)


def _count(x: Term, axes: Axes) -> Size:
    return sizes.product(x.shape[axis] for axis in axes)


def _drop_axes(x: Term, axes: Axes, keepdim: bool) -> Term:
    kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return x if keepdim else x.reshape(kept)


def _reduction(formula: Callable[[Term, Axes], Term]) -> Lowering:
    """Makes a lowering from a formula, which gets the result's dtype and keeps reduced axes."""

    def lower(
        context: Context, source: Value, dims: Dims = None, keepdim: bool = False, **_: object
    ) -> Value:
        axes = axes_of(dims, source.rank)
        return finish(context, _drop_axes(formula(operand(context, source), axes), axes, keepdim))

    return lower


def _combining(combiner: str) -> Lowering:
    return _reduction(lambda x, axes: x.reduce(combiner, axes))


def _extreme(combiner: str, x: Term, axes: Axes) -> Term:
    for axis in axes:
        demand_at_most(x.builder, 1, x.shape[axis], f"an empty axis has no {combiner}imum")
    return x.reduce(combiner, axes)


def _literal_axes(lowering: Lowering) -> Lowering:
    """Adapts a lowering to an operator for which an empty list means no axes, instead of all."""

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


def _find_extreme(combiner: str, x: Term, axes: Axes) -> tuple[Term, Term]:
    """Returns the extreme, and the first row-major position in `axes` that holds it or a NaN."""
    peak, count = _extreme(combiner, x, axes), _count(x, axes)
    index = indexing.axes(x.shape)
    strides = indexing.dense_strides(tuple(x.shape[axis] for axis in axes))
    formula = indexing.address(tuple(index[axis] for axis in axes), strides)
    positions = Term(x.builder, x.builder.iota(x.shape, formula, position_dtype(count)))
    return peak, where(x.equals(peak) | x.is_nan(), positions, count).reduce("min", axes)


def _arg_extreme(combiner: str, with_values: bool) -> Lowering:
    def lower(context: Context, source: Value, dim: int | None, keepdim: bool) -> Lowered:
        axes = axes_of(dim, source.rank)
        found = _find_extreme(combiner, operand(context, source, source.dtype), axes)
        peak, position = (_drop_axes(term, axes, keepdim) for term in found)
        return rounded(context, peak, position) if with_values else finish(context, position)

    return lower


def _variance(root: bool, with_mean: bool) -> Lowering:
    """Lowers any overload of the variance or, with `root`, of the standard deviation."""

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
        ddof = unrounded(context, 1 if correction is None else correction)
        variance = squares / (x.lift(_count(x, axes)) - ddof).clamp(low=0)
        terms = variance.map("sqrt") if root else variance, mean
        results = rounded(context, *(_drop_axes(term, axes, keepdim) for term in terms))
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
    return finish(context, _drop_axes(norm, axes, keepdim))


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


def _variance_overloads(packet: str) -> str:
    return f"{packet} {packet}.dim {packet}.correction"


TABLE: Table = {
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
    f"{_variance_overloads('var')} prims::var": _variance(root=False, with_mean=False),
    _variance_overloads("std"): _variance(root=True, with_mean=False),
    _variance_overloads("var_mean"): _variance(root=False, with_mean=True),
    _variance_overloads("std_mean"): _variance(root=True, with_mean=True),
    "linalg_vector_norm": _vector_norm,
    "diff": _diff,
}


RULES = Category(
    "reduction",
    curated="""
        all aminmax any count_nonzero dist linalg_vector_norm logsumexp nansum norm std std_mean
    """,
)


@RULES.rule(aten.var_mean.correction)
def var_mean(
    source: Tensor, dim: Sequence[int] | None, *, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    """Takes two passes, to avoid cancellation. PyTorch's rule would only rename the operator."""
    if source.is_complex():
        raise DeclinedError("it does not take complex numbers; add the variances of the two parts")
    axes = list(dim or range(source.ndim))
    count = math.prod(source.shape[axis] for axis in axes) if source.ndim else 1
    wide = source.to(torch.promote_types(source.dtype, torch.float32))
    mean = wide.mean(axes, keepdim=True)
    deviations = wide - mean
    freedom = torch.full((), count, dtype=wide.dtype) - (1 if correction is None else correction)
    variance = (deviations * deviations).sum(axes, keepdim) / freedom.clamp(min=0)
    return variance.to(source.dtype), mean.reshape(variance.shape).to(source.dtype)


RULES.rule(aten.cov.default)(torch_compat.covariance)


@RULES.rule(aten.corrcoef.default)
def corrcoef(source: Tensor) -> Any:
    if (moments := torch_compat.covariance(source)) is NotImplemented:
        return NotImplemented
    if not moments.ndim:
        return moments / moments
    spread = moments.diagonal().sqrt()
    return (moments / spread[:, None] / spread).clamp(-1, 1)


@RULES.rule(aten.var.correction)
def var(source: Tensor, dim: Sequence[int] | None, **options: Any) -> Tensor:
    return var_mean(source, dim, **options)[0]
