"""simd.h, vmath.h and scalar.h against PyTorch and float64, for each compiler and target."""

import itertools
import math
import re
import subprocess

import numpy as np
import pytest
import torch

from tests.csrc.math_targets import HERE, TARGETS, largest_error, stated_bounds, unary_bounds

EXACT = ("floor", "ceil", "trunc", "fmod", "remainder", "floor_divide")
SIZES = [0, 1e-45, 1e-40, 2**-126, 1e-20, 0.1, 0.49999997, 0.5, 1, 1.5, 2.5, 3, 7, 88.7, 88.8, 100]
SIZES += [104, 128, 150, 2**17, 2**23 - 0.5, 2**23 + 1, 2**31, 1e30, 3.4028235e38, math.inf]
SPECIAL = [*SIZES, *(-float(size) for size in SIZES), math.nan]
INTEGERS = [0, 1, -1, 2, -2, 3, -3, 7, -7, 63, 64, 2**32, -(2**40) - 1, 2**63 - 1, -(2**63)]


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    if reason := TARGETS[request.param].missing():
        pytest.skip(reason)
    return TARGETS[request.param]


@pytest.fixture(scope="module")
def driver(target, tmp_path_factory):
    return target.build("math_driver.c", tmp_path_factory.mktemp("math"))


def apply(driver, name, *operands, dtype=None):
    records = torch.stack(operands, dim=1).view(torch.uint8).numpy().tobytes()
    output = subprocess.check_output([*driver, name], input=records)
    return torch.frombuffer(bytearray(output), dtype=dtype or operands[0].dtype)


def assert_identical(actual, expected, name):
    """Equal in value and in the sign of zero. All NaNs count as one."""
    assert actual.shape == expected.shape, name
    same = (actual == expected) & (actual.signbit() == expected.signbit())
    wrong = ~(same | (actual.isnan() & expected.isnan()))
    assert not wrong.any(), f"{name}: {actual[wrong][:5]} instead of {expected[wrong][:5]}"


def pairs(values, dtype):
    return torch.tensor(list(itertools.product(values, values)), dtype=dtype).unbind(1)


def random_floats(count):
    bits = np.random.default_rng(0).integers(0, 2**32, count, dtype=np.uint32)
    return torch.cat([torch.tensor(SPECIAL), torch.from_numpy(bits.view(np.float32))])


@pytest.mark.slow
def test_memory_and_lane_operations(target, tmp_path):
    done = subprocess.run(target.build("math_lanes.c", tmp_path), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "passed\n")


@pytest.mark.slow
def test_errors_are_within_the_stated_bounds(target, driver):
    for name, bound in unary_bounds().items():
        error, where = largest_error(driver, name, 100_003 if target.emulator else 4099)
        assert 0.4 < error <= bound, f"{name}({where})"


@pytest.mark.slow
def test_both_types_are_within_the_stated_bounds_at_special_and_random_values(target, tmp_path):
    command = [*target.build("math_errors.c", tmp_path), "2000" if target.emulator else "50000"]
    rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    bounds = stated_bounds() | dict.fromkeys(EXACT, 0)
    wanted = set(itertools.product(bounds, ("f32", "f64"))) - {("lgamma", "f64")}
    assert {(name, suffix) for name, suffix, *_ in rows} == wanted
    for name, suffix, error, x, y in rows:
        assert min(0.4, bounds[name]) <= float(error) <= bounds[name], f"{name}_{suffix}({x}, {y})"


def test_the_manual_states_the_same_bounds():
    manual = (HERE.parents[1] / "docs" / "numerics.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \|", manual, re.MULTILINE)
    assert {name: float(bound) for name, bound in rows} == stated_bounds()


@pytest.mark.slow
def test_special_values(driver):
    x = torch.tensor(SPECIAL)
    for name, bound in unary_bounds().items():
        actual, exact = apply(driver, name, x), getattr(torch, name)(x.double())
        rounded = exact.float()
        special = ~rounded.isfinite() | (rounded == 0) | (x == 0) | x.isinf()
        assert_identical(actual[special], rounded[special], name)
        ulp = 2 ** (exact.abs().log2().floor().clamp(min=-126) - 23)
        assert ((actual - exact).abs() <= bound * ulp)[~special].all(), name


def test_angles_nearest_to_the_zeros_of_sine_and_cosine(driver):
    x = (torch.arange(1, 90_000, dtype=torch.float64) * (math.pi / 2)).float()
    for name in ("sin", "cos"):
        exact = getattr(torch, name)(x.double())
        ulp = 2 ** (exact.abs().log2().floor() - 23)
        assert ((apply(driver, name, x) - exact).abs() <= stated_bounds()[name] * ulp).all(), name


def test_exact_results(driver):
    exponents = torch.arange(-149.0, 128)
    powers = torch.tensor([2.0 ** int(exponent) for exponent in exponents])
    assert_identical(apply(driver, "exp2", exponents), powers, "exp2")
    assert_identical(apply(driver, "log2", powers), exponents, "log2")
    tens = torch.tensor([10.0**exponent for exponent in range(11)])
    assert_identical(apply(driver, "log10", tens), torch.arange(11.0), "log10")


