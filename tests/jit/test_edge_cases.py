"""The kinds of program that tensor compilers get wrong, through both doors."""

import pytest
import torch

import ingot
from tests.helpers.edge_cases import CASES, MUST_RAISE
from tests.helpers.jit import DOORS, assert_agrees, outcome
from tests.helpers.support import assert_same

ALIASED = "aliased_inputs_with_offset"
doors = pytest.mark.parametrize("door", DOORS)


@pytest.mark.slow
@doors
@pytest.mark.parametrize("name", [name for name in CASES if name != ALIASED])
def test_agrees_with_eager(name, door):
    function = CASES[name]()[0]
    tolerances = {"atol": 2e-3, "rtol": 0} if name == "layer_norm_far_from_zero" else {}
    assert_agrees(DOORS[door](function), function, lambda: CASES[name]()[1], **tolerances)


@doors
@pytest.mark.parametrize("name", MUST_RAISE)
def test_raises_as_eager_does(name, door):
    function, inputs = MUST_RAISE[name]()
    fast = DOORS[door](function)
    harmless = [x if x.is_floating_point() else torch.ones_like(x) for x in inputs]
    assert_agrees(fast, function, lambda: harmless)
    with pytest.raises(ingot.InputError, match=r"out of bounds|division by zero"):
        fast(*inputs)


@pytest.mark.slow
@doors
def test_both_operands_broadcast_at_any_size(door):
    function = CASES["both_operands_broadcast"]()[0]
    fast = DOORS[door](function, dynamic=True)
    for rows, columns in [(5, 5), (3, 17), (40, 2), (1, 6)]:
        sizes = (1, columns), (rows, 1)
        assert_agrees(fast, function, lambda: [torch.randn(x, requires_grad=True) for x in sizes])  # noqa: B023


@doors
@pytest.mark.filterwarnings("ignore:ingot.jit runs")
@pytest.mark.parametrize("apart_first", [False, True])
def test_inputs_that_share_memory_are_right_or_refused(door, apart_first):
    function = CASES[ALIASED]()[0]

    def aliased():
        torch.manual_seed(0)
        return CASES[ALIASED]()[1]

    for fallback in (True, False):
        torch.compiler.reset()
        fast = DOORS[door](function, fallback=fallback)
        if apart_first:
            assert_agrees(fast, function, lambda: [x.clone() for x in aliased()])
        if fallback:
            for _ in range(2):
                assert_same(outcome(fast, aliased()), outcome(function, aliased()))
        else:
            with pytest.raises(Exception, match="shares memory"):
                fast(*aliased())
