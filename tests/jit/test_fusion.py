"""Values and kernel counts, forward and backward, on calls after the profiled one."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import BoxIou, LstmCell
from ingot.backends.c import vectors
from tests.helpers.jit import DOORS, assert_agrees, kernel_counts, through_jit


class MultiplicativeCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.from_input, self.from_hidden = nn.Linear(24, 80), nn.Linear(20, 80)
        self.alpha, self.beta, self.gamma, self.bias = (
            nn.Parameter(torch.randn(80)),
            *(nn.Parameter(torch.randn(80)) for _ in range(3)),
        )

    def forward(self, x, hidden, cell):
        u, v = self.from_input(x), self.from_hidden(hidden)
        gates = self.alpha * u * v + self.beta * u + self.gamma * v + self.bias
        write, keep, candidate, show = gates.chunk(4, 1)
        cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        return show.sigmoid() * cell.tanh(), cell


def chunk_and_cat(x):
    a, b, c = x.chunk(3, 1)
    return torch.cat([a * b, c.tanh()], 1) + 1


def followed_by_relu(norm):
    return lambda: nn.Sequential(norm(), nn.ReLU())


# Each has its function or module, the shapes of its inputs, and its kernels forward and backward.
# Of a cell's, 2 and 4 are matmuls. Of batch norm's forward ones, 2 keep its running statistics.
PROGRAMS = {
    "lstm_cell": (LstmCell, [(9, 128)] * 3, 3, 7),
    "multiplicative_cell": (MultiplicativeCell, [(9, 24), (9, 20), (9, 20)], 3, 7),
    "box_iou": (BoxIou, [(19, 4), (35, 4)], 1, 3),
    "clamp": (lambda: lambda x, y: (x * y).clamp(-0.5, 0.5) + x, [(5, 7)] * 2, 1, 1),
    "chunk_and_cat": (lambda: chunk_and_cat, [(5, 21)], 2, 1),  # One saves the tanh.
    "layer_norm": (followed_by_relu(lambda: nn.LayerNorm(33)), [(6, 33)], 1, 2),
    "batch_norm": (followed_by_relu(lambda: nn.BatchNorm2d(5)), [(4, 5, 6, 7)], 4, 3),
    "where": (lambda: lambda x, y: torch.where(x > y, x * 2, y.exp()), [(4, 9)] * 2, 1, 1),
    "broadcast": (lambda: lambda x, y: (x * y).sin(), [(4, 9), (9,)], 1, 2),
    "scalars": (lambda: lambda x, y: (x * 2.5 + 1) / y - 3, [(), ()], 1, 1),
    "empty": (lambda: lambda x, y: (x * y).tanh(), [(0, 3)] * 2, 1, 2),
}


def random_inputs(shapes):
    return lambda: [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_kernels(name, tmp_path):
    make, shapes, forward, backward = PROGRAMS[name]
    eager = make()
    fast = through_jit(eager, dump=tmp_path)
    assert_agrees(fast, eager, random_inputs(shapes), rtol=1e-4, atol=1e-5)
    assert kernel_counts(tmp_path) == {"forward": [forward], "backward": [backward]}


@pytest.mark.parametrize("name", ["lstm_cell", "layer_norm"])
def test_torch_compile_makes_the_same_kernels(name, tmp_path):
    make, shapes, forward, backward = PROGRAMS[name]
    eager = make()
    fast = DOORS["torch.compile"](eager, dump=tmp_path)
    assert_agrees(fast, eager, random_inputs(shapes), rtol=1e-4, atol=1e-5)
    assert kernel_counts(tmp_path) == {"forward": [forward], "backward": [backward]}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize(
    ("right", "wrong", "where"), [("sin", "cos", "result"), ("cos", "sin", "gradients")]
)
def test_an_error_planted_in_the_generated_code_is_found(door, right, wrong, where, monkeypatch):
    spell = vectors.expression
    monkeypatch.setattr(
        vectors,
        "expression",
        lambda *x: [part.replace(f"ig_{right}_", f"ig_{wrong}_") for part in spell(*x)],
    )
    with pytest.raises(AssertionError, match=where):
        assert_agrees(DOORS[door](lambda x: x.sin()), torch.sin, random_inputs([(40,)]))


def test_a_gradient_is_summed_only_where_the_input_was_broadcast():
    def product(x, y):
        return x * y

    fast = through_jit(product, dynamic=True)
    for shapes in ([(4, 5), (4, 5)], [(4, 5), (1, 5)], [(6, 1), (6, 3)], [(7, 2), (7, 2)]):
        assert_agrees(fast, product, random_inputs(shapes))
    assert len(fast.specializations) == 3


@pytest.mark.parametrize("door", DOORS)
def test_dropout_has_one_mask_for_both_passes_and_follows_the_seed(door):
    fast = DOORS[door](
        lambda x: functional.dropout(x, 0.25) + functional.dropout1d(x[None] * 0 + 1)[0] * 0
    )
    x = torch.ones(200, 50, requires_grad=True)
    fast(x)
    torch.manual_seed(5)
    first, second = fast(x), fast(x)
    torch.manual_seed(5)
    assert torch.equal(fast(x), first) and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert abs(float((first == 0).float().mean()) - 0.25) < 0.02
