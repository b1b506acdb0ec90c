"""Activation functions."""

import math

from ingot.ir.graph import Value
from ingot.lower.lowering import Context
from ingot.lower.ops.common import along, axis_of, finish, operand, table
from ingot.lower.ops.elementwise.pointwise import elementwise
from ingot.lower.ops.terms import Operand, Term, where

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


def _leaky_relu(x: Term, slope: Term) -> Term:
    return where(x > 0, x, x * slope)


def _prelu(context: Context, source: Value, slopes: Value) -> Value:
    builder = context.builder
    if slopes.type.numel == 1:
        slopes = builder.reshape(slopes, ())
    else:
        slopes = along(builder, slopes, 1, source.shape)
    return finish(context, _leaky_relu(operand(context, source), operand(context, slopes)))


def _glu(context: Context, source: Value, dim: int) -> Value:
    builder, axis = context.builder, axis_of(dim, source.rank)
    half = source.shape[axis] // 2
    builder.demand_equal(source.shape[axis], 2 * half)
    x, gate = (operand(context, builder.slice(source, axis, at, half)) for at in (0, half))
    return finish(context, x * gate.map("sigmoid"))


TABLE = table(
    {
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
        "silu": elementwise(lambda x: x * x.map("sigmoid")),
        "mish": elementwise(lambda x: x * x.map("exp").map("log1p").map("tanh")),
        "softplus": elementwise(_softplus, operands=1),
        "log_sigmoid": elementwise(_log_sigmoid),
        "hardsigmoid": elementwise(lambda x: (x + 3).clamp(0, 6) / 6),
        "hardswish": elementwise(lambda x: x * (x + 3).clamp(0, 6) / 6),
        "glu": _glu,
    }
)
