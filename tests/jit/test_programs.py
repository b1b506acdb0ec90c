"""Without gradients, a function with control flow or sizes from data is one native call."""

import pytest
import torch
from torch import nn

import ingot
from tests.capture.flow.programs import PROGRAMS
from tests.helpers.support import assert_same, call

QUICK = ("arms_differ_in_size",)


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in PROGRAMS]
)
def test_a_program_is_compiled_whole(name):
    generator, fast = torch.Generator().manual_seed(0), ingot.jit(PROGRAMS[name], fallback=False)
    for _ in range(20):
        inputs = (torch.randn(5, generator=generator),)
        assert_same(call(fast, inputs), call(PROGRAMS[name], inputs))
    assert [x.hits for x in fast.specializations] == [19]


class Early(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.exits = nn.Linear(3, 3), nn.Linear(3, 3), 0

    def forward(self, x):
        x = self.first(x)
        if x.sum() > 0:
            self.exits += 1
            return x[x[:, 0] > -0.5].T
        return self.second(x).T


@pytest.mark.slow
def test_weights_stay_live_and_sizes_may_change():
    module, twin = Early(), Early()
    fast = ingot.jit(module, fallback=False, strategy=[("dynamic", 1)])
    with torch.no_grad():
        for step in range(20):
            module.first.weight.normal_()
            twin.load_state_dict(module.state_dict())
            x = torch.randn(2 + step % 5, 3)
            assert_same(fast(x), twin(x))
    assert module.exits == twin.exits > 0 and fast.specializations[0].hits > 15


def test_with_a_gradient_of_a_size_from_data_it_runs_eagerly():
    with pytest.raises(ingot.UnsupportedError, match="has a size from data"):
        ingot.jit(Early(), fallback=False)(torch.ones(2, 3))
