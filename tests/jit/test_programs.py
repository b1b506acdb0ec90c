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


@pytest.mark.slow
def test_a_loop_may_solve_and_still_fails_on_a_singular_matrix():
    def damped(matrix, x):
        while x.norm() > 0.1:
            x = torch.linalg.solve(matrix, x)
        return x @ torch.linalg.inv(matrix + torch.eye(3))

    fast, matrix = ingot.jit(damped, fallback=False), torch.eye(3) * 3 + torch.rand(3, 3) / 4
    for x in (torch.ones(3), torch.ones(3) * 50, torch.zeros(3)):
        assert_same(fast(matrix, x), damped(matrix, x))
    assert_same(fast(matrix * 0, torch.zeros(3)), torch.zeros(3))
    with pytest.raises(ingot.InputError, match="singular"):
        fast(matrix * 0, torch.ones(3))


def summed(x: torch.Tensor, groups: torch.Tensor, count: int) -> torch.Tensor:
    return torch.zeros(count).index_add(0, groups, x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_function_takes_dynamic_sizes_and_numbers_from_data():
    scripted = torch.jit.script(summed)

    def pooled(x, groups):
        return scripted(x, groups, len(x)), scripted(x, groups, count=int(groups[-1]) + 1)

    fast = ingot.jit(pooled, fallback=False, strategy=[("dynamic", 1)])
    for count in (4, 6, 9):
        inputs = torch.rand(count), torch.arange(count) // 2
        assert_same(fast(*inputs), pooled(*inputs))
    assert [x.hits for x in fast.specializations] == [2]
