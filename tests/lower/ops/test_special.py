"""Special functions: their accuracy, and their poles, domains and dtypes as eager has them."""

import math

import pytest
import torch
from torch import special

import ingot
from tests.csrc.special_errors import CASES, largest_errors
from tests.helpers.support import assert_matches_eager, assert_same

UNARY = """
    gammaln digamma erfinv erfcx ndtr ndtri log_ndtr i0 i0e i1 i1e bessel_j0 bessel_j1 bessel_y0
    bessel_y1 modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0 airy_ai
"""
POLYNOMIALS = [name for name in special.__all__ if "_polynomial_" in name]
EDGES = [0.0, -0.0, 1, -1, 2, -3, 0.5, -0.75, 1e-30, 4, 8, -8.25, 30, math.inf, -math.inf, math.nan]


def assert_compiled_matches_eager(functions, *inputs, **tolerances):
    """The interpreter has no special functions."""

    def everything(*given):
        return {name: function(*given) for name, function in functions.items()}

    assert_same(ingot.compile(everything, inputs)(*inputs), everything(*inputs), **tolerances)


def named(names):
    return {name: getattr(special, name) for name in names}


@pytest.mark.slow
def test_errors_stay_within_the_documented_bounds():
    errors = {name: ours for name, (ours, _) in largest_errors(24).items()}
    assert not {name: error for name, error in errors.items() if not error <= CASES[name].bound}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_of_one_argument_at_their_edges(dtype):
    functions = named(UNARY.split())
    functions["polygamma"] = lambda x: [x.clamp(max=1e9).polygamma(n) for n in (0, 2, 3)]
    functions["multigammaln"] = lambda x: special.multigammaln(x.abs() + 2, 3)
    # Eager's Bessel functions have only float32's accuracy, in either dtype.
    assert_compiled_matches_eager(functions, torch.tensor(EDGES, dtype=dtype), rtol=2e-6, atol=2e-6)


def test_functions_of_two_arguments_at_their_edges():
    edges = torch.tensor([x for x in EDGES if not math.isnan(x)], dtype=torch.float64)
    functions = named(["gammainc", "gammaincc"])
    functions["zeta"] = lambda s, q: special.zeta(s.clamp(max=50), q.clamp(max=1e9))
    assert_compiled_matches_eager(functions, edges[:, None], edges)


def test_the_documented_departures_from_eager():
    def departures(number, infinite, nan):
        limits = infinite.polygamma(2), special.zeta(3, infinite)
        return torch.stack([*limits, torch.igamma(infinite, nan), torch.igammac(nan, 0 * number)])

    inputs = tuple(torch.tensor([-7, math.inf, math.nan]))
    expected = torch.tensor([0, 0, math.nan, math.nan])
    assert_same(ingot.compile(departures, inputs)(*inputs), expected)


def test_trigamma_is_finite_at_negative_poles_as_in_eager():
    for dtype in (torch.float32, torch.float64):
        poles = torch.tensor([-1, -2, -7, -0.0, -math.inf], dtype=dtype)
        assert_compiled_matches_eager({"trigamma": lambda x: x.polygamma(1)}, poles)


def test_polynomials_of_any_degree():
    x = torch.tensor([0, 1, -1, 0.3, -0.9, 0.999, 1.5, -2], dtype=torch.float64)
    degrees = torch.tensor([-2, -0.5, 0, 1, 2, 3.7, 12, 64, 65, 101, math.nan], dtype=x.dtype)
    functions = named(POLYNOMIALS)
    functions["number for x"] = lambda _, n: special.legendre_polynomial_p(0.25, n)
    functions["number for n"] = lambda x, _: special.chebyshev_polynomial_t(x, 5)
    functions["too high"] = lambda x, _: special.hermite_polynomial_he(x, 600)
    assert_compiled_matches_eager(functions, x[:, None], degrees)


def test_divisors_and_the_parts_of_floats():
    def everything(integers, floats):
        divisors = [[f(x[:, None], x) for f in (torch.gcd, torch.lcm)] for x in integers]
        return divisors, [list(torch.frexp(x)) for x in floats]

    whole = torch.tensor([0, 1, -1, 12, -18, 35, 127, -127, 30030])
    integers = [whole.to(dtype) for dtype in (torch.int64, torch.int16, torch.int8, torch.uint8)]
    numbers = torch.tensor([*EDGES, 1e-42, 5e-324], dtype=torch.float64)
    floats = [numbers.to(dtype) for dtype in (torch.float64, torch.float32, torch.bfloat16)]
    assert_matches_eager(everything, (integers, floats), rtol=0, atol=0)
