"""The pointwise functions and the ways to combine elements. A new one is one row of a table."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from ingot.ir.dtypes import FLOATS, INTEGERS, SIGNED, UNSIGNED, Array, DType, item_size, storage

Scalar: TypeAlias = bool | int | float
Templates: TypeAlias = Mapping[frozenset[DType], str]

BOOL = frozenset({DType.bool})
NUMBERS = FLOATS | INTEGERS
ANY = frozenset(DType)
_IN_INT32 = INTEGERS - {DType.uint32, DType.int64, DType.uint64}
"""The integers whose lanes are int32."""


@dataclass(frozen=True, eq=False)
class Function:
    """A pointwise function. Its operands have one shape and, a condition apart, one dtype.

    In a template, `{0}` and so on are the operands, `{f}` is libm's suffix for the dtype, `{dtype}`
    its name and `{bits}` its width. The result is cast to the dtype, so narrow integers wrap.
    """

    name: str
    arity: int
    scalar: Templates = field(repr=False)
    """The C expression for each set of dtypes that the function accepts."""
    vector: Templates = field(repr=False)
    """The same for a register. `{type}` is its C type, and `{t}` the suffix for its functions."""
    evaluate: Callable[..., Array] | None = field(repr=False)
    cost: int = 1
    """Its cost, roughly in additions."""
    predicate: bool = False
    """Whether the result is bool."""
    conditional: bool = False
    """Whether the first operand is a bool condition."""
    divides: bool = False
    """Whether an integer 0 as the second operand is an error."""
    overflows: bool = False
    """Whether an integer result may leave the range of its dtype."""
    definition: str = field(default="", repr=False)
    """C that its template needs, unless the runtime's headers have it."""
    is_special: bool = False
    """Whether it needs special.h."""
    gpu: Templates = field(default_factory=dict, repr=False)
    """Where a GPU needs another template. Its compilers do not let signed integers wrap."""

    def template(self, dtype: DType, on_gpu: bool = False) -> str | None:
        rows = (*(self.gpu.items() if on_gpu else ()), *self.scalar.items())
        return next((text for accepted, text in rows if dtype in accepted), None)

    def vector_template(self, dtype: DType) -> str | None:
        return next((text for accepted, text in self.vector.items() if dtype in accepted), None)


def _operator(name: str, symbol: str, accepted: frozenset[DType], evaluate: Any) -> Function:
    text, overflows = {accepted: f"{{0}} {symbol} {{1}}"}, accepted is NUMBERS
    wrapping = {INTEGERS: f"(uint64_t){text[accepted]}"} if overflows else {}
    return Function(name, 2, text, text, evaluate, overflows=overflows, gpu=wrapping)


def _comparison(name: str, symbol: str, evaluate: Any) -> Function:
    text = {NUMBERS: f"{{0}} {symbol} {{1}}"}
    return Function(name, 2, text, text, evaluate, predicate=True)


def _in_lanes(name: str, arity: int = 1) -> Templates:
    return {FLOATS: f"ig_{name}_{{t}}({_operands(arity)})"}


def _exact(name: str, libm: str, evaluate: Any, cost: int = 1, arity: int = 1) -> Function:
    scalar = {FLOATS: f"{libm}{{f}}({_operands(arity)})"}
    return Function(name, arity, scalar, _in_lanes(name, arity), evaluate, cost)


def _in_one_lane(name: str, arity: int, dtype: DType) -> Templates:
    """Scalar code uses the functions of vmath.h too, so that no result depends on fusion."""
    suffix = f"f{8 * item_size(dtype)}"
    operands = ", ".join(f"ig_splat_{suffix}({{{position}}})" for position in range(arity))
    return {frozenset({dtype}): f"ig_{name}_{suffix}({operands})[0]"}


