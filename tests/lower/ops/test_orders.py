"""Sorting, searching, scans, bags and segments against eager, on what op_db's samples lack."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from ingot.ir.text import op_name
from tests.helpers.support import assert_matches_eager, assert_rejects

ROWS, LENGTH = Dim("rows"), Dim("length", min=2)


def awkward(*shape):
    """Full of ties, with both zeros, both infinities and NaNs of both signs."""
    choices = torch.tensor([0.0, -0.0, 1, 1, -2.5, 1e-40, math.inf, -math.inf, math.nan, -math.nan])
    return choices[torch.randint(len(choices), shape)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.slow
def test_orders_and_scans_at_any_size():
    def f(x):
        numbers = x.nan_to_num(3)
        return [
            *(tuple(x.sort(dim=dim, descending=dim == 0, stable=True)) for dim in (0, 1)),
            x.double().argsort(stable=True),
            x.topk(2).values,
            x.bfloat16().topk(2, largest=False).values,
            x.kthvalue(2).values,
            (*x.median(1), *numbers.median(0), x.median(), x.nanmedian(), x.nanmedian(1).values),
            numbers.mode().values,
            (*x.cummax(1), *x.cummin(0), *(x > 0).cummax(1)),
            (numbers.clamp(-9, 9) * 100).logcumsumexp(1),
            x.logcumsumexp(0),
            torch.searchsorted(numbers.sort().values, x, right=True),
            torch.bucketize(x, numbers[0].sort().values),
            torch.histc(x, 4, -3, 1),
            torch.isin(x, x[0]),
        ]

    others = [(awkward(1, 2),), (awkward(3, 67),)]
    dims = ({0: ROWS, 1: LENGTH},)
    assert_matches_eager(f, (awkward(4, 9),), dynamic_shapes=dims, other_inputs=others)


def test_integers_sort_at_their_limits():
    x = torch.tensor([2**63 - 1, -(2**63), 0, -1, 2**63 - 1, -(2**63), 5])
    assert_matches_eager(
        lambda x: [x.argsort(descending=d, stable=True) for d in (False, True)], (x,)
    )


def test_membership_among_many():
    assert_matches_eager(lambda x, y: torch.isin(x, y), (awkward(5, 6), awkward(50).clamp(min=0)))


def test_masks_take_values_in_order():
    def f(x, mask, values):
        first, second = x.clone(), x.clone()
        first[mask] = values
        second[:, mask[0]] = x[:, :1]
        return first, second, x.index_put((mask,), values[:, 0, None], accumulate=True)

    mask = torch.tensor([[True, False, True], [False, True, True]])
    inputs = torch.randn(2, 3, 5), mask, torch.randn(4, 5)
    assert_matches_eager(f, inputs, other_inputs=[(inputs[0], mask.flip(0), inputs[2])])
    assert_rejects(f, inputs, (inputs[0], ~mask, inputs[2]))


def test_bags_at_any_size():
    def f(table, index, offsets):
        return [
            *(F.embedding_bag(index, table, offsets, mode=m) for m in ("sum", "mean", "max")),
            F.embedding_bag(index, table, offsets, mode="mean", padding_idx=1),
            F.embedding_bag(index, table, offsets, mode="sum", per_sample_weights=index.float()),
        ]

    table = torch.randn(5, 3)
    table[2, 1] = math.nan
    inputs = table, torch.tensor([2, 1, 1, 0, 2, 4, 3]), torch.tensor([0, 2, 2, 3])
    others = [(table, torch.tensor([1, 2]), torch.tensor(at)) for at in ([0], [0, 1, 2, 2])]
    dims = (None, {0: Dim("length")}, {0: ROWS})
    assert_matches_eager(f, inputs, dynamic_shapes=dims, other_inputs=others)


@pytest.mark.slow
def test_ctc_loss():
    def f(scores, padded, lengths, counts):
        return [
            F.ctc_loss(scores, padded, lengths, counts, zero_infinity=True),
            F.ctc_loss(scores, padded, lengths, counts, reduction="none"),
            F.ctc_loss(scores, padded.flatten()[:4], [3, 2, 3], [2, 0, 2], 4, "sum"),
            F.ctc_loss(scores[:, 0], padded[0], lengths[0], counts[0], reduction="none"),
        ]

    def inputs(time, lengths):
        padded = torch.tensor([[1, 1, 2], [3, 1, 1], [2, 2, 2]])
        scores = torch.randn(time, 3, 5).log_softmax(2)
        return scores, padded, torch.tensor(lengths), torch.tensor([3, 1, 3])

    dims = ({0: Dim("time", min=3)}, None, None, None)
    others = [inputs(9, [9, 1, 7])]
    assert_matches_eager(f, inputs(6, [6, 4, 4]), dynamic_shapes=dims, other_inputs=others)
    assert_rejects(f, inputs(6, [6, 4, 4]), inputs(6, [7, 4, 4]))


def bag(table, offsets):
    return F.embedding_bag(torch.arange(4), table, offsets)


def segments(data, lengths):
    return torch.segment_reduce(data, "sum", lengths=lengths)


def unpool(values, indices):
    return F.max_unpool1d(values.T[:2, :3], indices.expand(2, 3), 2)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (bag, [0, 1, 3], [1, 1, 3]),
        (bag, [0, 1, 3], [0, 1, 5]),
        (bag, [0, 1, 3], [0, 3, 1]),
        (segments, [1, 2, 1], [1, 2, 2]),
        (segments, [1, 2, 1], [3, -1, 2]),
        (unpool, [0, 2, 5], [0, 2, 6]),
    ],
)
def test_bad_positions_are_errors(function, good, bad):
    data = torch.randn(4, 3)
    assert_rejects(function, (data, torch.tensor(good)), (data, torch.tensor(bad)))


def _hard_rows(length):
    """Orders that trouble a quicksort, and many ties."""
    ramp = torch.arange(float(length))
    pipe = torch.minimum(ramp, length - ramp)
    rows = [torch.randn(length), ramp, -ramp, pipe, ramp % 16, ramp * 0, ramp % (length // 16 + 1)]
    return torch.stack(rows)


def test_ranks_of_long_rows_in_any_order():
    def ranked(x):
        length = x.shape[1]
        order = x.sort(stable=True, dim=1)
        picks = [x.kthvalue(k, 1).values for k in (1, length // 9 + 1, length - 1, length)]
        return *order, *picks, x.topk(2).values, x.median(1).values, x.median()

    axes = ({1: torch.export.Dim("length", min=3, max=9000)},)
    others = [(_hard_rows(length),) for length in (3, 16, 17, 256, 257, 9000)]
    assert_matches_eager(ranked, (_hard_rows(1000),), dynamic_shapes=axes, other_inputs=others)


def test_a_median_is_selected_and_a_nan_wins():
    x = torch.randn(5, 301)
    x[1, [7, 200]], x[2, 3], x[3, 300] = torch.nan, torch.inf, torch.nan
    program = assert_matches_eager(lambda x: (*x.median(1), x.median(), x[0].median()), (x,))
    names = {op_name(node.op) for node in program.entries[0].graph.nodes}
    assert "argselect" in names and "argsort" not in names
