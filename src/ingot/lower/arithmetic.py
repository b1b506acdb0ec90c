"""Python's arithmetic on numbers that are known only at run time, as tensors of rank 0."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ingot import torch_compat
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS, HALVES, DType
from ingot.ir.graph import Value
from ingot.ir.primitives import Check
from ingot.lower.complex_values import Complex, stored
from ingot.lower.lowering import Number, RuntimeNumber, to_value

Arithmetic = Callable[..., Value]
_PROMOTION_ORDER = (DType.bool, DType.int64, DType.float64)


def _dtype(number: Number) -> DType:
    if isinstance(number, RuntimeNumber):
        return number.value.dtype
    if isinstance(number, bool):
        return DType.bool
    return DType.float64 if isinstance(number, float) else DType.int64


def as_tensor(builder: Builder, number: Number, dtype: DType | None = None) -> Value:
    return to_value(builder, number, dtype or _dtype(number))


def in_memory(builder: Builder, result: Value | Complex | Number) -> Value:
    """Converts a graph's result to the single real tensor that stores it."""
    if isinstance(result, Value | Complex):
        return stored(builder, result)
    return as_tensor(builder, result)


def item(builder: Builder, tensor: Value) -> Value:
    if tensor.dtype is DType.bool:
        return builder.reshape(tensor, ())
    wide = DType.float64 if tensor.dtype in FLOATS | HALVES else DType.int64
    return builder.cast(builder.reshape(tensor, ()), wide)


def _promoted(name: str, least: DType = DType.int64, swapped: bool = False) -> Arithmetic:
    def apply(builder: Builder, *numbers: Number) -> Value:
        dtype = max(least, *map(_dtype, numbers), key=_PROMOTION_ORDER.index)
        operands = [as_tensor(builder, number, dtype) for number in numbers]
        return builder.pointwise(name, *(operands[::-1] if swapped else operands))

    return apply


def _unwrapped(name: str, estimate: Arithmetic | None = None) -> Arithmetic:
    """Python's integers have no limit, so a result that wraps around fails the run.

    Wrapping moves it by 2**64 or more, which the same function of floats shows.
    """

    def apply(builder: Builder, *numbers: Number) -> Value:
        result = _promoted(name)(builder, *numbers)
        if result.dtype is DType.int64:
            rough = (estimate or _promoted(name, DType.float64))(builder, *numbers)
            error = builder.pointwise("sub", builder.cast(result, DType.float64), rough)
            _require_in_range(builder, error, "an integer needs more than 64 bits")
        return result

    return apply


def _require_in_range(builder: Builder, real: Value, message: str) -> None:
    builder.emit(Check(message), builder.pointwise("lt", builder.pointwise("abs", real), 2.0**63))


def _shifted(builder: Builder, number: Number, count: Number) -> Value:
    factor = RuntimeNumber(_promoted("pow", DType.float64)(builder, 2, count))
    return _promoted("mul")(builder, number, factor)


def _rounded(name: str) -> Arithmetic:
    def apply(builder: Builder, number: Number) -> Value:
        value = as_tensor(builder, number)
        if value.dtype in FLOATS:
            _require_in_range(builder, value, "a float that becomes an integer is NaN or too large")
            value = builder.pointwise(name, value)
        return builder.cast(value, DType.int64)

    return apply


def _choose(builder: Builder, condition: Number, *options: Number) -> Value:
    dtype = max(map(_dtype, options), key=_PROMOTION_ORDER.index)
    values = (as_tensor(builder, option, dtype) for option in options)
    return builder.pointwise("where", as_tensor(builder, condition), *values)


def _sum(builder: Builder, numbers: tuple[Number, ...]) -> Value:
    total, *others = numbers
    for number in others:
        total = RuntimeNumber(_unwrapped("add")(builder, total, number))
    return as_tensor(builder, total, DType.int64)


ARITHMETIC: Mapping[Any, Arithmetic] = {
    **{getattr(operator, x): _unwrapped(x) for x in ("add", "sub", "mul", "neg", "abs", "pow")},
    **{getattr(operator, x): _promoted(x) for x in ("eq", "ne", "lt", "le")},
    **{
        function: _promoted(name, DType.float64)
        for name, function in torch_compat.SYMBOLIC_MATH.items()
    },
    operator.gt: _promoted("lt", swapped=True),
    operator.ge: _promoted("le", swapped=True),
    operator.truediv: _promoted("div", DType.float64),
    operator.floordiv: _promoted("floor_divide"),
    operator.mod: _promoted("remainder"),
    operator.lshift: _unwrapped("shift_left", _shifted),
    operator.rshift: _promoted("shift_right"),
    operator.and_: _promoted("and", DType.bool),
    operator.or_: _promoted("or", DType.bool),
    operator.xor: _promoted("xor", DType.bool),
    operator.pos: _promoted("copy"),
    math.floor: _rounded("floor"),
    math.ceil: _rounded("ceil"),
    math.trunc: _rounded("trunc"),
    round: _rounded("round"),
    torch.sym_int: _rounded("trunc"),
    torch.sym_float: _promoted("copy", DType.float64),
    torch.sym_not: _promoted("not", DType.bool),
    torch.sym_max: _promoted("max"),
    torch.sym_min: _promoted("min"),
    torch.sym_ite: _choose,
    torch.sym_sum: _sum,
    torch.ops.aten.item.default: item,
    torch.ops.aten._local_scalar_dense.default: item,
}
