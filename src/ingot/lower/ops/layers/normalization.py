"""Softmax and the normalization layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ingot.ir import sizes
from ingot.ir.dtypes import storage
from ingot.ir.graph import TensorType, Value
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, DeclinedError, Lowered, Lowering, RefusedError, Table
from ingot.lower.ops.common import axes_of, finish, operand, rounded, unrounded
from ingot.lower.ops.movement.views import repeat_each
from ingot.lower.ops.reduction.reductions import moments
from ingot.lower.ops.rule_helpers import aten, in_float32
from ingot.lower.ops.terms import Term, where
from ingot.lower.policy.registry import Category


def _softmax(x: Term, axes: Sequence[int]) -> Term:
    weights = (x - x.reduce("max", axes)).map("exp")
    return weights * (1 / weights.reduce("add", axes))


def safe_softmax(x: Term, axes: Sequence[int]) -> Term:
    """A softmax that gives zeros where a whole row is -inf."""
    peak = x.reduce("max", axes)
    weights = (x - peak).map("exp")
    return where(peak.equals(-math.inf), 0, weights * (1 / weights.reduce("add", axes)))


def _log_softmax(x: Term, axes: Sequence[int]) -> Term:
    shifted = x - x.reduce("max", axes)
    return shifted - shifted.map("exp").reduce("add", axes).map("log")


def _over_axis(formula: Callable[[Term, Sequence[int]], Term]) -> Lowering:
    return lambda context, source, dim, _: finish(
        context, formula(operand(context, source), axes_of(dim, source.rank))
    )


def _first(lowering: Callable[..., Sequence[Value | None]]) -> Lowering:
    """Keeps only the first result, for the form of an operator that returns no statistics."""
    return lambda *arguments: lowering(*arguments)[0]


def _standardize(x: Term, axes: Sequence[int], eps: float) -> tuple[Term, Term, Term]:
    """Returns the standardized input, its mean, and its reciprocal standard deviation."""
    mean, deviations, squares = moments(x, axes)
    scale = (squares / sizes.product(x.shape[axis] for axis in axes) + eps).rsqrt()
    return deviations * scale, mean, scale


def _affine(
    context: Context, x: Term, weight: Value | None, bias: Value | None, shape: Shape
) -> Term:
    if weight:
        x = x * unrounded(context, weight).reshape(shape)
    return x + unrounded(context, bias).reshape(shape) if bias else x


def _channel_shape(source: Value) -> Shape:
    """The shape in which a vector broadcasts along the channels."""
    return (source.shape[1], *(1,) * (source.rank - 2))


def _layer_norm(
    context: Context,
    source: Value,
    shape: Shape,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    *_: bool,
) -> Sequence[Value]:
    axes = range(source.rank - len(shape), source.rank)
    x, mean, scale = _standardize(operand(context, source), axes, eps)
    return rounded(context, _affine(context, x, weight, bias, shape), mean, scale)


def _rms_norm(
    context: Context, source: Value, shape: Shape, weight: Value | None, eps: float | None
) -> Sequence[Value]:
    x, axes = operand(context, source), range(source.rank - len(shape), source.rank)
    eps = float(np.finfo(storage(x.dtype)).eps) if eps is None else eps
    scale = ((x * x).mean(axes) + eps).rsqrt()
    return rounded(context, _affine(context, x * scale, weight, None, shape), scale)


def _group_norm(
    context: Context,
    source: Value,
    groups: Size,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    *_: bool,
) -> Sequence[Value]:
    batch, channels, *spatial = source.shape
    x, width, shape = operand(context, source), channels // groups, _channel_shape(source)
    count = width * sizes.product(spatial)

    # Pixels are reduced per channel first, so that the loops vectorize in either layout.
    def total(term: Term) -> Term:
        by_channel = term.reduce("add", range(2, source.rank)) if spatial else term
        return by_channel.reshape((batch, groups, width)).reduce("add", [2], keep_axes=False)

    def spread(term: Term) -> Term:
        repeated = repeat_each(context.builder, term.value, 1, width)
        return Term(context.builder, repeated).reshape((batch, *shape))

    sums = total(x)
    deviations = x - spread(sums) / count
    variance = total(deviations * deviations) / count + eps
    x = _affine(context, deviations * spread(variance).rsqrt(), weight, bias, shape)
    return rounded(context, x, sums / count, variance.rsqrt())


def _native_group_norm(
    context: Context, source: Value, weight: Value | None, bias: Value | None, *numbers: Any
) -> Lowered:
    *_, groups, eps = numbers
    return _group_norm(context, source, groups, weight, bias, eps)


def _inference_norm(
    context: Context,
    source: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    eps: float,
) -> Value:
    """Normalizes by running statistics, in steps that fold into a convolution's weights."""
    scale = (unrounded(context, variance) + eps).rsqrt()
    if weight:
        scale = scale * unrounded(context, weight)
    shape = _channel_shape(source)
    centred = operand(context, source) + (-unrounded(context, mean)).reshape(shape)
    return finish(context, _affine(context, centred * scale.reshape(shape), None, bias, shape))


