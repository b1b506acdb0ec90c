"""Pooling, interpolation and convolution against eager."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from ingot.ir.hot import Conv, Depthwise, HotOp
from tests.helpers.support import assert_matches_eager
from tests.helpers.sweeps import sampled

SPATIAL = {1: (9,), 2: (6, 7), 3: (4, 5, 4)}
RANKS = [1, 2, pytest.param(3, marks=pytest.mark.sweep)]
FLOATS = [torch.float32, torch.float64]


def image(rank, dtype=torch.float32):
    return torch.randn(2, 4, *SPATIAL[rank], dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("rank", RANKS)
def test_pooling(rank):
    maximum, average = (getattr(F, f"{kind}_pool{rank}d") for kind in ("max", "avg"))
    windows = [(2, None, 0), (3, 2, 1), (2, 3, 1), (3, 1, 0)]

    def f(x, holes):
        results = [maximum(x[0], 2, 1, 1, dilation=2), average(x[0], 2)]
        for window, ceil_mode in itertools.product(windows, (False, True)):
            results += maximum(holes, *window, ceil_mode=ceil_mode, return_indices=True)
            results += [maximum(x, *window, ceil_mode=ceil_mode)]
            results += [average(x, *window, ceil_mode, counts) for counts in (False, True)]
        return results

    choices = torch.tensor([0, 1, 1, -math.inf, -math.inf, -math.inf, math.nan])
    assert_matches_eager(f, (image(rank), choices[torch.randint(7, image(rank).shape)]))


@pytest.mark.slow
@pytest.mark.parametrize("rank", RANKS)
def test_adaptive_pooling(rank):
    maximum, average = (getattr(F, f"adaptive_{kind}_pool{rank}d") for kind in ("max", "avg"))

    def f(x):
        counts = (1, 2, 3, 5, 11)
        return [(average(x, n), *maximum(x.round(), n, return_indices=True)) for n in counts]

    assert_matches_eager(f, (image(rank),))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16], ids=str)
def test_pooling_of_other_dtypes(dtype):
    def f(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 2, divisor_override=3),
        )

    assert_matches_eager(f, ((image(2) * 9).to(dtype),))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sampled(FLOATS, 2), ids=str)
@pytest.mark.parametrize("rank", RANKS)
def test_interpolation(rank, dtype):
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    modes = [{"mode": "nearest"}, {"mode": "nearest-exact"}, {"mode": linear}]
    modes += [{"mode": linear, "align_corners": True}]
    targets = [{"size": n} for n in (1, 13)] + [{"scale_factor": k} for k in (0.6, 1.1, 2, 2.1, 3)]

    def f(x):
        return [F.interpolate(x, **mode, **target) for mode in modes for target in targets]

    assert_matches_eager(f, (image(rank, dtype),))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_nearest_interpolation_of_a_large_image_whose_size_hardly_changes(layout):
    def f(x):
        return [F.interpolate(x, scale_factor=k) for k in (1.006, (1.1, 2.003))]

    assert_matches_eager(f, (torch.randn(1, 4, 5, 150).contiguous(memory_format=layout),))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", sampled(FLOATS, 2), ids=str)
@pytest.mark.parametrize("rank", RANKS)
def test_convolution(rank, dtype):
    convolve = getattr(F, f"conv{rank}d")

    def f(x, weight, bias):
        point = weight[(..., *[slice(1)] * rank)]
        return [
            convolve(x, weight, bias),
            convolve(x[0], weight, bias, 2, 1),
            convolve(x, weight, None, 1, "same", 3),
            convolve(x, weight, None, 1, "valid"),
            convolve(x, weight[:, :2], bias, 1, 2, 2, groups=2),
            convolve(x, weight[:4, :1], None, 2, 1, groups=4),
            convolve(x, weight[:, :1], bias, groups=4),
            convolve(x[:, :1], weight[:, :1], bias),
            convolve(x, point, bias, 2),
            convolve(x, point[:, :1], bias, 1, 1, groups=4),
        ]

    weight = torch.randn(8, 4, *(2, 3, 2)[:rank], dtype=dtype) / 4
    assert_matches_eager(f, (image(rank, dtype), weight, torch.randn(8, dtype=dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sampled(FLOATS, 2), ids=str)
@pytest.mark.parametrize("rank", RANKS)
def test_transposed_convolution(rank, dtype):
    convolve = getattr(F, f"conv_transpose{rank}d")
    # The stride, the padding, the output's padding, the groups and the dilation.
    settings = [(1, 0, 0, 1, 1), (1, 1, 1, 2, 2), (1, 2, 0, 1, 1), (2, 0, 0, 1, 1)]
    settings += [(2, 1, 1, 2, 1), (4, 0, 3, 4, 1), (2, 1, 0, 1, 2), (3, 2, 1, 1, 2)]

    def f(x, weight, bias):
        return [convolve(x, weight, bias.repeat(row[3]), *row) for row in settings]

    weight = torch.randn(4, 3, *(3, 2, 3)[:rank], dtype=dtype) / 4
    assert_matches_eager(f, (image(rank, dtype), weight, torch.randn(3, dtype=dtype)))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16], ids=str)
def test_convolution_of_other_dtypes(dtype):
    def f(x, weight):
        return F.conv2d(x, weight, padding=1), F.conv2d(x, weight[:, :1], groups=4)

    inputs = (torch.randint(-2, 3, shape).to(dtype) for shape in ((1, 4, 5, 5), (4, 4, 3, 3)))
    assert_matches_eager(f, tuple(inputs))


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (nn.Conv2d(4, 6, 3, groups=2), Conv),
        (nn.Conv2d(4, 8, 3, groups=4), Depthwise),
        (nn.ConvTranspose2d(4, 6, 3), Conv),
    ],
)
def test_convolutions_reach_their_kernels(layer, kernel):
    (entry,) = assert_matches_eager(layer, (image(2),)).entries
    assert [type(x.op) for x in entry.graph.nodes if isinstance(x.op, HotOp)] == [kernel]


@pytest.mark.slow
def test_dynamic_sizes():
    def f(x, weight):
        return [
            F.conv2d(x, weight, None, 2, 1),
            F.conv2d(x, weight[:, :1], None, 1, "same", groups=2),
            F.conv_transpose2d(x, weight, None, 2, 1),
            F.max_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, 3),
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, scale_factor=1.5),
            F.interpolate(x, size=(5, 6), mode="bilinear"),
        ]

    weight = torch.randn(2, 2, 3, 3) / 4
    shapes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, None]
    others = [(torch.randn(shape), weight) for shape in ((1, 2, 5, 6), (3, 2, 12, 7))]
    assert_matches_eager(
        f, (torch.randn(2, 2, 8, 9), weight), dynamic_shapes=shapes, other_inputs=others
    )
