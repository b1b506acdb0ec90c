"""Fits the polynomials of the special functions, and writes them to special_fits.h.

Run `python -m tests.csrc.special_fit`. Each is a Chebyshev interpolant, cut where its terms no
longer matter to a double, in powers of a variable that runs from -1 to 1.
"""

import textwrap
from functools import partial

import mpmath as mp

from tests.csrc.math_targets import HEADERS

NODES = 48
NEGLIGIBLE = 2.0**-56


def fit(function):
    """The coefficients, from the highest power down."""
    angles = [mp.pi * (node + 0.5) / NODES for node in range(NODES)]
    values = [function(mp.cos(angle)) for angle in angles]
    weights = [
        mp.fdot(values, [mp.cos(degree * angle) for angle in angles]) * (2 if degree else 1) / NODES
        for degree in range(NODES)
    ]
    while abs(weights[-1]) < NEGLIGIBLE * min(map(abs, values)):
        weights.pop()
    assert len(weights) < NODES, "the interpolant has not converged"
    powers = [mp.mpf(0)] * NODES
    before, current = [0, 1] + [0] * NODES, [1] + [0] * NODES
    for weight in weights:
        powers = [total + weight * term for total, term in zip(powers, current, strict=False)]
        before, current = current, [2 * a - b for a, b in zip([0, *current], before, strict=False)]
    return [float(power) for power in reversed(powers[: len(weights)])]


def erfcx(t):
    x = 4 * (1 + t) / (1 - t)
    return (x + 4) * mp.exp(x * x) * mp.erfc(x)


def erfinv_ratio(w):
    y = mp.sqrt(-mp.expm1(-w))
    log_rest = -w - mp.log1p(y)
    return mp.findroot(lambda x: mp.log(mp.erfc(x)) - log_rest, mp.sqrt(w)) / y


def erfinv_tail(t):
    w = mp.exp(5.1 + 1.6 * t)
    return erfinv_ratio(w) / mp.sqrt(w)


def bessel_i(order, t):
    x = 16 / (1 + t)
    return mp.sqrt(x) * mp.exp(-x) * mp.besseli(order, x)


def bessel_k(order, t):
    x = 4 / (1 + t)
    return mp.sqrt(x) * mp.exp(x) * mp.besselk(order, x)


def hankel(order, imaginary, t):
    x = mp.sqrt(32 / (1 + t))
    phase = x - (order + 0.5) * mp.pi / 2
    amplitude = mp.hankel1(order, x) * mp.expj(-phase) * mp.sqrt(mp.pi * x / 2)
    return x * amplitude.imag if imaginary else amplitude.real


def definitions():
    """The name, the meaning and the function of each fit."""
    yield "lgamma", "lgamma(2 + x) / x, in t = 2 x", lambda t: mp.loggamma(2 + t / 2) / (t / 2)
    yield "erfcx", "(x + 4) erfcx(x), in t = (x - 4) / (x + 4)", erfcx
    ratio = "erfinv(y) / y, where w = -log(1 - y^2)"
    yield "erfinv", f"{ratio}, in t = w / 3 - 1", lambda t: erfinv_ratio(3 * (1 + t))
    meaning = "The same, in t = (sqrt(w) - 4.2) / 1.8"
    yield "erfinv_flank", meaning, lambda t: erfinv_ratio((4.2 + 1.8 * t) ** 2)
    yield "erfinv_tail", "The same over sqrt(w), in t = (log(w) - 5.1) / 1.6", erfinv_tail
    for order in (0, 1):
        meaning = f"sqrt(x) exp(-x) I(x) of order {order}, in t = 16 / x - 1"
        yield f"i{order}", meaning, partial(bessel_i, order)
    for name, text in (("0", "0"), ("1", "1"), ("_third", "1/3")):
        order, suffix = mp.mpmathify(text), f"of order {text}, in t ="
        yield f"k{name}", f"sqrt(x) exp(x) K(x) {suffix} 4 / x - 1", partial(bessel_k, order)
        yield f"p{name}", f"Hankel's P(x) {suffix} 32 / x^2 - 1", partial(hankel, order, False)
        yield (
            f"q{name}",
            f"x times Hankel's Q(x) {suffix} 32 / x^2 - 1",
            partial(hankel, order, True),
        )


def header():
    parts = [
        "/* Written by tests/csrc/special_fit.py. Powers of t fall, and t runs from -1 to 1. */"
    ]
    parts.append("#pragma once\n")
    for name, meaning, function in definitions():
        numbers = ", ".join(map(repr, fit(function)))
        rows = textwrap.fill(numbers, 100, initial_indent="    ", subsequent_indent="    ")
        parts.append(f"/* {meaning}. */\nstatic const double ig_fit_{name}[] = {{\n{rows}}};\n")
    return "\n".join(parts)


if __name__ == "__main__":
    mp.mp.dps = 30
    (HEADERS / "special_fits.h").write_text(header())