def _approximate(
    name: str, evaluate: Any, cost: int = 16, arity: int = 1, libm: str | None = None
) -> Function:
    """A function of vmath.h."""
    scalar = {
        **_in_one_lane(name, arity, DType.float32),
        **_in_one_lane(name, arity, DType.float64),
    }
    by_libm = {FLOATS: libm or f"{name}{{f}}({_operands(arity)})"}
    return Function(name, arity, scalar, _in_lanes(name, arity), evaluate, cost, gpu=by_libm)


def _power_function() -> Function:
    floats = _approximate("pow", _power, cost=64, arity=2)
    return replace(floats, scalar={**floats.scalar, INTEGERS: "ig_power_int64({0}, {1})"})


def _with_lanes(special: Function, dtypes: frozenset[DType] = FLOATS) -> Function:
    """A special function that a CPU computes in vectors, in those dtypes."""
    scalar = dict(special.scalar)
    for dtype in dtypes:
        scalar |= _in_one_lane(special.name, 1, dtype)
    vector = {dtypes: _in_lanes(special.name)[FLOATS]}
    return replace(special, scalar=scalar, vector=vector, gpu=special.scalar)


def _special(name: str, call: str | None = None, arity: int = 1, evaluate: Any = None) -> Function:
    """A function of special.h, which computes in double. NumPy has few of them."""
    call = call or f"ig_{name}({_operands(arity)})"
    scalar = {frozenset({DType.float32}): f"(float){call}", frozenset({DType.float64}): call}
    return Function(name, arity, scalar, {}, evaluate, cost=128, is_special=True)


def _bessel(order: int) -> Iterator[Function]:
    for kind in "jy":
        yield _special(f"bessel_{kind}{order}", f"ig_bessel_{kind}({order}, {{0}})")
    for kind in "ik":
        for scaled, suffix in enumerate(("", "e")):
            call = f"ig_bessel_{kind}({order}, {{0}}, {scaled})"
            special = _special(f"bessel_{kind}{order}{suffix}", call)
            yield _with_lanes(special) if kind == "i" else special


def _operands(arity: int) -> str:
    return ", ".join(f"{{{position}}}" for position in range(arity))


def _extreme(name: str, symbol: str, evaluate: Any) -> Function:
    scalar = {
        FLOATS: f"{{0}} {symbol} {{1}} || {{0}} != {{0}} ? {{0}} : {{1}}",
        INTEGERS: f"{{0}} {symbol} {{1}} ? {{0}} : {{1}}",
    }
    integers = {
        _IN_INT32: f"ig_{name}_integers({{0}}, {{1}})",
        INTEGERS: f"IG_SELECT({{t}}, {{0}} {symbol} {{1}}, {{0}}, {{1}})",
    }
    return Function(name, 2, scalar, {**_in_lanes(name, 2), **integers}, evaluate)


def _division(name: str, symbol: str, floats: str, evaluate: Any) -> Function:
    scalar = {
        FLOATS: floats,
        SIGNED: f"ig_{name}_int64({{0}}, {{1}})",
        UNSIGNED: f"{{0}} {symbol} {{1}}",
    }
    vector = {FLOATS: "ig_trunc_{t}({0} / {1})"} if name == "trunc_divide" else _in_lanes(name, 2)
    return Function(name, 2, scalar, vector, evaluate, cost=32, divides=True)


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return np.vectorize(function, otypes=[np.float64])


def _trunc_divide(top: Array, bottom: Array) -> Array:
    exact = (
        np.trunc(top / bottom) if top.dtype.kind == "f" else (top - np.fmod(top, bottom)) // bottom
    )
    return np.asarray(exact)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        # `np.power` takes a square root for an exponent of 0.5, which differs at -inf.
        return np.asarray(np.float_power(base, exponent))
    if base.dtype.kind == "u":
        return np.asarray(np.power(base, exponent))
    reciprocal = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