def test_bounded_functions_reach_their_bounds_and_stay_inside(driver):
    x = torch.linspace(-120, 120, 60_001)
    for name, low in (("tanh", -1), ("erf", -1), ("sigmoid", 0), ("sin", -1), ("cos", -1)):
        y = apply(driver, name, torch.cat([x, x / 10, torch.arange(8) * math.pi / 2]))
        assert (y.min(), y.max()) == (low, 1), name


def test_a_lane_does_not_depend_on_the_others(driver):
    x = torch.cat([random_floats(500), torch.linspace(-9, 9, 1500)])
    order = torch.from_numpy(np.random.default_rng(1).permutation(len(x)))
    for name in unary_bounds():
        assert_identical(apply(driver, name, x[order]), apply(driver, name, x)[order], name)


def test_rounding_and_roots(driver):
    x = torch.cat([random_floats(5000), torch.arange(-20, 20) / 4])
    for name in ("abs", "floor", "ceil", "trunc", "round"):
        assert_identical(apply(driver, name, x), getattr(torch, name)(x), name)
    assert_identical(apply(driver, "sqrt", x), x.double().sqrt().float(), "sqrt")


def test_maximum_minimum_and_copysign(driver):
    a, b = pairs(SPECIAL, torch.float32)
    assert_identical(apply(driver, "copysign", a, b), a.copysign(b), "copysign")
    ordered = ~(a.isnan() | b.isnan())
    for name, expected in (("max", a.maximum(b)), ("min", a.minimum(b))):
        # Either zero may win a tie, as in PyTorch. Adding zero makes them the same.
        assert_identical(apply(driver, name, a, b) + 0.0, expected + 0.0, name)
        assert apply(driver, f"{name}_raw", a, b)[ordered].equal(expected[ordered])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_narrow_floats(driver, name):
    dtype = getattr(torch, name)
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = codes.float()
    for widen in (f"from_{name}", f"load_{name}"):
        assert_identical(apply(driver, widen, codes, dtype=torch.float32), values, widen)
    # Every tie between neighbours, the one at overflow included, and the floats on either side.
    half_step = 2**12 if dtype == torch.float16 else 2**15
    ties = torch.cat([values.view(torch.int32) + half_step, subnormal_ties().view(torch.int32)])
    near = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    x = torch.cat([values, near, random_floats(5000)])
    for narrow in (f"to_{name}", f"store_{name}"):
        assert_identical(apply(driver, narrow, x, dtype=dtype), x.to(dtype), narrow)
    assert_identical(apply(driver, f"round_{name}", x), x.to(dtype).float(), name)


def subnormal_ties():
    return (torch.arange(-1024, 1024) + 0.5) * 2**-24


@pytest.mark.parametrize("name", ["float32", "float64"])
def test_float_division(driver, name):
    a, b = pairs(SPECIAL, getattr(torch, name))
    # Spaced operands get PyTorch's scalar loop. Its vector fmod is NaN where a / b overflows.
    assert not a.is_contiguous()
    for function in ("floor_divide", "remainder"):
        expected = getattr(torch, function)(a, b)
        assert_identical(apply(driver, f"{function}_{name}", a, b), expected, function)


def test_integer_division(driver):
    a, b = pairs(INTEGERS, torch.int64)
    overflows = (a == -(2**63)) & (b == -1)
    defined = (b != 0) & ~overflows
    functions = {
        "floor_divide_int64": (torch.floor_divide, -(2**63)),
        "trunc_divide_int64": (lambda a, b: torch.div(a, b, rounding_mode="trunc"), -(2**63)),
        "remainder_int64": (torch.remainder, 0),
        "fmod_int64": (torch.fmod, 0),
    }
    for name, (function, wrapped) in functions.items():
        assert apply(driver, name, a[defined], b[defined]).equal(function(a[defined], b[defined]))
        assert apply(driver, name, a[overflows], b[overflows]).tolist() == [wrapped]
    assert apply(driver, "floor_div", a[b > 0], b[b > 0]).equal(a[b > 0] // b[b > 0])


def test_other_integer_operations(driver):
    a, b = pairs(INTEGERS, torch.int64)
    assert apply(driver, "power_int64", a, b).equal(a.pow(b))
    assert apply(driver, "smaller", a, b).equal(a.minimum(b))
    assert apply(driver, "larger", a, b).equal(a.maximum(b))
    floats = [*SPECIAL, 2.0**63, -(2.0**63), 2.0**63 - 1024, 1024 - 2.0**63]
    expected = [int(x) if abs(x) < 2**63 else -(2**63) for x in floats]
    x = torch.tensor(floats, dtype=torch.float64)
    assert apply(driver, "to_int64", x, dtype=torch.int64).tolist() == expected
