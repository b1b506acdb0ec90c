"""A check fails before whatever follows it in the model, however the two are fused."""

import pytest
import torch

import ingot


def before_a_size(counts):
    if (counts > 5).any():
        raise ValueError("too many")
    if (counts < 1).any():
        raise ValueError("too few")
    most = counts.max().item()
    torch._check(most >= 1)
    torch._check(most <= 5)
    return torch.arange(most) < counts[:, None]


def before_an_index(counts):
    if (counts > 5).any():
        raise ValueError("too many")
    if (counts < 1).any():
        raise ValueError("too few")
    return torch.arange(6.0).sqrt()[counts - 1].cumsum(0), counts.sum()


def before_a_loop(counts):
    if (counts > 5).any():
        raise ValueError("too many")
    if (counts < 1).any():
        raise ValueError("too few")
    rounds = torch.zeros((), dtype=torch.int64)
    while rounds != counts[0]:
        assert rounds < 5, "it would never end"
        rounds = rounds + 1
    return rounds + counts.sum()


@pytest.mark.parametrize("function", [before_a_size, before_an_index, before_a_loop])
def test_the_first_check_to_fail_is_that_of_eager(function):
    model = ingot.compile(function, (torch.tensor([1, 2]),))
    for counts in map(torch.tensor, ([9, 1], [-9, -9], [-9, 9])):
        with pytest.raises(ValueError, match="too") as eager:
            function(counts)
        with pytest.raises(ingot.InputError, match=str(eager.value)):
            model(counts)
    counts = torch.tensor([5, 3])
    torch.testing.assert_close(model(counts), function(counts))
