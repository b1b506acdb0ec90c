"""Arithmetic, comparisons, logic and elementary functions."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ingot.ir.dtypes import FLOATS, HALVES, SIGNED, DType
from ingot.ir.graph import Value
from ingot.lower.lowering import Context, DeclinedError, Lowering, Number, RefusedError, Table
from ingot.lower.ops.common import Argument, finish, operand, unrounded
from ingot.lower.ops.elementwise.promotion import common_dtype
from ingot.lower.ops.rule_helpers import aten
from ingot.lower.ops.terms import Term, where
from ingot.lower.policy.registry import Category
from ingot.lower.tensors import torch_dtype

Formula = Callable[..., Term]

_MAX_MULTIPLIED_POWER = 8
"""Higher powers are left to `pow`, because each multiplication adds a rounding error."""

_MAX_EXPONENT = 2200
"""This many doublings take the smallest float64 past the largest."""


def elementwise(formula: Formula, operands: int | None = None) -> Lowering:
    """Makes a lowering from a formula of Terms, whose result is rounded once.

    The first `operands` arguments, by default all, are cast to the result's dtype. The others are
    coefficients, which keep the precision of the arithmetic. None and strings pass unchanged.
    """

    def lower(context: Context, *arguments: Any, **keywords: Any) -> Value:
        def prepare(position: int, argument: Any) -> Any:
            if argument is None or isinstance(argument, str):
                return argument
            is_operand = operands is None or position < operands
            return (operand if is_operand else unrounded)(context, argument)

        terms = [prepare(*pair) for pair in enumerate((*arguments, *keywords.values()))]
        return finish(context, formula(*terms))

    return lower


def applying(name: str) -> Lowering:
    """Makes a lowering that applies one function of `ir.functions`."""
    return elementwise(lambda first, *others: first.map(name, *others))


def _predicate(formula: Formula) -> Lowering:
    def lower(context: Context, *arguments: Argument) -> Value:
        dtype = common_dtype(*arguments)
        return finish(context, formula(*(operand(context, x, dtype) for x in arguments)))

    return lower


def _rounding(name: str) -> Lowering:
    return elementwise(lambda x: x.map(name) if x.dtype in FLOATS else x)


def _is_scalar(argument: Argument) -> bool:
    return not isinstance(argument, Value) or argument.type.numel == 1


def _scaling(formula: Formula) -> Callable[..., Value]:
    """Lowers a product or quotient. Like eager, it does not round a scalar factor to 16 bits."""

    def lower(context: Context, left: Argument, right: Argument, **keywords: str | None) -> Value:
        factor = (unrounded if _is_scalar(right) else operand)(context, right)
        return finish(context, formula(operand(context, left), factor, **keywords))

    return lower


def _divide(top: Term, bottom: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode is None:
        return top / bottom if top.dtype in FLOATS else top.map("trunc_divide", bottom)
    return top.map(f"{rounding_mode}_divide", bottom)


def _divide_rounding(
    context: Context, top: Argument, bottom: Argument, *, rounding_mode: str | None
) -> Value:
    if rounding_mode == "trunc" and context.result.dtype in HALVES and not _is_scalar(bottom):
        # Here eager rounds the quotient to 16 bits before it truncates.
        quotient = finish(context, operand(context, top) / operand(context, bottom))
        return finish(context, operand(context, quotient).map("trunc"))
    return _scaling(_divide)(context, top, bottom, rounding_mode=rounding_mode)


def _magnitude(x: Term) -> Term:
    return abs(x) if x.dtype in FLOATS | SIGNED else x


def _sign(x: Term) -> Term:
    return x if x.dtype is DType.bool else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def _sign_bit(x: Term) -> Term:
    return (x.lift(1).map("copysign", x) if x.dtype in FLOATS else x) < 0


def _angle(x: Term) -> Term:
    return where(x.is_nan(), x, where(x < 0, x.lift(math.pi), 0))


def _is_finite(x: Term) -> Term:
    return abs(x) < math.inf if x.dtype in FLOATS else x.equals(x)


def _is_infinite(x: Term) -> Term:
    return abs(x).equals(math.inf) if x.dtype in FLOATS else x.differs(x)


def _ignoring_nan(name: str) -> Lowering:
    return elementwise(lambda x, y: where(x.is_nan(), y, where(y.is_nan(), x, x.map(name, y))))


def _lerp(start: Term, end: Term, weight: Term) -> Term:
    """Interpolates from the nearer end, so that both ends are exact."""
    near_start = abs(weight) < 0.5
    return where(near_start, weight, weight - 1) * (end - start) + where(near_start, start, end)


def power(base: Term, exponent: float) -> Term:
    """Raises to a constant power, with multiplications and square roots where possible."""
    if exponent == 0:
        return Term(base.builder, base.builder.full(base.shape, 1, base.dtype))
    if exponent == 1:
        return base
    if exponent == 0.5:
        return base.map("sqrt")
    if exponent in (-0.5, -1, -2) and base.dtype in FLOATS:
        return 1 / power(base, -exponent)
    if exponent in range(2, _MAX_MULTIPLIED_POWER + 1):
        root = power(base, exponent // 2)
        return root * root * base if exponent % 2 else root * root
    return base.map("pow", exponent)


def _power_of_number(context: Context, base: Value, exponent: Number) -> Value:
    x, y = operand(context, base), operand(context, exponent)
    # `sqrt` differs from `pow` at -inf, and eager uses `pow` for float16.
    avoids_root = context.result.dtype is DType.float16 and y.literal in (0.5, -0.5)
    general = y.literal is None or avoids_root
    return finish(context, x.map("pow", y) if general else power(x, y.literal or 0))


def _round_decimals(context: Context, source: Value, *, decimals: int) -> Value:
    overflows = abs(decimals) > sys.float_info.max_10_exp
    x = operand(context, source)
    scale = unrounded(context, math.inf if overflows else 10.0 ** abs(decimals))
    if x.dtype not in FLOATS:
        raise RefusedError("eager rounds only floats to decimals; cast the tensor first")
    result = (x / scale).map("round") * scale if decimals < 0 else (x * scale).map("round") / scale
    return finish(context, result)


def _ldexp(context: Context, source: Value, exponent: Value) -> Value:
    if source.dtype in FLOATS | HALVES and exponent.dtype not in FLOATS | HALVES:
        # Scale in three exact steps, since the whole power may overflow where the result does not.
        x, total = (operand(context, given, DType.float64) for given in (source, exponent))
        total = total.clamp(-_MAX_EXPONENT, _MAX_EXPONENT)
        third = (total / 3).map("trunc")
        step = third.map("exp2")
        return finish(context, x * (total - 2 * third).map("exp2") * step * step)
    is_plain = source.dtype not in {DType.float64, *HALVES}
    dtype = common_dtype(2.0 if is_plain else context.tensor(2, source.dtype), exponent)
    scale = operand(context, exponent, dtype).map("exp2").cast(dtype).value
    return _scaling(operator.mul)(context, source, scale)


def _where(context: Context, condition: Value, chosen: Argument, otherwise: Argument) -> Value:
    alternatives = (context.tensor(x, context.result.dtype) for x in (chosen, otherwise))
    return context.builder.pointwise("where", context.tensor(condition, DType.bool), *alternatives)


def _masked_fill(context: Context, source: Value, mask: Value, fill: Argument) -> Value:
    return _where(context, mask, fill, source)


def _nan_to_num(
    context: Context, source: Value, nan: float | None, high: float | None, low: float | None
) -> Value:
    x = operand(context, source)
    if x.dtype not in FLOATS:
        return source
    largest = torch.finfo(torch_dtype(source.dtype)).max
    finite = where(x.equals(math.inf), largest if high is None else high, x)
    finite = where(x.equals(-math.inf), -largest if low is None else low, finite)
    return finish(context, where(x.is_nan(), 0.0 if nan is None else nan, finite))


def _overloads(*packets: str) -> str:
    return " ".join(f"{packet}.Tensor {packet}.Scalar" for packet in packets)


def _bitwise(packet: str, *others: str) -> str:
    scalar = "Tensor_Scalar" if "shift" in packet else "Scalar"
    return f"{packet}.Tensor {packet}.{scalar} {packet}.Scalar_Tensor {_overloads(*others)}"


_SAME_NAME = (
    "neg sqrt exp exp2 expm1 log log2 log10 log1p tanh erf erfc sin cos tan asin acos atan"
    " sinh cosh asinh acosh atanh atan2 hypot"
)
_ROUNDINGS = ("floor", "ceil", "trunc", "round")

TABLE: Table = {
    **{f"{name} prims::{name}": applying(name) for name in _SAME_NAME.split()},
    **{f"{name} prims::{name}": _rounding(name) for name in _ROUNDINGS},
    **{
        f"{_overloads(name)} prims::{name}": _predicate(getattr(operator, name))
        for name in ("lt", "le", "gt", "ge")
    },
    f"{_overloads('eq')} prims::eq": _predicate(Term.equals),
    f"{_overloads('ne')} prims::ne": _predicate(Term.differs),
    "isnan": _predicate(Term.is_nan),
    "isinf": _predicate(_is_infinite),
    "isfinite prims::isfinite": _predicate(_is_finite),
    "signbit prims::signbit": _predicate(_sign_bit),
    f"{_overloads('add')} prims::add": elementwise(lambda x, y, alpha=1: x + y * alpha),
    f"{_overloads('sub')} prims::sub": elementwise(lambda x, y, alpha=1: x - y * alpha),
    _overloads("rsub"): elementwise(lambda x, y, alpha: y - x * alpha),
    f"{_overloads('mul')} prims::mul": _scaling(operator.mul),
    f"{_overloads('div', 'true_divide')} prims::div": _scaling(_divide),
    "div.Tensor_mode div.Scalar_mode": _divide_rounding,
    "floor_divide floor_divide.Scalar": _scaling(lambda x, y: _divide(x, y, "floor")),
    f"{_overloads('remainder')} remainder.Scalar_Tensor prims::remainder": applying("remainder"),
    f"{_overloads('fmod')} prims::fmod": applying("fmod"),
    "pow.Tensor_Tensor pow.Scalar prims::pow": applying("pow"),
    "pow.Tensor_Scalar": _power_of_number,
    "round.decimals": _round_decimals,
    "ldexp.Tensor": _ldexp,
    "square": elementwise(lambda x: x * x),
    "reciprocal prims::reciprocal": elementwise(lambda x: 1 / x),
    "rsqrt prims::rsqrt": elementwise(Term.rsqrt),
    "sigmoid": applying("sigmoid"),
    "abs prims::abs": elementwise(_magnitude),
    "sign sgn prims::sign": elementwise(_sign),
    "angle": elementwise(_angle),
    _overloads("copysign"): applying("copysign"),
    "maximum max.other clamp_min clamp_min.Tensor prims::maximum": applying("max"),
    "minimum min.other clamp_max clamp_max.Tensor prims::minimum": applying("min"),
    "fmax prims::fmax": _ignoring_nan("max"),
    "fmin prims::fmin": _ignoring_nan("min"),
    "clamp clamp.Tensor clip clip.Tensor": elementwise(Term.clamp),
    "lerp.Scalar lerp.Tensor": elementwise(_lerp, operands=2),
    "addcmul": elementwise(lambda x, y, z, scale: x + y * scale * z, operands=3),
    "addcdiv": elementwise(lambda x, y, z, scale: x + y * scale / z, operands=3),
    "prims::fma": elementwise(
        lambda x, y, z: x.map("fma", y, z) if x.dtype in FLOATS else x * y + z
    ),
    "nan_to_num": _nan_to_num,
    "where.self where.Scalar where.ScalarSelf where.ScalarOther prims::where": _where,
    _overloads("masked_fill"): _masked_fill,
    f"{_bitwise('bitwise_and', '__and__')} logical_and prims::bitwise_and": applying("and"),
    f"{_bitwise('bitwise_or', '__or__')} logical_or prims::bitwise_or": applying("or"),
    f"{_bitwise('bitwise_xor', '__xor__')} logical_xor prims::bitwise_xor": applying("xor"),
    "bitwise_not logical_not prims::bitwise_not": applying("not"),
    f"{_bitwise('bitwise_left_shift', '__lshift__')} prims::shift_left": applying("shift_left"),
    f"{_bitwise('bitwise_right_shift', '__rshift__')} prims::shift_right_arithmetic": applying(
        "shift_right"
    ),
}

RULES = Category(
    "pointwise",
    curated="""
        addcdiv addcmul clamp clamp_max clamp_min deg2rad fmax fmin frac heaviside isinf isnan
        isneginf isposinf lerp logaddexp logaddexp2 logical_and logical_not logical_or logical_xor
        nan_to_num rad2deg reciprocal rsub sgn sinc special_entr special_xlog1py xlogy
    """,
)


def _fake_quantize(
    source: Tensor, scale: Tensor, zero_point: Tensor | int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    """Quantizes and dequantizes. Like eager it multiplies by a reciprocal, which decides ties."""
    level = (source * scale.reciprocal()).round() + zero_point
    kept = level.nan_to_num(low).clamp(low, high)
    return ((kept - zero_point) * scale).to(source.dtype), kept == level


@RULES.rule(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize_tensor(
    source: Tensor, scale: float, zero_point: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    scales = source.new_full((1,) * source.ndim, scale, dtype=torch.float32)
    return _fake_quantize(source, scales, zero_point, low, high)


@RULES.rule(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_channels(
    source: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    if zero_point.is_floating_point():
        raise DeclinedError("its zero points are floats; use int32")
    shape = [-1 if other == axis else 1 for other in range(source.ndim)]
    return _fake_quantize(source, scale.reshape(shape), zero_point.reshape(shape), low, high)
