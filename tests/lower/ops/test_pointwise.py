"""Pointwise operators, activations, casts and factories against eager."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.helpers.support import assert_matches_eager

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [torch.float32, torch.float64, *HALVES]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
SPECIAL = [0.0, -0.0, 0.3, -0.7, 1.0, -1.0, 2.5, -3.5, 9.0, 25.0, math.inf, -math.inf, math.nan]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def values(dtype):
    if dtype.is_floating_point:
        return torch.tensor(SPECIAL, dtype=dtype)
    return torch.tensor([0, 1, -1, 2, -3, 7, 100, -128, 127]).to(dtype)


def named(text, namespace=torch):
    return [getattr(namespace, name) for name in text.split()]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.uint8], ids=str)
def test_unary_functions(dtype):
    functions = named(
        "neg abs sign sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p tanh sigmoid"
        " erf erfc sin cos tan asin acos atan sinh cosh asinh acosh atanh floor ceil trunc round"
        " isnan isinf isfinite signbit logical_not nan_to_num relu"
    )
    assert_matches_eager(lambda x: [f(x) for f in functions], (values(dtype),))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.int64], ids=str)
def test_binary_functions(dtype):
    functions = named("add sub mul div maximum minimum fmax fmin copysign atan2 logical_xor")
    divisions = named("floor_divide remainder fmod")

    def f(x, y, divisor):
        results = [function(x, y) for function in functions + COMPARISONS]
        results += [function(x, divisor) for function in divisions]
        results += [torch.div(x, divisor, rounding_mode=mode) for mode in ("floor", "trunc", None)]
        results += [torch.add(x, y, alpha=2), torch.sub(x, y, alpha=-4), 2 - x, 5 % divisor]
        return [*results, x.clamp(y, divisor[:1]), x.clamp(-1, 2), torch.where(x > y, x, 3)]

    x = values(dtype)
    assert_matches_eager(f, (x[:, None], x.clone(), torch.tensor([2, -3, 7]).to(dtype)))


def test_promotion_of_tensors_of_any_rank_and_numbers():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.float64]
    vectors = [torch.tensor([0, 1.3, 44, 100.5]).to(t) for t in dtypes]
    singles = [torch.tensor(1.3 if t.is_floating_point else 300).to(t) for t in dtypes]

    def f(vectors, singles):
        numbers = [True, 3, 1.3]
        pairs = [
            *itertools.combinations(vectors, 2),
            *itertools.product(vectors, singles + numbers),
            *itertools.product(singles[::2], numbers),
        ]
        return [function(*pair) for pair in pairs for function in (operator.add, operator.lt)]

    assert_matches_eager(f, (vectors, singles))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_floats_round_as_eager_does(dtype):
    def f(x, y, single):
        return [
            *(function(x, 0.3) for function in named("add mul div floor_divide remainder fmod")),
            *(function(x, 0.3) for function in COMPARISONS),
            *(torch.div(x, by, rounding_mode="trunc") for by in (0.3, y)),
            x * single,
            x + single,
            x * y + y,
            x.clamp(max=0.3),
            F.leaky_relu(x, 0.3),
        ]

    x = torch.cat([torch.tensor([0.3]), torch.randn(200) * 30]).to(dtype)
    inputs = x, (torch.rand(201) + 0.1).to(dtype), torch.tensor(0.3)
    assert_matches_eager(f, inputs, rtol=0, atol=0)


def test_bool_arithmetic():
    functions = named("add mul maximum minimum logical_and logical_or bitwise_xor") + COMPARISONS

    def f(p, q):
        return [*(function(p, q) for function in functions), ~p, p.sign(), p * 2, p & True]

    flags = torch.tensor([False, True])
    assert_matches_eager(f, (flags[:, None], flags.clone()))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_bit_operations(dtype):
    def f(x, n):
        return [x & n, x | 5, x ^ n, ~x, x << n, x >> n, x << 2, 1 << n, x**n, x**3, 2**n]

    assert_matches_eager(f, (values(dtype)[:, None], torch.tensor([0, 1, 3, 7], dtype=dtype)))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_wide_unsigned_integers(dtype):
    def f(x, y):
        return [x * y, x & y, x ^ y, x == y, x.float(), x.long(), torch.cat([x, y])]

    assert_matches_eager(f, (values(dtype), values(dtype).long().flip(0).to(dtype)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_powers(dtype):
    exponents = [0, 1, 2, 3, 4, 5.0, -1, -2, -3, 0.5, -0.5, 1.5, 11]
    assert_matches_eager(lambda x: [*(x**n for n in exponents), 2**x, x**x], (values(dtype),))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations(dtype):
    functions = named(
        "relu6 hardtanh leaky_relu elu selu celu gelu silu mish softplus logsigmoid hardsigmoid"
        " hardswish glu",
        F,
    )

    def f(x, slopes):
        return [
            *(function(x) for function in functions),
            F.gelu(x, approximate="tanh"),
            F.elu(x, 0.5),
            F.celu(x, 2.0),
            F.softplus(x, 2, 3),
            F.threshold(x, 0.5, -2),
            F.prelu(x, slopes),
            F.prelu(x, slopes[:1]),
            x.lerp(x * 2, 0.25),
            x.lerp(x * 2, x),
            x.addcmul(x, x, value=0.5),
            x.addcdiv(x, x.abs() + 1, value=2),
            x.masked_fill(x > 0, -math.inf),
            x.masked_fill(x > 0, slopes[0]),
        ]

    x = torch.cat([torch.randn(20) * 3, torch.tensor([0, math.nan, 40, -40])]).reshape(2, 3, 4)
    assert_matches_eager(f, (x.to(dtype), torch.rand(3).to(dtype)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rounding_to_decimals(dtype):
    x = (torch.randn(50) * 20).to(dtype)
    assert_matches_eager(lambda x: [x.round(decimals=n) for n in (-1, 0, 2)], (x,))


def test_ldexp():
    def f(x, n):
        pairs = itertools.product([torch.int64, *FLOATS], [torch.int32, *FLOATS])
        return [torch.ldexp(x.to(left), n.to(right)) for left, right in pairs]

    x = torch.tensor([0, 1e-3, -3, 1000], dtype=torch.float64)
    assert_matches_eager(
        f, (x[:, None].repeat(1, 7), torch.tensor([0, 3, -5, 20, 130, 1030, -9000]))
    )


@pytest.mark.slow
def test_casts_and_copies():
    dtypes = [torch.bool, *INTEGERS, *FLOATS]

    def f(x, rows):
        casts = [x.to(source).to(target) for source in dtypes for target in dtypes]
        return [*casts, rows.clone().copy_(x), rows.clone().fill_(x[1]), rows.clone().zero_()]

    assert_matches_eager(f, (torch.tensor([0, 1.7, 99.9]), torch.ones(2, 3, dtype=torch.int32)))


def test_factories():
    def f(x):
        return [
            torch.arange(5),
            torch.arange(9, -3, -4, dtype=torch.int8),
            torch.arange(0.1, 2, 0.3),
            torch.arange(3, 300, 7, dtype=torch.bfloat16),
            *(torch.linspace(-1, 2.5, n) for n in (0, 1, 2, 7)),
            torch.linspace(0, 10, 4, dtype=torch.int64),
            torch.linspace(x[0, 0], x[0, 1], 5),
            torch.eye(3),
            torch.eye(2, 4, dtype=torch.bool),
            torch.full((2, 3), 7),
            torch.full_like(x, 0.1, dtype=torch.float16),
            x.new_full((2,), -1.5),
            x.new_ones(()),
            torch.zeros_like(x),
            torch.scalar_tensor(2),
            *(triangle(x, n) for triangle in (torch.tril, torch.triu) for n in (-1, 0, 2)),
        ]

    assert_matches_eager(f, (torch.randn(3, 4),))


def test_dynamic_sizes_as_numbers():
    def f(x):
        n = x.shape[0]
        return [
            x + n,
            x / n,
            x * (1 / n),
            x > n - 3,
            x**n,
            x.clamp(max=n / 4),
            torch.arange(n),
            torch.arange(2, 3 * n, 3),
            torch.full((n,), n),
            torch.eye(n),
            torch.ones(n, n).triu(1),
        ]

    others = [(torch.randn(n),) for n in (1, 7)]
    assert_matches_eager(
        f, (torch.randn(4),), dynamic_shapes=[{0: Dim.DYNAMIC}], other_inputs=others
    )


def test_rounding_to_more_decimals_than_a_float_holds():
    assert_matches_eager(lambda x: [x.round(decimals=n) for n in (400, -400)], (torch.ones(2),))
