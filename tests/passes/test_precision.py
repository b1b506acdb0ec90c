"""Weights in bfloat16 and int8."""

import os
import platform
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import ingot
from ingot import in_process
from ingot.dump import Dump
from ingot.ir.hot.quantized import Quantized
from ingot.options import Options
from ingot.pipeline import compile_program, make_plan, optimized
from tests.helpers.support import Interpreted, assert_same, import_source

LOSSES = {"bfloat16": 0.008, "int8": 0.025}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = (
            nn.Embedding(1003, 70),
            nn.GRU(70, 70),
            nn.Linear(70, 1003),
        )
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens))[0])


class Odd(nn.Module):
    """Every shape of tile, with remainders in the depth and the columns."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(131, n) for n in (5, 48, 100, 2200))
        self.convs = nn.ModuleList(
            [
                nn.Conv2d(33, 40, 3, 2, 1),
                nn.Conv2d(33, 32, 1),
                nn.Conv2d(33, 32, (1, 2), dilation=2),
            ]
        )

    def forward(self, x, image):
        return *(layer(x) for layer in self.layers), *(conv(image) for conv in self.convs)


def odd_inputs(rows):
    return torch.randn(rows, 131), torch.randn(2, 33, 7, 6)


def error(actual, expected):
    return float((torch.as_tensor(actual) - expected).norm() / expected.norm())


def products(module, inputs, **options):
    program = Options.parse(options).applied(import_source(module, inputs).program)
    calls = make_plan(program, Dump()).procedures[0].calls
    return [isinstance(x.kernel.hot_node.op, Quantized) for x in calls if x.kernel.hot_node]


FLAGS = ["", "-march=x86-64-v3", "-march=x86-64"] if platform.machine() == "x86_64" else [""]


@pytest.mark.slow
@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("precision", LOSSES)
@torch.no_grad()
def test_the_kernel_computes_what_the_interpreter_does(precision, flags, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ['CC']} {flags}")
    torch.manual_seed(0)
    module, rows = Odd(), ({0: torch.export.Dim("rows", min=1, max=999)}, None)
    captured = import_source(module, odd_inputs(3), rows)
    program = Options.parse({"precision": precision}).applied(captured.program)
    artifact = compile_program(program, dump=None, progress=lambda _: None)
    assert artifact.kernel_files == {"quantized"}
    models = [in_process.build_model(artifact, captured.conventions, threads=n) for n in (1, 3)]
    reference = Interpreted(captured)
    reference.entries = {"forward": list(optimized(program))[-1][1].entries[0]}
    for count in (1, 2, 3, 5, 6, 7, 16, 77, 203):
        inputs = odd_inputs(count)
        results = models[0](*inputs)
        assert_same(models[1](*inputs), results, rtol=0, atol=0)
        assert_same(results, reference(*inputs), rtol=1e-4, atol=1e-4)
        assert all(1e-5 < x < LOSSES[precision] for x in map(error, results, module(*inputs)))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="qemu-user is not installed")
@pytest.mark.parametrize("cpu", ["armv8-a", "armv8.2-a+dotprod"])
def test_arm_gives_the_same_int8_results(cpu, tmp_path):
    if not (compiler := shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("there is no compiler for aarch64")
    module, x = nn.Linear(131, 100), torch.randn(9, 131)
    ingot.build(module, (x,), out=tmp_path, precision="int8")
    expected = ingot.load(tmp_path)(x)
    np.save(tmp_path / "x.npy", x.numpy())
    make = [
        "make",
        "-B",
        "example",
        f"CC={compiler}",
        f"ARCH_FLAGS=-march={cpu}",
        "LDFLAGS=-static",
    ]
    for command in (
        make,
        ["qemu-aarch64", "-cpu", "max", "example", "model.ingot", "x.npy", "y.npy"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "size"), [("float32", 4), ("bfloat16", 2), ("int8", 1)])
@torch.no_grad()
def test_tied_weights_are_stored_once(precision, size, tmp_path):
    module, tokens = Tied(), torch.tensor([[0], [1002], [17]])
    ingot.build(module, (tokens,), out=tmp_path, precision=precision)
    weights = sum(x.numel() for x in module.parameters())
    assert (tmp_path / "model.ingot").stat().st_size < 1.25 * size * weights
    model = ingot.load(tmp_path)
    assert error(model(tokens), module(tokens)) < LOSSES.get(precision, 1e-5)
    with pytest.raises(ingot.InputError, match="index 1003 is out of bounds"):
        model(tokens + 1)


@pytest.mark.parametrize("precision", LOSSES)
@torch.no_grad()
def test_an_embedding_alone(precision, tmp_path):
    module, tokens = nn.Embedding(999, 65), torch.randint(999, (4, 5))
    ingot.build(module, (tokens,), out=tmp_path, precision=precision)
    assert (tmp_path / "model.ingot").stat().st_size < 0.55 * module.weight.nbytes
    assert error(ingot.load(tmp_path)(tokens), module(tokens)) < LOSSES[precision]


@torch.no_grad()
def test_zeros_stay_zeros_and_what_is_not_finite_shows():
    module, x = nn.Linear(70, 20, bias=False), torch.zeros(4, 70)
    x[1, 3], x[2, 69], x[3] = torch.nan, torch.inf, 1e30
    result = ingot.compile(module, (x,), precision="int8")(x)
    assert not result[0].any() and not result[1:3].isfinite().any()
    assert error(result[3] / 1e30, module(x)[3] / 1e30) < LOSSES["int8"]


def test_chosen_layers_stay_float32():
    module, tokens = Tied(), (torch.tensor([[0], [5]]),)
    assert products(module, tokens, precision="int8") == [True] * 3
    assert products(module, tokens, precision="int8", keep_float32="mix") == [False, False, True]
    assert products(module, tokens, precision="int8", keep_float32=["emb*"]) == [True, True, False]
    with pytest.raises(ingot.IngotError, match=r"'haed', which is no layer.*did you mean 'head'"):
        products(module, tokens, precision="int8", keep_float32="haed")


def test_formulas_are_not_weights():
    with pytest.warns(UserWarning, match="changes nothing"):
        found = products(lambda x: torch.fft.rfft(x).abs(), (torch.ones(3, 64),), precision="int8")
    assert found and not any(found)


def test_verify_allows_for_the_precision_and_the_jit_refuses_it():
    module, x = nn.Linear(70, 20), torch.randn(4, 70)
    assert ingot.verify(module, (x,), precision="int8").passed
    with pytest.raises(ingot.IngotError, match="the JIT reads them on each call"):
        ingot.jit(module, precision="int8")
