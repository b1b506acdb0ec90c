"""The zoo's comparison can fail."""

import math

import pytest
import torch

from tests.zoo.cases import BATCH, given, normal
from tests.zoo.judging import WrongError, check_case, compare

INPUTS = given(input=normal(BATCH, 8))
FAULTS = {
    "slightly off": lambda y: y * 1.0001,
    "off for one size": lambda y: y + (len(y) == 1),
    "not a number": lambda y: y.index_fill(1, torch.tensor(0), math.nan),
    "another shape": lambda y: y[None],
    "another dtype": lambda y: y.double(),
    "no output": lambda y: (),
}


@torch.no_grad()
def test_only_a_faithful_model_of_a_responsive_module_passes():
    module = torch.nn.Linear(8, 4)
    check_case(module, INPUTS)
    assert 0 < compare(lambda input: module(input) * 1.000001, module, INPUTS) < 1e-5
    for fault in FAULTS.values():
        with pytest.raises(WrongError):
            compare(lambda input, fault=fault: fault(module(input)), module, INPUTS)
    module.weight.zero_()
    with pytest.raises(ValueError, match="change eager's outputs by only"):
        check_case(module, INPUTS)
