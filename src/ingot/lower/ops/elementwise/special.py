"""Special functions, `frexp`, `gcd` and `lcm`."""

import math
from collections.abc import Callable

from ingot.ir.dtypes import SIGNED, DType
from ingot.ir.graph import Value
from ingot.lower.lowering import Context, Lowered, Lowering, RefusedError, Table
from ingot.lower.ops.common import finish, operand, rounded
from ingot.lower.ops.elementwise.pointwise import applying, elementwise
from ingot.lower.ops.terms import Term, where
from ingot.lower.policy.registry import Category

_HIGHEST_HERMITE_DEGREE = {DType.float32: 128, DType.float64: 512}
"""Beyond this degree nearly every value overflows, and eager gives NaN."""

_TRIGAMMA_TERMS = 10
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510

_LINEAR_CHEBYSHEV: dict[str, Callable[[Term], Term]] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
"""The polynomial of degree 1 for each kind of Chebyshev polynomial. They share a recurrence."""

_OPERATORS = {
    "lgamma": "lgamma prims::lgamma",
    "digamma": "digamma prims::digamma",
    "igamma": "igamma prims::igamma",
    "igammac": "igammac prims::igammac",
    "zeta": "special_zeta special_zeta.self_scalar special_zeta.other_scalar prims::zeta",
    "erfinv": "erfinv prims::erf_inv",
    "erfcx": "special_erfcx prims::erfcx",
    "ndtri": "special_ndtri prims::ndtri",
    "airy_ai": "special_airy_ai",
    "bessel_j0": "special_bessel_j0 prims::bessel_j0",
    "bessel_j1": "special_bessel_j1 prims::bessel_j1",
    "bessel_y0": "special_bessel_y0",
    "bessel_y1": "special_bessel_y1",
    "bessel_i0": "i0 special_modified_bessel_i0 prims::bessel_i0",
    "bessel_i1": "special_i1 special_modified_bessel_i1 prims::bessel_i1",
    "bessel_i0e": "special_i0e prims::bessel_i0e",
    "bessel_i1e": "special_i1e prims::bessel_i1e",
    "bessel_k0": "special_modified_bessel_k0",
    "bessel_k1": "special_modified_bessel_k1",
    "bessel_k0e": "special_scaled_modified_bessel_k0",
    "bessel_k1e": "special_scaled_modified_bessel_k1",
    "gcd": "gcd prims::gcd",
}
"""For each function of `ir.functions`, the operators that map directly to it."""


def _polygamma(context: Context, order: int, source: Value) -> Lowered:
    if order < 0:
        raise RefusedError("the order of polygamma is negative; use one from 0 on")
    x = operand(context, source)
    if order == 1:
        return finish(context, _trigamma(x))
    return finish(context, x.lift(order).map("polygamma", x) if order else x.map("digamma"))


def _trigamma(given: Term) -> Term:
    """The first terms of its sum, then the asymptotic series. The negative axis is reflected."""
    x = given.cast(DType.float64)
    y = where(x < 0, 1 - x, x)
    inverse, series = 1 / (y + _TRIGAMMA_TERMS), x.lift(0)
    for number in reversed(_BERNOULLI):
        series = (series + number) * (inverse * inverse)
    total = inverse * (1 + inverse / 2 + series)
    for step in reversed(range(_TRIGAMMA_TERMS)):
        total += 1 / ((y + step) * (y + step))
    turn = x - x.map("round")
    # Eager reflects with a rounded pi, so at the negative poles its result is huge but finite.
    angle = where(turn.equals(0), (given * math.pi).cast(x.dtype), turn * math.pi)
    ratio = math.pi / angle.map("sin")
    return where(x < 0, ratio * ratio - total, total).cast(given.dtype)


def _spherical_bessel(x: Term) -> Term:
    return where(x.equals(0), 1, where(abs(x).equals(math.inf), 0, x.map("sin") / x))


def _chebyshev(kind: str, shifted: bool) -> Lowering:
    def formula(given: Term, degree: Term) -> Term:
        x = (2 * given - 1 if shifted else given).cast(DType.float64)
        return x.map("chebyshev", degree.cast(x.dtype), _LINEAR_CHEBYSHEV[kind](x))

    return elementwise(formula)


def _hermite(name: str) -> Lowering:
    def formula(x: Term, degree: Term) -> Term:
        too_high = degree.cast(DType.int64) > _HIGHEST_HERMITE_DEGREE[x.dtype]
        return where(too_high, math.nan, x.map(name, where(too_high, 0, degree)))

    return elementwise(formula)


def _lcm(x: Term, y: Term) -> Term:
    divisor = x.map("gcd", y)
    multiple = x.map("trunc_divide", where(divisor.equals(0), 1, divisor))
    if x.dtype not in SIGNED:
        return multiple * y
    # Eager multiplies the narrow dtypes as C does, in 32 bits.
    wide = DType.int64 if x.dtype is DType.int64 else DType.int32
    return abs(multiple.cast(wide) * y.cast(wide))


def _frexp(context: Context, source: Value) -> Lowered:
    x = operand(context, source)
    return rounded(context, x.map("mantissa"), x.map("exponent"))


def _polynomial(name: str) -> str:
    return f"special_{name} special_{name}.x_scalar special_{name}.n_scalar"


TABLE: Table = {
    "polygamma": _polygamma,
    "frexp.Tensor prims::frexp": _frexp,
    **{operators: applying(name) for name, operators in _OPERATORS.items()},
    **{
        _polynomial(f"{prefix}chebyshev_polynomial_{kind}"): _chebyshev(kind, bool(prefix))
        for kind in _LINEAR_CHEBYSHEV
        for prefix in ("", "shifted_")
    },
    _polynomial("hermite_polynomial_h"): _hermite("hermite_h"),
    _polynomial("hermite_polynomial_he"): _hermite("hermite_he"),
    _polynomial("laguerre_polynomial_l"): applying("laguerre"),
    _polynomial("legendre_polynomial_p"): applying("legendre"),
    "special_spherical_bessel_j0 prims::spherical_bessel_j0": elementwise(_spherical_bessel),
    "lcm": elementwise(_lcm),
}


RULES = Category("special", curated="mvlgamma special_log_ndtr")
