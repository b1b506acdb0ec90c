"""The public Python interface, from a source to a running library."""

import collections
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from tests.helpers.support import assert_same

Result = collections.namedtuple("Result", "scores note size")


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x, gain=1):
        self.total += self.layer(x).sum(0) * gain
        x.neg_()
        return Result(self.total * 1, None, x.shape[0])

    def read(self):
        return self.total + 1


def test_the_public_names():
    errors = {"IngotError", "UnsupportedError", "InputError", "FormatError", "ToolchainError"}
    decompositions = {"Decompositions", "decomposition"}
    assert set(ingot.__all__) == {
        "Library",
        "Tokenizer",
        "compile",
        "build",
        "pack",
        "explain",
        "jit",
        "load",
        "profile",
        "synchronize",
        "verify",
        "Model",
        *decompositions,
        *errors,
    }
    assert all(issubclass(getattr(ingot, name), ingot.IngotError) for name in errors)


@torch.no_grad()
def test_compile_keeps_the_interface_and_the_state():
    module = Accumulator()
    model = ingot.compile(
        {"add": module, "read": module.read},
        {"add": {"x": torch.ones(1, 3), "gain": 2}},
        dynamic_shapes={"add": {"x": {0: Dim("rows", min=1, max=8)}}},
        threads=1,
    )
    assert isinstance(model, ingot.Model)
    for rows in (1, 8):
        ours = torch.randn(rows, 3)
        theirs = ours.clone()
        assert_same((model["add"](ours, gain=2), ours), (module(theirs, gain=2), theirs))
    assert_same(model["read"](), module.read())
    with pytest.raises(ingot.InputError, match="9"):
        model["add"](torch.ones(9, 3), 2)


@torch.no_grad()
def test_compile_freezes_the_weights():
    layer, x = nn.Embedding(4, 3), torch.tensor([3, 0])
    model, expected = ingot.compile(layer, x), layer(x)
    layer.weight.zero_()
    assert_same(model(x), expected)


def test_a_build_loads_without_torch_and_the_dump_has_each_stage(tmp_path):
    layer, x = nn.Linear(3, 2), torch.ones(1, 3)
    ingot.build(layer, (x,), out=str(tmp_path / "out"), name="tiny", dump=tmp_path / "dump")
    assert "aten.linear" in (tmp_path / "dump" / "00-aten.txt").read_text()
    assert (tmp_path / "dump" / "01-graph.txt").exists() and (tmp_path / "out" / "tiny.h").exists()
    script = (
        "import sys, numpy, ingot\n"
        "print(*ingot.load(sys.argv[1])(numpy.ones((1, 3), 'float32'))[0])\n"
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "out"], text=True)
    assert_same(torch.tensor(np.array(printed.split(), np.float32)), layer(x)[0].detach())


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (
            {"thread": 2},
            r"did you mean 'threads'.*dump, gradients, keep_float32, precision, task, threads",
        ),
        ({"dynamic_axes": {}}, "did you mean 'dynamic_shapes'"),
        ({"example_input": ()}, "did you mean 'example_inputs'"),
        ({"target": "wasm32"}, "only ingot.build"),
        ({"dump": "~/dump"}, "home folder in full"),
        ({"dynamic_shapes": {0: torch.export.Dim.AUTO}}, "put the axes under one"),
        ({"threads": 0}, "from 1 to"),
        ({"threads": True}, "from 1 to"),
        ({"precision": "float8"}, "float32"),
        ({"dump": True}, "path of a folder"),
    ],
)
def test_wrong_options(options, text):
    with pytest.raises(ingot.IngotError, match=text):
        ingot.compile(torch.neg, torch.ones(1), **options)


def test_a_compiled_model_is_neither_a_source_nor_a_path():
    model = ingot.Model.__new__(ingot.Model)
    with pytest.raises(ingot.IngotError, match="compiled already"):
        ingot.compile(model, torch.ones(1))
    with pytest.raises(ingot.IngotError, match="give a path"):
        ingot.load(None)


def test_an_axis_that_is_tied_to_a_static_one_gets_a_remedy():
    shapes = ({0: torch.export.Dim.DYNAMIC}, None)
    with pytest.raises(ingot.IngotError, match="dynamic there too"):
        ingot.compile(torch.dot, (torch.ones(3), torch.ones(3)), dynamic_shapes=shapes)


def test_a_request_is_checked_before_the_model_is_run(tmp_path):
    calls = []
    with pytest.raises(ingot.IngotError, match="not a name"):
        ingot.build(calls.append, torch.ones(1), out=tmp_path / "out", name="not a name")
    assert not calls and not (tmp_path / "out").exists()


def test_an_unsupported_model_leaves_its_graph_in_the_dump_and_no_build(tmp_path):
    with pytest.raises(ingot.UnsupportedError, match="eig"):
        ingot.build(torch.linalg.eigvals, torch.ones(2, 2), out=tmp_path / "out", dump=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["00-aten.txt"]


def test_a_constant_argument_is_checked_on_every_call():
    def scaled(x, rate, y, name):
        return x * rate + y * len(name)

    x = torch.arange(3.0)
    model = ingot.compile(scaled, (x, 1, x, "ab"))
    assert model(x.numpy(), 1, -x.numpy(), "ab").tolist() == [0, -1, -2]
    assert torch.equal(model(x, np.int64(1), x, name="ab"), model(x, 1, x, "ab"))
    for rate, name in (2, "ab"), (True, "ab"), (1.0, "ab"), (1, "a"):
        with pytest.raises(ingot.InputError, match="but the model was compiled with"):
            model(x, rate, x, name)
