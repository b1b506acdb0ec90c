"""The forward half of the programs that tensor compilers are known to get wrong."""

import pytest
import torch

from tests.helpers.edge_cases import CASES, MUST_RAISE
from tests.helpers.support import assert_matches_eager, assert_rejects

# Eager itself is 4e-4 away from the exact answer.
TOLERANCES = {"layer_norm_far_from_zero": {"rtol": 0, "atol": 2e-3}}


# A compiled model's inputs may not overlap, so aliasing is not a matter for lowerings.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("aliased")])
def test_matches_eager(name):
    torch.manual_seed(0)
    function, inputs = CASES[name]()
    assert_matches_eager(function, tuple(x.detach() for x in inputs), **TOLERANCES.get(name, {}))


@pytest.mark.parametrize("name", MUST_RAISE)
def test_raises_as_eager_does(name):
    torch.manual_seed(0)
    function, inputs = MUST_RAISE[name]()
    assert_rejects(lambda first, second: function(first, second), inputs, inputs)
