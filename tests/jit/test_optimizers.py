"""PyTorch's optimizers and its clipping of gradients, under `torch.compile`."""

import copy
import functools
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import ingot
from ingot import torch_compat
from ingot.lower.ops import RULES
from tests.helpers.support import assert_same

OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "adamw": optim.AdamW,
}


def compiled(function, segments):
    return torch.compile(function, backend="ingot", options={"fallback": False, "dump": segments})


@pytest.fixture
def in_float64():
    """Dynamo corrects Adam's bias in the default dtype, where eager uses Python's floats."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_clipped_step_matches_eager(name, foreach, tmp_path):
    def train(net, wrap):
        optimizer = OPTIMIZERS[name](net.parameters(), lr=0.05, foreach=foreach)
        step = wrap(optimizer.step, tmp_path / "step")
        clip = wrap(nn.utils.clip_grad_norm_, tmp_path / "clip")
        norms = []
        for x in batches:
            optimizer.zero_grad()
            net(x).square().sum().backward()
            norms.append(clip(list(net.parameters()), 0.5, foreach=foreach))
            step()
        states = [dict(sorted(x.items())) for x in optimizer.state.values()]
        return norms, [x.detach() for x in net.parameters()], states

    net, batches = nn.Linear(4, 3), torch.randn(3, 5, 4)
    assert_same(train(copy.deepcopy(net), compiled), train(net, lambda function, _: function))
    assert {x.name for x in tmp_path.iterdir()} == {"step", "clip"}


def test_the_whole_foreach_family_has_rules():
    family = (x for x in torch_compat.aten_operators() if str(x).startswith("aten._foreach_"))
    functional = (x for x in family if torch_compat.is_functional(x) and "native" not in str(x))
    assert [str(x) for x in functional if x not in RULES] == []


def test_each_foreach_operator_matches_eager():
    calls = []

    def record(operator, args, kwargs):
        # Fake tensors do not take a tensor of scalars, so `own_rules.py` alone tests those.
        if "_foreach_" in str(operator) and "Tensor scalars" not in torch_compat.schema(operator):
            calls.append(functools.partial(operator, *args, **kwargs))
        return operator(*args, **kwargs)

    samples = Path(__file__).parents[1] / "lower/policy/rule_samples/foreach.py"
    with torch_compat.intercepted(record):
        for call in runpy.run_path(str(samples))["CALLS"]:
            call()

    def every(x):
        return x + 1, [call() for call in calls]

    inputs = (torch.ones(1),)
    assert_same(ingot.compile(every, inputs)(*inputs), every(*inputs))
