"""Fits the polynomials of vmath.h, and writes vmath_fits.h: `python -m tests.csrc.math_fit`."""

import math
import textwrap

import mpmath as mp
import numpy as np

from tests.csrc.math_targets import HEADERS

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
ERF_SPAN, ERF_END = 4.25, 3.9375
"""The lanes of a table are evenly spread over the span. At the end, erf rounds to 1."""
ERFC_CENTRE = 3


def nodes(low, high):
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)


def minimax(basis, target):
    """Lawson's algorithm: least squares, reweighted until the largest error is least."""
    weights, scale = np.ones(len(target)), np.abs(basis).max(axis=0)
    for _ in range(150):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis / scale * root[:, None], target * root)[0] / scale
        weights *= np.abs(basis @ solution - target) + 1e-30
        weights /= weights.max()
    return solution


def fit(x, target, powers, unit):
    """Float32 coefficients of x**powers, and their largest error as a share of `unit`.

    They are rounded one at a time, so that the later ones make up for the earlier.
    """
    basis = np.stack([x**power / unit for power in powers], axis=1)
    rest, coefficients = target / unit, []
    for column in range(len(powers)):
        coefficients.append(np.float32(minimax(basis[:, column:], rest)[0]))
        rest = rest - basis[:, column] * float(coefficients[-1])
    return coefficients, np.abs(rest).max()


def format_coefficients(coefficients):
    return ", ".join(f"{c!s}f" if c else "0" for c in coefficients)


def erf_table(lanes, terms):
    """Lane i is a polynomial about the point i * step, and each row has one power's terms."""
    step = ERF_SPAN / lanes
    r = nodes(0, step / 2)
    pieces = [[0, *fit(r, erf(r), range(1, terms), erf(r))[0]]]
    r = nodes(-step / 2, step / 2)
    for piece in range(1, lanes):
        value = erf(piece * step + r)
        is_one = value.min() > 1 - 2**-24  # Within an ULP. As a constant, it reaches 1 exactly.
        pieces.append([1, *[0] * (terms - 1)] if is_one else fit(r, value, range(terms), value)[0])
    rows = zip(*pieces, strict=True)
    return ", ".join(f"{{{format_coefficients(map(np.float32, row))}}}" for row in rows)


def float32_fits():
    r = nodes(-0.3467, 0.3467)
    yield "EXP", [1, *fit(r, np.expm1(r), range(1, 6), np.exp(r))[0]]
    yield "EXPM1", fit(r, np.expm1(r) - r, range(2, 7), np.expm1(r))[0]
    r = nodes(-0.5, 0.5)
    yield "EXP2", [1, *fit(r, np.exp2(r) - 1, range(1, 6), np.exp2(r))[0]]
    r = nodes(-0.25, 0.5)
    yield "LOG", fit(r, np.log1p(r) - r, range(2, 10), np.log1p(r))[0]
    r = nodes(0, 0.81)
    yield "COS", [1, *fit(r, np.cos(r) - 1, (2, 4, 6, 8), np.cos(r))[0]]
    odd = {"SIN": (np.sin, 0.81, 3), "TANH": (np.tanh, 0.1734, 2), "SINH": (np.sinh, 1, 3)}
    odd |= {"ATAN": (np.arctan, 1, 8), "ASIN": (np.arcsin, 0.5, 5)}
    for name, (function, end, terms) in odd.items():
        r = nodes(0, end)
        yield name, fit(r, function(r) - r, range(3, 3 + 2 * terms, 2), function(r))[0]
    r = nodes(0, 4)
    yield "ERF", fit(r, np.log(erfc(r)) + r, range(1, 10), np.minimum(erf(r) / erfc(r), 1e6))[0]
    t = nodes(-1, to_erfc_argument(10.25))
    scaled = np.array([float(scaled_erfc(mp.mpf(x))) for x in t])
    yield "ERFC", fit(t, scaled, range(10), scaled)[0]


def to_erfc_argument(x):
    return (x - ERFC_CENTRE) / (x + ERFC_CENTRE)


def scaled_erfc(t):
    x = ERFC_CENTRE * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (x + ERFC_CENTRE)


def interpolate(function, low, high, terms):
    """The polynomial through Chebyshev's nodes, which is nearly the best."""
    return [float(x) for x in reversed(mp.chebyfit(function, [low, high], terms))]


def float64_fits():
    """An odd function f(x) is fitted as x + x^3 p(x^2)."""
    # A range that is not quite symmetric has no node at 0.
    yield "EXP", [1, *interpolate(lambda r: mp.expm1(r) / r, -0.3467, 0.3468, 12)]
    yield "EXPM1", interpolate(lambda r: (mp.expm1(r) - r) / r**2, -0.3467, 0.3468, 11)
    yield "EXP2", [1, *interpolate(lambda r: (2**r - 1) / r, -0.5, 0.5001, 12)]
    yield "LOG", interpolate(lambda r: (mp.log1p(r) - r) / r**2, -0.25, 0.5, 21)
    yield "COS", [1, *interpolate(lambda s: (mp.cos(mp.sqrt(s)) - 1) / s, 0, 0.62, 7)]
    odd = {"SIN": (mp.sin, 0.62, 7), "TANH": (mp.tanh, 0.0301, 7), "SINH": (mp.sinh, 1, 7)}
    odd |= {"ATAN": (mp.atan, 1, 21), "ASIN": (mp.asin, 0.25, 13)}
    for name, (function, end, terms) in odd.items():
        yield name, interpolate(lambda s, f=function: (f(s**0.5) / s**0.5 - 1) / s, 0, end, terms)
    yield "ERF", interpolate(lambda s: mp.erf(s**0.5) / s**0.5 - 1, 0, 1, 12)
    yield "ERFC", interpolate(scaled_erfc, -1, to_erfc_argument(27.5), 23)
    series = lambda s: (2 * (mp.atanh(s**0.5) / s**0.5 - 1) / s - mp.mpf(2) / 3) / s  # noqa: E731
    yield "ATANH", interpolate(series, 0, 0.0401, 9)


def definition(name, numbers):
    lines = textwrap.wrap(f"#define {name} {numbers}", 96, subsequent_indent="  ")
    return " \\\n".join(lines) + "\n"


def main():
    mp.mp.dps = 60
    text = "/* The polynomials of vmath.h, constant term first, from tests/csrc/math_fit.py. */\n"
    text += f"#pragma once\n\n#define IG_ERFC_CENTRE {ERFC_CENTRE}\n"
    text += f"#define IG_ERF_SPAN {ERF_SPAN}f\n#define IG_ERF_END {ERF_END}f\n\n"
    for lanes, terms in ((8, 7), (16, 6)):
        text += definition(f"IG_ERF_TABLE_{lanes}", erf_table(lanes, terms))
    for name, terms in float32_fits():
        text += definition(f"IG_FIT_{name}_f32", format_coefficients(map(np.float32, terms)))
    text += "\n"
    for name, terms in float64_fits():
        text += definition(f"IG_FIT_{name}_f64", ", ".join(map(repr, terms)))
    (HEADERS / "vmath_fits.h").write_text(text)


if __name__ == "__main__":
    main()
