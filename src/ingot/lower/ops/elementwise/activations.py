"""Activation functions, and their gradients."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ingot.ir.graph import Value
from ingot.lower.lowering import Context, Table
from ingot.lower.ops.common import along_axis, axis_of, finish, operand
from ingot.lower.ops.elementwise.pointwise import elementwise
from ingot.lower.ops.rule_helpers import aten, in_float32
from ingot.lower.ops.terms import Operand, Term, where
from ingot.lower.policy.registry import Category

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _elu(x: Term, alpha: Operand, scale: Operand, input_scale: Operand) -> Term:
    return where(x > 0, x, (x * input_scale).map("expm1") * alpha) * scale


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        step = (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).map("tanh")
    else:
        step = (x * math.sqrt(0.5)).map("erf")
    return x * 0.5 * (1 + step)


def _softplus(x: Term, beta: Term, threshold: Term) -> Term:
    scaled = x * beta
    return where(scaled > threshold, x, scaled.map("exp").map("log1p") / beta)


def _log_sigmoid(x: Term) -> Term:
    return x.clamp(high=0) - (-abs(x)).map("exp").map("log1p")


def _hardsigmoid(x: Term) -> Term:
    """A division would cost more than all the rest. The product still reaches exactly 1."""
    return (x + 3).clamp(0, 6) * (1 / 6)


def _leaky_relu(x: Term, slope: Term) -> Term:
    return where(x > 0, x, x * slope)


def _prelu(context: Context, source: Value, slopes: Value) -> Value:
    builder = context.builder
    if slopes.type.numel == 1:
        slopes = builder.reshape(slopes, ())
    else:
        slopes = along_axis(builder, slopes, 1, source.shape)
    return finish(context, _leaky_relu(operand(context, source), operand(context, slopes)))


def _glu(context: Context, source: Value, dim: int) -> Value:
    builder, axis = context.builder, axis_of(dim, source.rank)
    half = source.shape[axis] // 2
    builder.demand_equal(source.shape[axis], 2 * half)
    x, gate = (operand(context, builder.slice(source, axis, at, half)) for at in (0, half))
    return finish(context, x * gate.map("sigmoid"))


TABLE: Table = {
    "relu": elementwise(lambda x: x.clamp(low=0)),
    "relu6": elementwise(lambda x: x.clamp(0, 6)),
    "hardtanh": elementwise(Term.clamp),
    "leaky_relu": elementwise(_leaky_relu, operands=1),
    "_prelu_kernel": elementwise(_leaky_relu),
    "prelu": _prelu,
    "threshold": elementwise(lambda x, limit, fill: where(x <= limit, fill, x), operands=1),
    "elu": elementwise(_elu, operands=1),
    "selu": elementwise(lambda x: _elu(x, _SELU_ALPHA, _SELU_SCALE, 1)),
    "celu": elementwise(lambda x, alpha: _elu(x, alpha, 1, 1 / alpha), operands=1),
    "gelu": elementwise(_gelu),
    "silu": elementwise(lambda x: x / (1 + (-x).map("exp"))),
    "mish": elementwise(lambda x: x * x.map("exp").map("log1p").map("tanh")),
    "softplus": elementwise(_softplus, operands=1),
    "log_sigmoid": elementwise(_log_sigmoid),
    "hardsigmoid": elementwise(_hardsigmoid),
    "hardswish": elementwise(lambda x: x * _hardsigmoid(x)),
    "glu": _glu,
}

RULES = Category(
    "activation",
    curated="""
        _log_softmax _prelu_kernel _safe_softmax _softmax celu elu gelu glu hardshrink hardsigmoid
        hardswish hardtanh leaky_relu log_sigmoid_forward logit mish relu silu softplus softshrink
        threshold
    """,
)


@RULES.rule(aten.rrelu_with_noise_functional.default)
def rrelu(
    source: Tensor,
    noise: Tensor,
    lower: float,
    upper: float,
    training: bool,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return functional.leaky_relu(source, (lower + upper) / 2), noise.clone()
    drawn = aten.uniform.default(source, lower, upper, generator=generator)
    slopes = torch.where(source <= 0, drawn, 1)
    return source * slopes, slopes


GRADIENTS = Category(
    "backward",
    curated="""
        _log_softmax_backward_data _prelu_kernel_backward _softmax_backward_data elu_backward
        gelu_backward glu_backward hardsigmoid_backward hardswish_backward leaky_relu_backward
        log_sigmoid_backward logit_backward mish_backward rrelu_with_noise_backward sigmoid_backward
        silu_backward softplus_backward tanh_backward threshold_backward
    """,
)


@GRADIENTS.rule(aten.hardtanh_backward.default)
@in_float32
def hardtanh_backward(gradient: Tensor, source: Tensor, low: float, high: float) -> Tensor:
    """Replaces the rule of PyTorch 2.11, which unlike eager rounds the bounds to 16 bits."""
    return torch.where((source <= low) | (source >= high), 0, gradient)


@GRADIENTS.rule(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(gradient: Tensor, source: Tensor, limit: float) -> Tensor:
    return torch.where(source.abs() <= limit, 0, gradient)
