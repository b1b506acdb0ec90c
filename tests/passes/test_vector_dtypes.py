"""Vector loops over every dtype: arithmetic that wraps, casts, strides, reductions and scans."""

import math

import pytest
import torch
from torch.export import Dim

from tests.helpers.sweeps import sampled
from tests.helpers.threads import EXACT, OnAnyThreads, noise

INTEGERS = [torch.int8, torch.int64, torch.uint8, torch.int32, torch.int16]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def limits(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = [low, low + 1, -65, -3, -1, 0, 1, 2, 7, 8, 15, 16, 31, 32, 63, 64, high // 2 + 1, high]
    return torch.tensor([x for x in values if x >= low] + [high - 1], dtype=dtype)


def casts(x):
    return {str(dtype): x.to(dtype) for dtype in (*INTEGERS, *UNSIGNED, *FLOATS, torch.bool)}


@pytest.mark.parametrize("dtype", sampled(INTEGERS, 2), ids=str)
def test_integers_wrap_before_they_are_used_again(dtype):
    def compute(a, b):
        return {
            "add": (a + b) >> 1,
            "sub": a - b < b,
            "mul": (a * b).double(),
            "neg": (-a).long(),
            "abs": a.abs().long(),
            "not": (~a).long(),
            "left": (a << b).long(),
            "right": a >> b,
            "extremes": torch.where(a > b, a.minimum(b + 1), a.maximum(b - 1)),
            "divided": torch.stack([a // 7, a % 7, a // 8], 1),
            "strided": a[:300:2] + a[:450:3].flip(0) + b[:150],
            "sum": a.sum(dtype=dtype).long(),
            "product": (a | 1).prod(dtype=dtype).long(),
            "largest": (a - b).argmax(),
            "cumsum": a.cumsum(0, dtype=dtype).long(),
            "cumprod": (a | 1).cumprod(0, dtype=dtype),
            "cummin": (a - b).cummin(0).indices,
            "count": (a > b).cumsum(0),
            **casts(a + b),
        }

    values = limits(dtype)
    a, b = torch.cartesian_prod(values, values).repeat(3, 1).T.contiguous()
    OnAnyThreads(compute, (a, b)).assert_matches_eager(**EXACT)


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_large_unsigned_integers_do_not_turn_negative(dtype):
    OnAnyThreads(casts, (limits(dtype).repeat(3),)).assert_matches_eager(**EXACT)


@pytest.mark.parametrize("dtype", sampled(FLOATS, 2), ids=str)
def test_scans_of_any_length(dtype):
    def scan(x):
        return {
            "cumsum": x.cumsum(1),
            "down": x.cumsum(0),
            "backward": x.flip(1).cumsum(1).flip(1),
            "cummax": x.cummax(1).values,
            "cummin": x.cummin(1).indices,
        }

    def rows(length):
        """Sums of small integers are exact in any order."""
        x = noise(6, length).mul(2).round().to(dtype)
        x[3, length // 2], x[4, : length // 2] = math.nan, -math.inf
        x[5, 0], x[5, -1] = math.inf, -math.inf
        return (x,)

    model = OnAnyThreads(scan, rows(40), [{1: Dim("length", max=20_000)}])
    model.assert_matches_eager(*map(rows, (2, 7, 8, 9, 16, 17, 33, 19_001)), **EXACT)


def test_float64_scans_keep_their_order():
    """Regrouped, a sum of probabilities might fall, and a product after a zero be NaN."""
    x = noise(3, 500).exp() * (noise(3, 500, seed=1) > 0)
    x[2, 0], x[2, 1:] = 0, 1e200
    model = OnAnyThreads(lambda x: {"sum": x.cumsum(1), "product": x.cumprod(1)}, (x,))
    model.assert_matches_eager(**EXACT)


def test_float64_functions_at_special_values():
    unary = "exp expm1 log log10 log1p sigmoid tanh sinh acosh atanh sin tan asin atan erf erfc"
    binary = "atan2 hypot pow fmod remainder floor_divide copysign maximum"

    def compute(a, b):
        return {
            **{name: getattr(torch, name)(a) for name in unary.split()},
            **{name: getattr(torch, name)(a, b) for name in binary.split()},
            "constants": a * 0.1,
        }

    sizes = torch.tensor([0, 1e-30, 0.5, 1, 2, 3, 7.3, 700, 1e30, math.inf], dtype=torch.float64)
    values = torch.cat([sizes, -sizes, torch.tensor([math.nan])])
    a, b = torch.cartesian_prod(values, values).T.contiguous()
    OnAnyThreads(compute, (a, b)).assert_matches_eager(rtol=2e-15, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16], ids=str)
@pytest.mark.parametrize("width", [37, 131])
def test_interleaved_channels_and_products_that_may_fit_16_bits(dtype, width):
    def compute(pixels, pairs):
        red, green, blue = pixels.int().unbind(-1)
        grey = (77 * red + 150 * green + 29 * blue) >> 8
        return {
            "edges": (grey[:, 2:] - grey[:, :-2]).abs().clamp(max=255).to(torch.uint8),
            "both negative": (red - 300) * (blue - 7),
            "one negative": (green & 0x7FFF) * -32768,
            "too large": (red + 32600) * green.clamp(min=0),
            "wrapped": (pixels[..., 0] * 3).int() * (pixels[..., 2] >> 1).int(),
            "pairs": pairs[::2].int() * pairs[1::2].int(),
            "apart": pairs[:-3:2] + pairs[3::2],
        }

    values = limits(dtype)
    picks = noise(3 * width * 3).argsort() % len(values)
    inputs = values[picks].reshape(3, width, 3), values[picks[: 2 * width]]
    OnAnyThreads(compute, inputs).assert_matches_eager(**EXACT)
