"""Rarer operators, in the ways that op_db's samples do not call them."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.helpers.support import assert_matches_eager, assert_rejects, backends, import_source

EXACT = {"rtol": 0, "atol": 0}
FIRST_AXIS = {0: Dim.DYNAMIC}


def test_views_as_another_dtype():
    dtypes = [torch.uint8, torch.bfloat16, torch.int16, torch.float32, torch.int64]

    def f(tensors, flags):
        views = [x.view(dtype) for x, dtype in itertools.product(tensors, dtypes)]
        return views, flags.view(torch.int32), tensors[3].sum().view(torch.int32) >> 31

    def inputs(rows):
        data = torch.randint(256, (rows, 16), dtype=torch.uint8)
        return [data.clone().view(dtype) for dtype in dtypes], data > 127

    torch.manual_seed(0)
    shapes = [FIRST_AXIS] * len(dtypes), FIRST_AXIS
    assert_matches_eager(f, inputs(3), dynamic_shapes=shapes, other_inputs=[inputs(5)], **EXACT)


def test_nextafter_and_angle():
    def f(tensors):
        return [(torch.nextafter(x[:, None], x), x.angle()) for x in tensors]

    values = [0.0, -0.0, 1.0, -2.0, 65504.0, 6e-8, -1e-40, math.inf, -math.inf, math.nan]
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    assert_matches_eager(f, ([torch.tensor(values, dtype=x) for x in dtypes],), **EXACT)


def test_windows():
    windows = [getattr(torch, f"{x}_window") for x in ("hann", "hamming", "blackman", "bartlett")]

    def f():
        cases = itertools.product([*windows, torch.kaiser_window], (0, 1, 2, 9), (True, False))
        results = [window(length, periodic) for window, length, periodic in cases]
        results += [window(400, dtype=torch.float64) for window in windows]
        return results, torch.hamming_window(8, True, 0.6, 0.3), torch.kaiser_window(8, False, 3.0)

    assert_matches_eager(f, ())


def test_nonzero_static_with_dynamic_sizes():
    def f(x):
        return [torch.nonzero_static(x, size=size, fill_value=-7) for size in (3, x.numel())]

    assert_matches_eager(
        f,
        (torch.randn(4, 3).relu(),),
        dynamic_shapes=[FIRST_AXIS],
        other_inputs=[(torch.zeros(2, 3),), (torch.full((7, 3), math.nan),)],
    )


def test_repeats_from_a_tensor_must_give_the_promised_size():
    def f(x, repeats):
        return x.repeat_interleave(repeats, 0, output_size=6)

    x, good = torch.randn(4, 2), torch.tensor([0, 4, 2, 0])
    assert_matches_eager(f, (x, good), other_inputs=[(x, torch.tensor([1, 0, 0, 5]))])
    for bad in ([1, 1, 1, 1], [9, 0, 0, 0], [7, -1, 0, 0]):
        assert_rejects(f, (x, good), (x, torch.tensor(bad)))


def test_resizing_keeps_the_order_of_memory():
    def f(x):
        return (x.t() * 2).resize_as_(x[:2]), (x.t() * 2).resize_as_(x.t())

    assert_matches_eager(f, (torch.randn(3, 4),))


def test_fake_quantization():
    def f(x, scales, zeros):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
            torch.fake_quantize_per_channel_affine(x.nan_to_num(0, 9, -9), scales, zeros, 0, -8, 7),
        )

    x = torch.cat([torch.arange(-20, 37) * 0.05, torch.tensor([math.inf, -math.inf, math.nan])])
    scales, zeros = torch.tensor([0.1, 0.3, 0.02]), torch.tensor([0, -3, 5], dtype=torch.int32)
    assert_matches_eager(f, (x.reshape(3, 20), scales, zeros), **EXACT)


def test_a_long_cumulative_sum_does_not_drift():
    assert_matches_eager(lambda x: x.cumsum(0), (torch.full((100_000,), 0.1),))


def test_products_of_int8_accumulate_in_int32():
    left, right = (torch.randint(-128, 128, x, dtype=torch.int8) for x in ((17, 32), (32, 8)))
    assert_matches_eager(lambda x, y: torch._int_mm(x, y), (left, right))


def test_rrelu_in_training_draws_its_slopes():
    x = torch.tensor([-1.0, 2.0]).repeat(2000, 1)
    for model in backends(import_source(lambda x: F.rrelu(x, 0.2, 0.4, True), (x,))).values():
        slopes, kept = -model(x)[:, 0], model(x)[:, 1]
        assert kept.eq(2).all()
        assert 0.2 <= slopes.min() < 0.21 and 0.39 < slopes.max() <= 0.4
        assert slopes.mean() == pytest.approx(0.3, abs=0.01)
