"""Fits the polynomials of vmath.h, and prints them: `python -m tests.csrc.math_fit`."""

import math
import textwrap

import numpy as np

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
ERF_STEP = 17 / 64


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


def show(name, coefficients, error):
    print(f"{name} (error {error:.1e}): {format_coefficients(coefficients)}")


def show_erf_table():
    r = nodes(0, ERF_STEP / 2)
    pieces = [[0, *fit(r, erf(r), range(1, 6), erf(r))[0]]]
    for piece in range(1, 15):
        r = nodes(-ERF_STEP / 2, ERF_STEP / 2)
        value = erf(piece * ERF_STEP + r)
        pieces.append(fit(r, value, range(6), value)[0])
    # The last piece is within an ULP of 1. As a constant, it makes erf reach 1 exactly.
    pieces.append([np.float32(1), 0, 0, 0, 0, 0])
    for row in zip(*pieces, strict=True):
        print(
            textwrap.fill(
                f"{{{format_coefficients(row)}}},",
                100,
                initial_indent=" " * 4,
                subsequent_indent=" " * 5,
            )
        )


def main():
    r = nodes(-0.3467, 0.3467)
    show("exp", *fit(r, np.expm1(r), range(1, 6), np.exp(r)))
    show("expm1", *fit(r, np.expm1(r) - r, range(2, 7), np.expm1(r)))
    r = nodes(-0.5, 0.5)
    show("exp2", *fit(r, np.exp2(r) - 1, range(1, 6), np.exp2(r)))
    r = nodes(0, 0.1734)
    show("tanh", *fit(r, np.tanh(r) - r, (3, 5), np.tanh(r)))
    r = nodes(-0.25, 0.5)
    show("log", *fit(r, np.log1p(r) - r, range(2, 10), np.log1p(r)))
    r = nodes(0, 0.81)
    show("sin", *fit(r, np.sin(r) - r, (3, 5, 7), np.sin(r)))
    show("cos", *fit(r, np.cos(r) - 1, (2, 4, 6, 8), np.cos(r)))
    r = nodes(0, 4)
    show("erf", *fit(r, np.log(erfc(r)) + r, range(1, 10), np.minimum(erf(r) / erfc(r), 1e6)))
    show_erf_table()


if __name__ == "__main__":
    main()