_SHIFT_FITS = "(uint64_t){1} < {bits}"
_SHIFTS_FIT = "({type})((ig_bits_{t}){1} < {bits})"
_SHIFT_COUNT = f"(({{1}} | ~{_SHIFTS_FIT}) & ({{bits}} - 1))"
_TABLE = (
    Function("copy", 1, {ANY: "{0}"}, {ANY: "{0}"}, np.asarray, cost=0),
    Function(
        "where",
        3,
        {ANY: "{0} ? {1} : {2}"},
        {ANY: "IG_SELECT({t}, {0}, {1}, {2})"},
        np.where,
        conditional=True,
    ),
    _operator("add", "+", NUMBERS, np.add),
    _operator("sub", "-", NUMBERS, np.subtract),
    _operator("mul", "*", NUMBERS, np.multiply),
    # It rounds once where the CPU can, and else twice.
    _approximate("fma", lambda a, b, c: a * b + c, cost=1, arity=3),
    Function("div", 2, {FLOATS: "{0} / {1}"}, {FLOATS: "{0} / {1}"}, np.divide, cost=6),
    Function(
        "neg",
        1,
        {NUMBERS: "-{0}"},
        {NUMBERS: "-{0}"},
        np.negative,
        overflows=True,
        gpu={SIGNED: "-(uint64_t){0}"},
    ),
    Function(
        "abs",
        1,
        {FLOATS: "fabs{f}({0})", SIGNED: "{0} < 0 ? -{0} : {0}"},
        {
            **_in_lanes("abs"),
            SIGNED & _IN_INT32: "ig_abs_integers({0})",
            SIGNED: "({0} ^ ({0} < 0)) - ({0} < 0)",
        },
        np.abs,
        overflows=True,
        gpu={SIGNED: "{0} < 0 ? -(uint64_t){0} : {0}"},
    ),
    _exact("copysign", "copysign", np.copysign, arity=2),
    _extreme("max", ">", np.maximum),
    _extreme("min", "<", np.minimum),
    _division("floor_divide", "/", "ig_floor_divide_{dtype}({0}, {1})", np.floor_divide),
    _division("trunc_divide", "/", "trunc{f}({0} / {1})", _trunc_divide),
    _division("remainder", "%", "ig_remainder_{dtype}({0}, {1})", np.remainder),
    _division("fmod", "%", "fmod{f}({0}, {1})", np.fmod),
    _power_function(),
    _comparison("eq", "==", np.equal),
    _comparison("ne", "!=", np.not_equal),
    _comparison("lt", "<", np.less),
    _comparison("le", "<=", np.less_equal),
    _operator("and", "&", INTEGERS | BOOL, np.bitwise_and),
    _operator("or", "|", INTEGERS | BOOL, np.bitwise_or),
    _operator("xor", "^", INTEGERS | BOOL, np.bitwise_xor),
    Function(
        "not",
        1,
        {INTEGERS: "~{0}", BOOL: "!{0}"},
        {INTEGERS | BOOL: "~{0}"},
        np.invert,
        overflows=True,
    ),
    Function(
        "shift_left",
        2,
        {INTEGERS: _SHIFT_FITS + " ? (uint64_t){0} << {1} : 0"},
        {INTEGERS: f"{{0}} << {_SHIFT_COUNT} & {_SHIFTS_FIT}"},
        np.left_shift,
        overflows=True,
    ),
    Function(
        "shift_right",
        2,
        {
            SIGNED: "{0} >> (" + _SHIFT_FITS + " ? {1} : {bits} - 1)",
            UNSIGNED: _SHIFT_FITS + " ? {0} >> {1} : 0",
        },
        {SIGNED: f"{{0}} >> {_SHIFT_COUNT}", UNSIGNED: f"{{0}} >> {_SHIFT_COUNT} & {_SHIFTS_FIT}"},
        np.right_shift,
    ),
    _exact("sqrt", "sqrt", np.sqrt, cost=8),
    _exact("floor", "floor", np.floor),
    _exact("ceil", "ceil", np.ceil),
    _exact("trunc", "trunc", np.trunc),
    _exact("round", "rint", np.rint),
    _approximate("exp", np.exp),
    _approximate("exp2", np.exp2),
    _approximate("expm1", np.expm1),
    _approximate("log", np.log),
    _approximate("log2", np.log2),
    _approximate("log10", np.log10),
    _approximate("log1p", np.log1p),
    _approximate("tanh", np.tanh),
    _approximate("sigmoid", lambda x: 1 / (1 + np.exp(-x)), libm="1 / (1 + exp{f}(-{0}))"),
    _approximate("erf", _each(math.erf)),
    _approximate("sin", np.sin),
    _approximate("cos", np.cos),
    _approximate("tan", np.tan, cost=32),
    _approximate("asin", np.arcsin, cost=32),
    _approximate("acos", np.arccos, cost=32),
    _approximate("atan", np.arctan, cost=32),
    _approximate("sinh", np.sinh, cost=32),
    _approximate("cosh", np.cosh, cost=32),
    _approximate("asinh", np.arcsinh, cost=32),
    _approximate("acosh", np.arccosh, cost=32),
    _approximate("atanh", np.arctanh, cost=32),
    _approximate("erfc", _each(math.erfc), cost=32),
    _approximate("atan2", np.arctan2, cost=32, arity=2),
    _approximate("hypot", np.hypot, cost=32, arity=2),
    _exact("nextafter", "nextafter", np.nextafter, cost=8, arity=2),
    _with_lanes(_special("lgamma"), frozenset({DType.float32})),
    *map(_special, ("digamma", "erfcx")),
    *map(_with_lanes, map(_special, ("erfinv", "ndtri"))),
    _special("airy_ai"),
    *_bessel(0),
    *_bessel(1),
    *(_special(name, arity=2) for name in ("zeta", "polygamma")),
    _special("igamma", "ig_igamma({0}, {1}, 0)", arity=2),
    _special("igammac", "ig_igamma({0}, {1}, 1)", arity=2),
    *(_special(name, arity=2) for name in ("hermite_h", "hermite_he", "laguerre", "legendre")),
    _special("chebyshev", arity=3),
    _special("mantissa", evaluate=lambda x: np.frexp(x)[0]),
    _special("exponent", evaluate=lambda x: np.frexp(x)[1]),
    Function(
        "gcd",
        2,
        {SIGNED: "ig_gcd(ig_magnitude({0}), ig_magnitude({1}))", UNSIGNED: "ig_gcd({0}, {1})"},
        {},
        np.gcd,
        cost=128,
        is_special=True,
    ),
)
FUNCTIONS: Mapping[str, Function] = MappingProxyType({row.name: row for row in _TABLE})


