"""The radix sort and its selection, on keys that crowd, tie or span their whole range."""

import math

import pytest
import torch
from torch.export import Dim

from tests.helpers.sweeps import sampled
from tests.helpers.threads import EXACT, OnAnyThreads, noise

DTYPES = [torch.float32, torch.int64, torch.float64, torch.int8, torch.bfloat16, torch.uint8]


def hard_rows(length, dtype):
    x, places = noise(length), torch.arange(length)
    if dtype.is_floating_point:
        low, high = -math.inf, math.inf
        spread = (x * (30 * x.flip(0)).exp()).where(places % 7 > 0, math.nan * x.sign())
        crowded = 1 + x * 1e-6
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        spread, crowded = (x * 2.0**60).long() >> places % 64, (x * 20).long()
    spread, crowded = spread.to(dtype), crowded.to(dtype)
    spread[1::11], spread[2::13], crowded[length // 2] = low, high, low
    ties, rising = (x * 2).round().long().to(dtype), spread.sort().values
    return torch.stack([spread, crowded, ties, rising, rising.flip(0), torch.full_like(ties, high)])


@pytest.mark.parametrize("dtype", sampled(DTYPES, 3), ids=str)
def test_sorts_are_stable_and_selections_exact(dtype):
    def rank(x):
        largest = x.topk(5)
        return {
            "rising": x.argsort(stable=True),
            "falling": x.argsort(stable=True, descending=True),
            "first": x.argsort(stable=True)[:, :3],
            # Among equal values, eager may choose any.
            "largest": largest.values,
            "at their indices": x.gather(1, largest.indices),
            "smallest": x.topk(6, largest=False).values,
            "fourth": x.kthvalue(4).values,
            "median": x.nanmedian(1).values,
        }

    lengths = 100, 7, 13, 32, 33, 511, 512, 1025, 17_001
    first, *others = ((hard_rows(length, dtype),) for length in lengths)
    model = OnAnyThreads(rank, first, [{1: Dim("length", min=7, max=20_000)}])
    model.assert_matches_eager(*others, **EXACT)
