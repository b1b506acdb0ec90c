"""What the body of a loop asks of the inputs' sizes only holds for the sizes at which it runs."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.helpers.support import assert_matches_eager

GRU, FILTER = nn.GRU(2, 2), nn.Conv1d(2, 2, 3, dilation=3)


def recurs_in_blocks(x):
    hidden, found = torch.zeros(1, 2), []
    for start in range(0, len(x), 1000):
        block, hidden = GRU(x[start : start + 1000], hidden)
        found.append(block)
    return torch.cat(found)


def reads_a_late_row(x):
    for start in range(0, len(x), 8):
        if start:
            x = x * 0.5 + x[8]
    return x


def filters_after_the_first_block(x):
    return torch.stack([FILTER(x.T).amax(-1) if start else x[0] for start in range(0, len(x), 8)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [recurs_in_blocks, reads_a_late_row, filters_after_the_first_block]
)
def test_a_loop_over_blocks_takes_an_input_of_one_block(function):
    first, *others = [(torch.randn(rows, 2),) for rows in (20, 1, 2, 6, 8, 9, 30)]
    rows = ({0: Dim("rows", min=1, max=30)},)
    assert_matches_eager(function, first, other_inputs=others, dynamic_shapes=rows)
