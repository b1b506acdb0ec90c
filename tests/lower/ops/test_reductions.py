"""Reductions, scans, softmax and normalization against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.helpers.support import assert_matches_eager, assert_rejects

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float64, torch.bfloat16]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8, torch.int64, torch.bool], ids=str)
def test_reductions_of_any_dtype(dtype):
    def f(x):
        whole = [x.sum(), x.max(), x.min(), x.any(), x.all(), x.sum(dtype=torch.float64)]
        by_axis = [
            result
            for dim, keep in ((0, False), (-1, True))
            for result in (
                x.sum(dim, keep),
                x.prod(dim, keep),
                x.amax(dim, keep),
                x.any(dim, keep),
                x.all(dim, keep),
                *x.max(dim, keep),
                *x.min(dim, keep),
                x.cumsum(dim),
                x.cumprod(dim),
                x.diff(2, dim, prepend=x),
            )
        ]
        return [*whole, *by_axis, x.amin((0, 2)), x.sum(()), x.any(()), x.all((1, 2), True)]

    assert_matches_eager(f, (torch.randint(4, (3, 2, 4)).to(dtype),))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_statistics_and_norms(dtype):
    def f(x):
        return [
            x.mean(),
            x.mean((0, -1), True),
            x.var(),
            x.var(False),
            x.var(1, unbiased=False, keepdim=True),
            x.std((0, 1), correction=2),
            x.var(0, correction=1.5),
            *torch.var_mean(x, -1),
            *torch.std_mean(x, 1, correction=0, keepdim=True),
            x.logsumexp((1, 2)),
            *(torch.linalg.vector_norm(x, p, -1) for p in (0, 1, 2, 3, -1, 0.5, math.inf)),
            torch.linalg.vector_norm(x, -math.inf, keepdim=True),
            x.softmax(1),
            x.softmax(-1, dtype=torch.float64),
            x.log_softmax(0),
        ]

    assert_matches_eager(f, (torch.randn(3, 4, 5).to(dtype),))


def test_nan_infinity_and_ties():
    def f(x):
        return [
            x.argmax(),
            x[:2].argmin(keepdim=True),
            x.argmax(0),
            *x.max(1),
            *x.min(1),
            x.amax(1),
            x.logsumexp(1),
            x.softmax(1),
            x.log_softmax(1),
            aten._safe_softmax(x, 1),
        ]

    nan, inf = math.nan, math.inf
    rows = [[1, 3, 3], [-inf, 0, -inf], [-inf, -inf, -inf], [inf, 1, inf], [inf, nan, nan]]
    assert_matches_eager(f, (torch.tensor(rows),))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_tensors_of_rank_0_and_empty_ones():
    def f(single, empty):
        reductions = [torch.sum, torch.prod, torch.mean, torch.var, torch.any, torch.all]
        reductions += [torch.logsumexp, torch.cumsum, torch.softmax]
        results = [reduction(x, 0) for reduction in reductions for x in (single, empty)]
        return [*results, single.argmax(), *single.max(-1), single.amin(0, True)]

    assert_matches_eager(f, (torch.tensor(1.5), torch.zeros(0, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_normalization(dtype):
    def f(x, weight, bias, mean, variance):
        return [
            F.layer_norm(x, (4,), weight, bias),
            F.layer_norm(x, (3, 4), eps=0.1),
            *aten.native_layer_norm(x, (4,), None, bias, 1e-5),
            F.rms_norm(x, (4,), weight),
            F.rms_norm(x * 1e-3, (3, 4)),
            F.group_norm(x, 2, weight, bias),
            F.group_norm(x[:, :, 0, 0], 1),
            *aten.native_group_norm(x, weight, None, 2, 4, 12, 2, 1e-5),
            F.instance_norm(x, mean, variance, use_input_stats=False),
            F.batch_norm(x, mean, variance, weight, bias),
            F.batch_norm(x[:, :, 0, 0], mean, variance),
        ]

    vectors = [(torch.rand(4) + 0.5).to(dtype) for _ in range(4)]
    assert_matches_eager(f, (torch.randn(2, 4, 3, 4).to(dtype), *vectors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_normalization_by_the_statistics_of_the_input(dtype):
    """The parameters are float32, since eager would round the statistics to their dtype."""

    def f(x, mean, variance):
        return [
            F.instance_norm(x, weight=variance, bias=mean),
            F.batch_norm(x, None, None, variance, mean, training=True),
            F.batch_norm(x, mean, variance, training=True, momentum=0.3),
        ]

    assert_matches_eager(f, (torch.randn(5, 3, 4).to(dtype), torch.randn(3), torch.rand(3)))


def test_the_maximum_of_an_axis_that_turns_out_empty_is_refused():
    inputs, empty = (torch.randn(5),), (torch.zeros(0),)
    assert_rejects(lambda x: x.amax(0), inputs, empty, dynamic_shapes=[{0: Dim("n", min=0)}])


def test_dynamic_sizes():
    def f(x):
        return [
            x.mean(0),
            x.var(0, correction=0),
            x.argmax(),
            x.argmin(0),
            x.cumsum(0),
            x.softmax(0),
            F.layer_norm(x, (4,)),
            F.group_norm(x.t()[None], 2),
        ]

    others = [(torch.randn(n, 4),) for n in (1, 9)]
    assert_matches_eager(
        f, (torch.randn(5, 4),), dynamic_shapes=[{0: Dim.DYNAMIC}], other_inputs=others
    )
