"""Recurrent layers with gradients, whose two passes stay loops."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from tests.helpers.jit import assert_agrees, kernel_counts, through_jit
from tests.helpers.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(3, 5, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 5, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 5, 2, bias=False),
    "relu": lambda: nn.RNN(3, 5, nonlinearity="relu"),
}


def inputs_of(layer, length, batch):
    shape = (batch, length, 3) if layer.batch_first else (length, batch, 3)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    with torch.no_grad():
        last = layer(x)[1]
    if isinstance(last, tuple):
        return [x, tuple(torch.randn_like(each, requires_grad=True) for each in last)]
    return [x, torch.randn_like(last, requires_grad=True)]


@pytest.mark.parametrize(
    "name",
    [x if x in ("projected", "gru") else pytest.param(x, marks=pytest.mark.slow) for x in LAYERS],
)
def test_one_specialization_serves_all_lengths_and_batches(name):
    layer = LAYERS[name]().double()
    fast = through_jit(layer, dynamic=True)
    for sizes in ((7, 6), (2, 9), (40, 2)):
        assert_agrees(fast, layer, lambda: inputs_of(layer, *sizes))  # noqa: B023
    (only,) = fast.specializations
    assert (only.graphs, only.fallbacks) == (("forward", "backward"), ())


@pytest.mark.slow
def test_the_code_does_not_grow_with_the_length(tmp_path):
    layer = nn.LSTM(3, 5)
    for length in (1, 300):
        fast = through_jit(layer, dump=tmp_path / str(length))
        assert_agrees(fast, layer, lambda: [torch.randn(length, 1, 3) / 9], rtol=1e-4, atol=1e-5)  # noqa: B023
    assert max(map(sum, kernel_counts(tmp_path / "300").values())) < 25


@pytest.mark.slow
@pytest.mark.parametrize("name", ["projected", "gru", "relu"])
def test_pytorch_can_run_the_loops(name):
    layer = LAYERS[name]().double()
    left = ["ingot_layers::recurrence", "ingot_layers::recurrence_backward"]
    fast = through_jit(layer, fallback=True, torch_executed_ops=left)
    assert_agrees(fast, layer, lambda: inputs_of(layer, 4, 2))
    assert sum("recurrence" in x for x in fast.specializations[0].fallbacks) >= 2


@pytest.mark.slow
def test_gradients_follow_the_dropout_between_layers():
    layer = nn.GRU(3, 5, 2, dropout=0.5).double()
    fast = through_jit(layer)

    def seeded(x):
        torch.manual_seed(0)
        return fast(x)[0]

    x = torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)
    seeded(x)
    assert torch.autograd.gradcheck(seeded, [x], fast_mode=True)
    assert not torch.allclose(seeded(x), copy.deepcopy(layer).eval()(x)[0])


class Penalty(nn.Module):
    """Differentiates a gradient."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.layer(x)[0].square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *self.layer.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["projected", "gru"])
def test_a_second_derivative_is_right(name):
    module, x = Penalty(LAYERS[name]().double()).eval(), torch.randn(2, 2, 3, dtype=torch.float64)
    assert_same(ingot.compile(module, (x,))(x), module(x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.layer = nn.GRU(3, 3), nn.LSTM(3, 5, bidirectional=True)

    def forward(self, x):
        with torch.no_grad():
            features = self.frozen(x)[0]
        return self.layer(x + features)[0]


@pytest.mark.slow
def test_a_build_has_gradients_for_any_length():
    module, shapes = Tagger().double().eval(), ({0: Dim("steps", min=1, max=99), 1: Dim("batch")},)
    example = torch.randn(4, 3, 3, dtype=torch.float64)
    model = ingot.compile(module, (example,), dynamic_shapes=shapes, gradients="inputs")
    for length, batch in ((1, 1), (2, 2), (30, 5)):
        x = torch.randn(length, batch, 3, dtype=torch.float64, requires_grad=True)
        vector = torch.randn_like(result := module(x))
        assert_same(model(x.detach()), result.detach())
        found = model["forward_vjp"](x.detach(), vector)["inputs"]["x"]
        assert_same(found, torch.autograd.grad(result, x, vector)[0])


def packed(x):
    return torch.gru(
        x, torch.tensor([2, 1]), x[None, :2], [x.new_ones(9, 3)] * 2, False, 1, 0, False, False
    )[0]


def test_a_build_refuses_gradients_of_what_has_only_a_shape_rule():
    with pytest.raises(ingot.UnsupportedError, match="and gradients"):
        ingot.compile(packed, (torch.randn(3, 3),), gradients="inputs")
