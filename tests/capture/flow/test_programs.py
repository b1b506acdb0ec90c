import pytest
import torch

from tests.capture.flow.programs import PROGRAMS
from tests.helpers.support import assert_matches_eager

QUICK = ("writes_in_arms", "tensor_shrinks")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in PROGRAMS]
)
def test_a_program_agrees_with_eager_on_all_its_paths(name):
    generator = torch.Generator().manual_seed(0)
    first, *others = [(torch.randn(5, generator=generator),) for _ in range(40)]
    assert_matches_eager(PROGRAMS[name], first, other_inputs=others)
