"""The fusion tests and the edge cases of the CPU, on a GPU."""

import pytest
import torch

import ingot
from ingot.backends.gpu.drivers.device import headers_for
from tests.backends.gpu.emulator import ARCHITECTURES, nvrtc_report
from tests.helpers.edge_cases import CASES, MUST_RAISE
from tests.helpers.jit import DOORS, assert_agrees, outcome, through_jit
from tests.helpers.support import assert_same
from tests.helpers.sweeps import sampled
from tests.jit.test_fusion import PROGRAMS, random_inputs

ALL_BY_PYTORCH = "attention_row_with_nothing_visible"
ALIASED = "aliased_inputs_with_offset"
LAUNCHES = {"lstm_cell": 4, "multiplicative_cell": 4, "empty": 0}
"""Forward and backward, where they differ from the CPU's calls: matmuls are PyTorch's."""


def assert_compiles_without_spills(gpu):
    if gpu.opened.driver.compiler.dialect == "cuda.h":
        pytest.importorskip("cuda.bindings.nvrtc")
        for text in gpu.sources:
            for architecture in ARCHITECTURES:
                nvrtc_report(text, headers_for("cuda.h"), architecture)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("door", sampled(reversed(DOORS), 2))
def test_values_and_launches(name, door, gpu):
    make, shapes, forward, backward = PROGRAMS[name]
    eager = gpu.made(make)
    fast = DOORS[door](eager)
    assert_agrees(fast, eager, lambda: gpu.made(random_inputs(shapes)), rtol=1e-4, atol=1e-5)
    calls = 1 if door == "ingot.jit" else 2  # Its first is eager.
    most = calls * LAUNCHES.get(name, forward + backward)
    assert min(1, most) <= gpu.launches <= most
    assert_compiles_without_spills(gpu)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != ALIASED])
def test_an_edge_case_agrees_with_eager(name, gpu):
    function = gpu.made(CASES[name])[0]
    tolerances = {"atol": 2e-3, "rtol": 0} if name == "layer_norm_far_from_zero" else {}
    assert_agrees(through_jit(function), function, lambda: gpu.made(CASES[name])[1], **tolerances)
    assert gpu.launches or name == ALL_BY_PYTORCH


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.filterwarnings("ignore:ingot.jit runs")
def test_inputs_that_share_memory_are_right_or_refused(door, one_gpu):
    def aliased():
        return one_gpu.made(CASES[ALIASED])[1]

    function = CASES[ALIASED]()[0]
    fast = DOORS[door](function, fallback=True)
    assert_agrees(fast, function, lambda: [x.clone() for x in aliased()])
    outcomes = [(torch.manual_seed(0), outcome(x, aliased()))[1] for x in (fast, function)]
    assert_same(*outcomes)


@pytest.mark.parametrize("name", MUST_RAISE)
@pytest.mark.parametrize("door", DOORS)
def test_a_fault_is_reported_once_at_the_next_check(name, door, gpu):
    function, inputs = gpu.made(MUST_RAISE[name])
    fast = DOORS[door](function)
    harmless = [x if x.is_floating_point() else torch.ones_like(x) for x in inputs]
    assert_agrees(fast, function, lambda: harmless)
    for check in (ingot.synchronize, lambda: fast(*harmless)):
        fast(*inputs).cpu()
        with pytest.raises(ingot.InputError, match=r"index -?\d is out of bounds|division by zero"):
            check()
    assert_agrees(fast, function, lambda: harmless)
