"""Measures the errors of the special functions in float64, with mpmath as the reference.

Run `python -m tests.csrc.special_errors POINTS`. It prints Ingot's largest error and eager's.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mpmath as mp
import torch
from torch import special

import ingot


def even(low, high):
    return lambda draws: low + (high - low) * draws


def decades(low, high):
    return lambda draws: 10 ** even(low, high)(draws)


def mixed(*spreads):
    """An equal share of the points from each."""

    def spread(draws):
        parts = draws.tensor_split(len(spreads))
        return torch.cat([each(part) for each, part in zip(spreads, parts, strict=True)])

    return spread


@dataclass(frozen=True)
class Case:
    function: Callable
    exact: Callable
    spreads: tuple[Callable, ...]
    """For each argument, a map from uniform draws to its values."""
    bound: float
    floor: float = 1e-300
    """Errors are relative to the result or to this, whichever is larger."""

    def arguments(self, points):
        generator = torch.Generator().manual_seed(0)
        draws = torch.rand(len(self.spreads), points, dtype=torch.float64, generator=generator)
        return [spread(row) for spread, row in zip(self.spreads, draws, strict=True)]


def around_peak(function):
    """An incomplete gamma function, at a point some standard deviations from its mean."""
    return lambda a, deviations: function(a, abs(a + deviations * a**0.5))


def upper_gamma(a, x):
    """By quadrature, since mpmath's own series gives up on large arguments."""
    scale = mp.loggamma(a)
    edges = [x + step * mp.sqrt(a) for step in (0, 1, 4, 10, 30)]
    return mp.quad(
        lambda t: mp.exp((a - 1) * mp.log(t) - t - scale), edges, method="gauss-legendre"
    )


def inverse_normal(p):
    tail = min(p, 1 - p)
    root = mp.findroot(lambda x: mp.log(mp.ncdf(x) / tail), -mp.sqrt(-mp.log(2 * tail)))
    return root if p < 0.5 else -root


def hurwitz(s, q):
    """mpmath's error is absolute, so a small result needs more digits."""
    with mp.extradps(int(s * mp.log10(1 + abs(q)))):
        return mp.zeta(s, q)


def scaled(function, order, sign):
    return lambda x: function(order, x) * mp.exp(sign * abs(x))


REAL = mixed(even(-12, 12), even(0, 3), decades(-30, 30))
POSITIVE = mixed(even(0, 12), decades(-30, 0), decades(0, 2.8))
WAVES = mixed(even(0, 12), decades(-30, 12))
GAMMA = mixed(decades(-8, 2), even(0, 30)), mixed(decades(-8, 2), even(0, 30))
UNIT = mixed(even(0, 1), decades(-300, 0), decades(-20, 0), lambda x: 1 - decades(-15, 0)(x))
DEGREES = even(-1, 1), lambda draws: (100 * draws).floor()
CASES = {
    "lgamma": Case(torch.lgamma, lambda x: mp.loggamma(x).real, (REAL,), 4e-15, floor=1),
    "digamma": Case(torch.digamma, mp.digamma, (REAL,), 4e-15, floor=1),
    "trigamma": Case(partial(torch.polygamma, 1), partial(mp.psi, 1), (REAL,), 4e-15),
    "polygamma 4": Case(partial(torch.polygamma, 4), partial(mp.psi, 4), (REAL,), 1e-13),
    "zeta": Case(special.zeta, hurwitz, (decades(0.001, 1.5), decades(-3, 3)), 1e-14),
    "igamma": Case(torch.igamma, lambda a, x: mp.gammainc(a, 0, x, regularized=True), GAMMA, 3e-13),
    "igammac": Case(torch.igammac, partial(mp.gammainc, regularized=True), GAMMA, 1e-13),
    "igammac, large": Case(
        around_peak(torch.igammac),
        around_peak(upper_gamma),
        (lambda draws: decades(1, 4)(draws).floor() ** 2, lambda draws: (10 * draws).floor() - 5),
        1e-13,
    ),
    "erfcx": Case(
        special.erfcx,
        lambda x: mp.erfc(x) * mp.exp(x * x),
        (mixed(even(-5, 12), decades(-30, 6)),),
        4e-15,
    ),
    "erfinv": Case(torch.erfinv, mp.erfinv, (UNIT,), 2e-15),
    "ndtri": Case(special.ndtri, inverse_normal, (UNIT,), 2e-15),
    "airy_ai": Case(special.airy_ai, mp.airyai, (even(-20, 20),), 1e-13, floor=0.1),
    "airy_ai, right": Case(special.airy_ai, mp.airyai, (even(0, 20),), 5e-14),
    "j0": Case(special.bessel_j0, partial(mp.besselj, 0), (WAVES,), 2e-15, floor=1),
    "j1": Case(special.bessel_j1, partial(mp.besselj, 1), (WAVES,), 2e-15, floor=1),
    "y0": Case(special.bessel_y0, partial(mp.bessely, 0), (WAVES,), 2e-15, floor=1),
    "y1": Case(special.bessel_y1, partial(mp.bessely, 1), (WAVES,), 2e-15, floor=1),
    "i0": Case(special.i0, partial(mp.besseli, 0), (POSITIVE,), 2e-15),
    "i1": Case(special.i1, partial(mp.besseli, 1), (POSITIVE,), 2e-15),
    "i0e": Case(special.i0e, scaled(mp.besseli, 0, -1), (REAL,), 2e-15),
    "i1e": Case(special.i1e, scaled(mp.besseli, 1, -1), (REAL,), 2e-15),
    "k0": Case(special.modified_bessel_k0, partial(mp.besselk, 0), (POSITIVE,), 1e-14),
    "k1": Case(special.modified_bessel_k1, partial(mp.besselk, 1), (POSITIVE,), 1e-14),
    "k0e": Case(special.scaled_modified_bessel_k0, scaled(mp.besselk, 0, 1), (POSITIVE,), 1e-14),
    "k1e": Case(special.scaled_modified_bessel_k1, scaled(mp.besselk, 1, 1), (POSITIVE,), 1e-14),
    "chebyshev_u": Case(
        special.chebyshev_polynomial_u, lambda x, n: mp.chebyu(n, x), DEGREES, 1e-12, floor=1
    ),
    "legendre": Case(
        special.legendre_polynomial_p, lambda x, n: mp.legendre(n, x), DEGREES, 1e-13, floor=1
    ),
}


def largest_errors(points):
    """For each case, Ingot's and eager's."""

    def everything(arguments):
        return {name: case.function(*arguments[name]) for name, case in CASES.items()}

    arguments = {name: case.arguments(points) for name, case in CASES.items()}
    sides = ingot.compile(everything, (arguments,))(arguments), everything(arguments)
    errors = {}
    for name, case in CASES.items():
        with mp.workdps(30):
            rows = torch.stack(arguments[name], 1).tolist()
            exact = [float(mp.re(case.exact(*map(mp.mpf, row)))) for row in rows]
        exact = torch.tensor(exact, dtype=torch.float64)
        size = exact.abs().clamp(min=case.floor)
        errors[name] = [((side[name] - exact).abs() / size).max().item() for side in sides]
    return errors


if __name__ == "__main__":
    for name, (ours, eager) in largest_errors(int(sys.argv[1])).items():
        print(f"{name:16} bound {CASES[name].bound:.0e}  Ingot {ours:.1e}  eager {eager:.1e}")