@dataclass(frozen=True, eq=False)
class Combiner:
    """An associative function, as reductions, scans and scatters use it."""

    function: Function
    ufunc: np.ufunc = field(repr=False)
    identity: Callable[[DType], Scalar] = field(repr=False)
    across_lanes: str = field(repr=False)
    """The C function that combines the lanes of a register of floats, or of a mask."""

    @property
    def name(self) -> str:
        return self.function.name


def _limit(dtype: DType, highest: bool) -> Scalar:
    if dtype in FLOATS:
        return math.inf if highest else -math.inf
    limits = np.iinfo(storage(dtype))
    return int(limits.max if highest else limits.min)


_COMBINERS = (
    Combiner(FUNCTIONS["add"], np.add, lambda _: 0, "ig_sum_lanes"),
    Combiner(FUNCTIONS["mul"], np.multiply, lambda _: 1, "ig_product_lanes"),
    Combiner(FUNCTIONS["max"], np.maximum, lambda t: _limit(t, highest=False), "ig_max_lanes"),
    Combiner(FUNCTIONS["min"], np.minimum, lambda t: _limit(t, highest=True), "ig_min_lanes"),
    Combiner(FUNCTIONS["or"], np.bitwise_or, lambda _: 0, "ig_any"),
    Combiner(FUNCTIONS["and"], np.bitwise_and, lambda _: -1, "ig_all"),
)
COMBINERS: Mapping[str, Combiner] = MappingProxyType({row.name: row for row in _COMBINERS})