def _batch_norm(
    context: Context,
    source: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Sequence[Value | None]:
    """Returns the result, the batch's statistics and, in some overloads, the new running ones."""
    returns_running = len(context.results) == 5
    if not training:
        assert running_mean and running_variance
        result = _inference_norm(context, source, weight, bias, running_mean, running_variance, eps)
        scale = (unrounded(context, running_variance) + eps).rsqrt()
        others = (running_mean, running_variance) if returns_running else (None,)
        passed = (running_mean, scale.value, *others)
        return [result, *map(partial(_statistic, context), passed, context.results[1:])]
    if running_mean and not returns_running:
        raise DeclinedError("it updates its running statistics in place")
    axes = (0, *range(2, source.rank))
    count = sizes.product(source.shape[axis] for axis in axes)
    mean, deviations, squares = moments(operand(context, source), axes)
    scale = (squares / count + eps).rsqrt()
    x = _affine(context, deviations * scale, weight, bias, _channel_shape(source))
    statistics = [term.reshape(source.shape[1:2]) for term in (mean, scale)]
    for old, new in ((running_mean, mean), (running_variance, squares / (count - 1))):
        if old:
            kept = unrounded(context, old) * (1 - momentum)
            statistics.append(kept + new.reshape(old.shape) * momentum)
    return rounded(context, x, *statistics)


def _inserting(position: int, *implied: bool | None) -> Lowering:
    """Lowers a form of batch norm that lacks some arguments, by inserting their values."""

    def lower(context: Context, *given: Any) -> Lowered:
        arguments: tuple[Any, ...] = (*given[:position], *implied, *given[position:])
        return _batch_norm(context, *arguments)

    return lower


def _statistic(context: Context, given: Value | None, result: TensorType | None) -> Value | None:
    """Returns a statistic in inference: a running one on a GPU, and an empty one on the CPU."""
    assert result is not None
    if 0 in result.shape:
        return context.builder.full(result.shape, 0, result.dtype)
    return context.tensor(given, result.dtype) if given else None


def _instance_norm(
    context: Context,
    source: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    use_input_statistics: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    if not mean or not variance:
        return _group_norm(context, source, source.shape[1], weight, bias, eps)[0]
    if use_input_statistics:
        # A decomposition would only update copies of the statistics.
        raise RefusedError("it updates its running statistics in place; call eval() on the model")
    return _inference_norm(context, source, weight, bias, mean, variance, eps)


TABLE: Table = {
    "softmax.int _softmax": _over_axis(_softmax),
    "log_softmax.int _log_softmax": _over_axis(_log_softmax),
    "_safe_softmax": _over_axis(safe_softmax),
    "layer_norm": _first(_layer_norm),
    "native_layer_norm": _layer_norm,
    "rms_norm": _first(_rms_norm),
    "_fused_rms_norm": _rms_norm,
    "group_norm": _first(_group_norm),
    "native_group_norm": _native_group_norm,
    "instance_norm": _instance_norm,
    "native_batch_norm _native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training _batch_norm_no_update": _inserting(5, False),
    "_native_batch_norm_legit.no_stats": _inserting(3, None, None),
}


RULES = Category(
    "normalization",
    curated="""
        _batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm
        _native_batch_norm_legit _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training _weight_norm_interface native_group_norm
        native_layer_norm renorm
    """,
)


GRADIENTS = Category(
    "backward",
    curated="""
        _fused_rms_norm_backward batch_norm_backward native_batch_norm_backward
        native_group_norm_backward native_layer_norm_backward
    """,
)


@GRADIENTS.rule(aten._weight_norm_interface_backward.default)
@in_float32
def weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    projection = gradient * direction
    projection = (projection.sum(others, keepdim=True) if others else projection) / norms
    return length / norms * (gradient - direction * projection / norms), projection
