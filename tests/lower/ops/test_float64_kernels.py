"""Products, convolutions and attention in float64, where no step may pass through float32."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import ingot
from ingot.ir.hot import RECORDS, Option
from tests.helpers.threads import TOLERANCES, OnAnyThreads, noise

TIGHT = TOLERANCES[torch.float64]


def test_products_of_any_size():
    weight, bias = noise(41, 37), noise(41)

    def multiply(x, y):
        return {
            "layer": functional.linear(x, weight, bias).clamp(-0.1, 0.3),
            "transposed": x @ y.mT,
            "one row": x[:, :1] @ y.mT,
            "shared": x.flip(1) @ y[0].T,
        }

    def inputs(rows, columns):
        return noise(3, rows, 37), noise(3, columns, 37, seed=1)

    shapes = [{1: Dim("rows", max=300)}, {1: Dim("columns", max=300)}]
    model = OnAnyThreads(multiply, inputs(5, 7), shapes)
    model.assert_matches_eager(inputs(2, 2), inputs(33, 8), inputs(131, 257), **TIGHT)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_tall_products_count_every_term_once(dtype):
    def multiply(x, y):
        return {"thin": x.mT @ y, "vector": x[0].T @ y[0, :, 0], "whole": y[0, 5:].T @ y[1, 5:]}

    # Sums of small integers are exact in any order.
    x, y = (noise(2, 16 * 2048 + 5, width).mul(3).round().to(dtype) for width in (3, 7))
    OnAnyThreads(multiply, (x, y)).assert_matches_eager(rtol=0, atol=0)


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = {
            "square": nn.Conv2d(16, 19, 3, padding=1),
            "sparse": nn.Conv2d(16, 6, (2, 5), stride=(2, 3), dilation=(2, 1), groups=2),
            "depthwise": nn.Conv2d(16, 16, 5, stride=2, padding=2, groups=16),
            "normalized": nn.Sequential(nn.Conv2d(16, 9, 1), nn.BatchNorm2d(9), nn.ReLU()),
        }
        self.layers = nn.ModuleDict(layers).double().eval()
        for parameter in self.parameters():
            parameter.data = noise(*parameter.shape) / 4

    def forward(self, x):
        return {name: layer(x) for name, layer in self.layers.items()}


@pytest.mark.slow
def test_convolutions():
    OnAnyThreads(Convolutions(), (noise(2, 16, 23, 37),)).assert_matches_eager(**TIGHT)


def test_attention():
    def attend(query, key, value, bias):
        attention = functional.scaled_dot_product_attention
        return {
            "causal": attention(query, key, value, is_causal=True),
            "biased": attention(query, key, value, bias, scale=0.1),
            "masked": attention(query, key[:, :1], value[:, :1], bias > 0, enable_gqa=True),
        }

    def inputs(queries, keys):
        bias = noise(queries, keys)
        bias[0], bias[1], bias[:, 1] = -math.inf, -1e300, -math.inf
        return noise(1, 2, queries, 11), noise(1, 2, keys, 11, seed=1), noise(1, 2, keys, 9), bias

    queries, keys = Dim("queries", max=200), Dim("keys", max=600)
    shapes = [{2: queries}, {2: keys}, {2: keys}, {0: queries, 1: keys}]
    model = OnAnyThreads(attend, inputs(5, 7), shapes)
    model.assert_matches_eager(inputs(2, 77), inputs(130, 517), **TIGHT)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e3), (torch.float64, 1e9)])
def test_distances_do_not_cancel_for_points_far_from_the_origin(dtype, offset):
    corner = offset * (torch.arange(30) % 3 - 1)
    x, y = (noise(2, count, 30, dtype=dtype) + corner for count in (40, 27))
    y[:, :5] = x[:, :5]
    # By default eager takes a product too, and it has no digit left here.
    expected = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
    model = OnAnyThreads(lambda x, y: {"distances": torch.cdist(x, y)}, (x, y))
    for _, result in model.results((x, y)):
        torch.testing.assert_close(result["distances"], expected)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)]
)
def test_distances_keep_their_digits_within_tight_clusters(dtype):
    def clouds(rows, columns, depth):
        centers = 100 * noise(3, depth, dtype=dtype)
        x, y = (
            centers[torch.arange(n) % 3] + 1e-3 * noise(n, depth, dtype=dtype)
            for n in (rows, columns)
        )
        y[0], y[1, 0], x[-1, 0] = x[0], torch.nan, torch.inf
        return x, y

    shapes = [{0: Dim(name, min=2), 1: Dim("depth", min=2)} for name in ("rows", "columns")]
    model = OnAnyThreads(lambda x, y: {"distances": torch.cdist(x, y)}, clouds(30, 40, 33), shapes)
    for x, y in (clouds(400, 70, 150), clouds(5, 2100, 3)):
        expected = (x[:, None].double() - y).norm(dim=-1).to(dtype)
        for _, result in model.results((x, y)):
            rtol = 16 * torch.finfo(dtype).eps
            torch.testing.assert_close(
                result["distances"], expected, rtol=rtol, atol=0, equal_nan=True
            )


def test_attention_links_beside_a_product_of_the_other_dtype():
    layer = torch.nn.Linear(32, 32).double()

    def both(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x), layer(x.double())

    x = torch.randn(1, 2, 40, 32)
    torch.testing.assert_close(ingot.compile(both, (x,))(x), both(x))


@pytest.mark.parametrize("name", RECORDS)
def test_the_microkernel_comes_with_the_epilogue_that_another_dtype_switches_on(name):
    files = {x.removeprefix("f64_") for x in RECORDS[name].files({*Option})}
    assert "simple_epilogue" in files or "microkernel" not in files
