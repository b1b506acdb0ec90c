"""Random operators inside an activation checkpoint."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ingot
from tests.helpers.jit import DOORS
from tests.helpers.support import assert_same


def noisy(x):
    return functional.dropout(x.exp(), 0.5) * torch.rand_like(x)


def twice(x):
    return checkpoint(noisy, x, use_reentrant=False) + checkpoint(noisy, x, use_reentrant=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("door", DOORS)
def test_the_gradient_has_the_mask_of_the_result(door, dynamic):
    fast, results = DOORS[door](twice, dynamic), []
    for _ in range(3):
        x = torch.linspace(0, 1, 256, requires_grad=True)
        results.append(fast(x))
        assert_same(torch.autograd.grad(results[-1].sum(), x)[0], results[-1].detach())
    assert 30 < (results[-1] == 0).sum() < 100
    assert not torch.equal(results[-1], results[-2])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_build_refuses_to_draw_again(reentrant):
    def slope(x):
        x = x.detach().requires_grad_()
        checkpoint(noisy, x, use_reentrant=reentrant).sum().backward()
        return x.grad

    with pytest.raises(ingot.UnsupportedError, match="random numbers inside a checkpoint"):
        ingot.compile(slope, (torch.ones(8),))
