"""torch.cond, torch.while_loop, map and scan."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

import ingot
from tests.helpers.support import assert_matches_eager, assert_same


@pytest.fixture(autouse=True)
def eager_control_flow():
    """Called eagerly, these operators would start torch.compile."""
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x):
        def inner(x):
            return torch.cond(x[0, 0] < -5, lambda y: y * 2, self.second, (x,)), x.amax(1)

        y, z = torch.cond(x.sum() > 0, lambda x: (self.first(x).relu(), x.sum(1)), inner, (x,))
        return y + z[:, None]


@pytest.mark.slow
def test_nested_branches_with_weights_and_a_dynamic_batch():
    assert_matches_eager(
        Gated(),
        (torch.rand(3, 4),),
        dynamic_shapes=({0: Dim("batch", min=2, max=9)},),
        other_inputs=[(-torch.rand(5, 4),), (-6 - torch.rand(2, 4),)],
    )


def test_a_branch_on_a_size():
    assert_matches_eager(
        lambda x: torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (x,)),
        (torch.rand(3),),
        dynamic_shapes=({0: Dim("length")},),
        other_inputs=[(torch.rand(4),), (torch.rand(5),)],
    )


def test_only_the_branch_that_is_taken_can_fail():
    def lookup(table, at):
        return torch.cond((at < 4).all(), lambda: table[at], lambda: table[:1] * 0, ())

    table = torch.rand(4)
    assert_matches_eager(
        lookup, (table, torch.tensor([2])), other_inputs=[(table, torch.tensor([99]))]
    )


def test_a_loop_that_runs_until_it_converges():
    def root(x):
        def step(guess, steps):
            return (guess + x / guess) / 2, steps + 1

        def far(guess, steps):
            return (guess * guess - x).abs().max() > 1e-3

        return tuple(torch.while_loop(far, step, (torch.ones_like(x), torch.tensor(0))))

    others = [(torch.ones(5),), (torch.rand(5) * 500,)]
    assert_matches_eager(root, (torch.rand(5),), other_inputs=others)


def test_a_loop_that_carries_a_number():
    def prefix_sum(x, count):
        def step(at, total):
            return at + 1, total + x.index_select(0, torch.full((1,), at))

        return torch.while_loop(lambda at, _: at < count, step, (0, torch.zeros(1)))[1]

    x = torch.rand(6)
    model = ingot.compile(prefix_sum, (x, torch.tensor(2)))
    for count in (0, 1, 6):
        assert_same(model(x, torch.tensor(count)), x[:count].sum(0, keepdim=True))
    with pytest.raises(ingot.InputError, match="out of bounds"):
        model(x, torch.tensor(7))


def test_map_and_scan():
    def both(rows, decay):
        def step(state, row):
            return state * decay + row, (state + row).sum()

        return *scan(step, torch.zeros(3), rows), map_rows(lambda row: row.softmax(0), rows)

    assert_matches_eager(both, (torch.rand(5, 3), torch.rand(3)))


def test_a_problem_in_a_body_is_reported_with_its_line():
    def model(x):
        return torch.cond(
            x.sum() > 0, lambda: torch.linalg.eig(x)[1].real.sum(), lambda: x.sum(), ()
        )

    with pytest.raises(ingot.UnsupportedError, match=r"linalg_eig(.|\n)*torch.cond"):
        ingot.compile(model, (torch.rand(3, 3),))


def test_branches_of_different_shapes_are_refused():
    with pytest.raises(ingot.UnsupportedError, match="pad them to one shape"):
        ingot.compile(
            lambda x: torch.cond(x.sum() > 0, lambda: x[:2] * 1, lambda: x * 1, ()),
            (torch.rand(3),),
        )
