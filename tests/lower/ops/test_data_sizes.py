"""Operators whose results have sizes that depend on the data, and what follows them."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from ingot.errors import UnsupportedError
from ingot.ir.plan import ReadSize, walk
from tests.helpers.support import assert_matches_eager, assert_rejects, checked_plan, import_source

ROWS = ({0: Dim("rows", min=1, max=700)},)


def matrices(*counts):
    """Random ones, and then those with no positive element, with one, and with no other."""
    torch.manual_seed(0)
    none = -torch.rand(4, 3) - 0.1
    one = none.clone().index_put_((torch.tensor(2), torch.tensor(0)), torch.tensor(1.0))
    return [(x,) for x in (*(torch.randn(count, 3) for count in counts), none, one, -none)]


def assert_follows_eager(function, calls=None, shapes=ROWS, **options):
    first, *others = calls or matrices(5, 1, 600)
    assert_matches_eager(function, first, dynamic_shapes=shapes, other_inputs=others, **options)


def selections(x):
    positive, rows = x > 0, x[:, 0] > 0
    return (
        *(positive.nonzero(), x.clamp(min=0).argwhere(), *torch.where(positive)),
        *(x[positive], x[rows], x[:, x[0] > 0], x[rows, 1], x.masked_select(rows[:, None])),
    )


def assignments(x):
    rows, result = x[:, 0] > 0, x.clone()
    result[rows] = x[rows].cumsum(0)
    result[rows, torch.tensor(1)] = 7.0
    result[x < -0.5] *= 2
    return result


def what_follows(x):
    kept = x[x[:, 0] > 0]
    distances = (kept[:, None] - kept[None]).square().sum(-1)
    near = kept[distances.sum(1) < 40]
    joined = torch.cat([kept, x, near])
    return kept.sum(0), kept[:2], kept[1:].flip(0), distances.softmax(-1), joined, kept.shape[0] * 2


def distinct(x):
    labels = (x * 1.5).long()
    return (
        *labels.unique(return_inverse=True, return_counts=True),
        *labels.unique_consecutive(return_inverse=True, return_counts=True),
        *labels.unique(dim=0, return_inverse=True, return_counts=True),
        x.round().unique(),
    )


def counted(x):
    labels = (x[:, 0].abs() * 3).long()
    return (
        *(labels.bincount(), labels.bincount(x[:, 1], minlength=4)),
        *(x.repeat_interleave(labels, 0), torch.repeat_interleave(labels)),
    )


def from_items(x):
    count, offset = (x[:, 0] > 0).sum().item(), (x[0, 0] * 2).long().item()
    return (
        x[:count],
        x[offset:],
        torch.arange(count),
        x.new_ones(count + 1, 2),
        torch.zeros(offset + 20),
    )


@pytest.mark.parametrize(
    "function", [selections, assignments, what_follows, distinct, counted, from_items]
)
def test_it_agrees_with_eager(function):
    assert_follows_eager(function, atol=1e-4, rtol=1e-4)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv = nn.Linear(3, 32), nn.Conv1d(32, 16, 3, padding=1)

    def forward(self, x):
        hidden = self.linear(torch.cat([x[:1], x[x[:, 0] > 0]]))[None, None]
        attended = functional.scaled_dot_product_attention(hidden, hidden, hidden)
        return self.conv(attended[0].mT)


def test_hot_kernels_take_such_sizes():
    assert_follows_eager(Layers().eval(), atol=1e-4, rtol=1e-4)


def test_a_number_that_must_equal_a_size_serves_as_one():
    def masked(x, lengths):
        longest = lengths.max().item()
        torch._check(longest == x.shape[1])
        return x * (torch.arange(longest).expand(2, longest) < lengths[:, None])

    shapes, short = ({1: Dim("frames", min=2)}, None), (torch.randn(2, 4), torch.tensor([1, 4]))
    example = torch.randn(2, 7), torch.tensor([7, 2])
    assert_matches_eager(masked, example, dynamic_shapes=shapes, other_inputs=[short])
    assert_rejects(masked, example, (example[0], short[1]), dynamic_shapes=shapes)


def test_one_mask_is_counted_once():
    def select_twice(x, y):
        mask = x > 0
        return x[mask] + y[mask]

    (procedure,) = checked_plan(select_twice, (torch.randn(9), torch.randn(9))).procedures
    assert sum(isinstance(step, ReadSize) for step in walk(procedure.steps)) == 1


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x: x[x > 0].max(), [-1.0, -2, -3, -4]),
        (lambda x: x[x > 0][0], [-1.0, -2, -3, -4]),
        (lambda x: x[x > 0] + x[x < 0], [1.0, 2, 3, -4]),
        (lambda x: x[x > 0] + torch.ones(2), [1.0, 2, 3, -4]),
        (lambda x: x[x > 0].view(-1, 2), [1.0, 2, 3, -4]),
        (lambda x: x[x > 0].topk(2).values, [1.0, -2, -3, -4]),
        (lambda x: (x > 0).nonzero().squeeze(), [1.0, -2, -3, -4]),
        (lambda x: torch.ones(x[0].long().item()), [-1.0, 2, 3, 4]),
        (lambda x: x.long().abs().mul(x[0].sign().long()).bincount(), [-1.0, 2, 3, 4]),
    ],
)
def test_sizes_that_do_not_fit_are_an_error(function, bad):
    good = (torch.tensor([1.0, 2, -3, -4]),)
    assert_matches_eager(function, good)
    assert_rejects(function, good, (torch.tensor(bad),))


@pytest.mark.slow
def test_a_branch_may_measure_but_not_return_such_a_size():
    def total(x):
        return torch.cond(x.sum() > 0, lambda x: x[x > 0].sum(), lambda x: x[x < 0].mean(), (x,))

    assert_matches_eager(total, (torch.tensor([3.0, -1, 2]),), other_inputs=[(-torch.rand(3),)])
    with pytest.raises(UnsupportedError, match="depends on data inside it"):
        import_source(
            lambda x: torch.cond(x.sum() > 0, lambda x: x[x > 0], lambda x: x[x < 0], (x,)),
            (torch.randn(3),),
        )


@pytest.mark.sweep
def test_many_selections_are_joined():
    """As a detector joins its classes. Proofs about the sum of their sizes must give up early."""

    def best_of_each(scores):
        kept = [column[column > 0] for column in scores.unbind(1)]
        joined = torch.cat([x.topk(min(5, x.shape[0])).values for x in kept])
        return joined[joined.argsort(stable=True)[:30]]

    torch.manual_seed(0)
    assert_follows_eager(best_of_each, [(torch.randn(9, 16) + x,) for x in (0, -9, 9)], None)


def test_nothing_is_checked_of_a_lone_row_that_is_not_there():
    def of_the_only_row(x):
        kept = x[x[:, 0] > 0]
        return (6 // kept[:, :1].long().expand(-1, 3)).flatten().sum(), (kept > 1).nonzero()

    assert_follows_eager(
        of_the_only_row, [(torch.full((1, 3), x),) for x in (2.0, 0.0, -1.0)], None
    )


def test_dtypes_that_eager_only_takes_when_empty_are_refused():
    def attend(x, keys):
        return functional.scaled_dot_product_attention((x > 9).nonzero(), keys, keys)

    with pytest.raises(UnsupportedError, match="PyTorch does not run it on these dtypes either"):
        import_source(attend, (torch.ones(4, 3), torch.ones(1, 2).long()))


def test_attention_to_a_batch_of_keys_that_is_empty():
    def attend(x, keys):
        return functional.scaled_dot_product_attention(x[x[:, 0, 0] > 9], keys, keys)

    assert_matches_eager(attend, (torch.ones(3, 2, 4), torch.ones(0, 7, 4)))
