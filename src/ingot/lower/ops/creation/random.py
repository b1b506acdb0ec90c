"""Uniform, normal and integer draws, of which rules make the other distributions."""

import math

from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context, DeclinedError, Lowering, RefusedError
from ingot.lower.ops.common import finish, table
from ingot.lower.ops.terms import Term, computing

_DIGITS = {DType.bfloat16: 8, DType.float16: 11, DType.float32: 24, DType.float64: 53}


def _bits(context: Context, generator: object) -> Term:
    if generator is not None:
        raise DeclinedError("a compiled model has a generator of its own; leave `generator` out")
    return Term(context.builder, context.random_bits(context.result.shape))


def _fraction(bits: Term, digits: int, dtype: DType) -> Term:
    """The highest bits, as a number from 0 up to but excluding 1."""
    whole = bits.map("shift_right", 64 - digits).cast(DType.int32 if digits < 32 else DType.int64)
    return whole.cast(computing(dtype)) * 2.0**-digits


def _uniform(context: Context, *_: object, generator: object = None, **__: object) -> Value:
    dtype = context.result.dtype
    if dtype not in _DIGITS:
        raise RefusedError("eager draws only floats this way; use randint")
    return finish(context, _fraction(_bits(context, generator), _DIGITS[dtype], dtype))


def _normal(context: Context, *_: object, generator: object = None, **__: object) -> Value:
    """By Box and Muller. In float32 one draw has the bits for both the radius and the angle."""
    dtype, first = context.result.dtype, _bits(context, generator)
    if dtype is DType.float64:
        tail, turn = (
            _fraction(first, 53, dtype) + 2.0**-54,
            _fraction(_bits(context, None), 53, dtype),
        )
    else:
        tail = _fraction(first, 31, dtype) + 2.0**-32
        turn = _fraction(first.map("shift_left", 32), 24, dtype)
    radius = (tail.map("log") * -2).map("sqrt")
    return finish(context, radius * (turn * (2 * math.pi)).map("cos"))


def _integers(context: Context, low: Size, high: Size, generator: object) -> Value:
    span = high - low
    if not isinstance(span, int):
        context.builder.demand(span - 1, f"{low} < {high} (the range of random integers)")
    return finish(context, _bits(context, generator).map("remainder", span).cast(DType.int64) + low)


def _between(first: int, has_low: bool) -> Lowering:
    def lower(context: Context, *arguments: Size, generator: object = None, **_: object) -> Value:
        low, high = arguments[first : first + 2] if has_low else (0, arguments[first])
        return _integers(context, low, high, generator)

    return lower


TABLE = table(
    {
        "rand rand.generator rand_like": _uniform,
        "randn randn.generator randn_like": _normal,
        "randint randint.generator": _between(0, has_low=False),
        "randint.low randint.low_generator": _between(0, has_low=True),
        "randint_like": _between(1, has_low=False),
        "randint_like.low_dtype": _between(1, has_low=True),
    }
)
