"""Weights in bfloat16, int8 and int4, for inputs that are rounded on each call."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import ingot
from ingot.ir.dtypes import DType
from ingot.ir.primitives import Constant
from ingot.ir.program import Precision
from ingot.passes.quantize.layers import nodes_of
from ingot.pipeline import optimized
from tests.helpers.quantization import CPU_FLAGS, Lowered, error, use_flags
from tests.helpers.support import assert_same, backends, import_source

LOSSES = {"bfloat16": 0.008, "int8": 0.025, "int4": 0.12}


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
        self.deep = nn.Linear(9001, 70)
        self.convs = nn.ModuleList(
            [
                nn.Conv2d(33, 40, 3, 2, 1),
                nn.Conv2d(33, 32, 1),
                nn.Conv2d(33, 32, (1, 2), dilation=2),
            ]
        )

    def forward(self, x, image, long):
        images = (conv(image) for conv in self.convs)
        return *(layer(x) for layer in self.layers), *images, self.deep(long)


def odd_inputs(rows):
    return torch.randn(rows, 131), torch.randn(2, 33, 7, 6), torch.randn(29, 9001)


def products(module, inputs, **options):
    return [kind == "Quantized" for kind in Lowered(module, inputs, **options).kinds]


@pytest.mark.slow
@pytest.mark.parametrize("flags", CPU_FLAGS)
@pytest.mark.parametrize("precision", LOSSES)
@torch.no_grad()
def test_the_kernel_computes_what_the_interpreter_does(precision, flags, monkeypatch):
    use_flags(monkeypatch, flags)
    torch.manual_seed(0)
    module, rows = Odd(), ({0: torch.export.Dim("rows", min=1, max=999)}, None, None)
    lowered = Lowered(module, odd_inputs(3), rows, precision=precision)
    assert lowered.kinds.count("Quantized") >= len(lowered.kinds) - 1  # One may suit Winograd.
    models, reference = [lowered.compiled(n) for n in (1, 3)], lowered.interpreted()
    for count in (1, 2, 3, 5, 6, 7, 16, 77, 303):
        inputs = odd_inputs(count)
        results = models[0](*inputs)
        assert_same(models[1](*inputs), results, rtol=0, atol=0)
        assert_same(results, reference(*inputs), rtol=1e-4, atol=1e-4)
        assert all(1e-5 < x < LOSSES[precision] for x in map(error, results, module(*inputs)))
    if not flags:
        assert_same(lowered.executed()(*inputs), results, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="qemu-user is not installed")
@pytest.mark.parametrize("cpu", ["armv8-a", "armv8.2-a+dotprod", "armv8.2-a+dotprod+i8mm"])
@pytest.mark.parametrize("kind", ["int8", "int4", "calibrated"])
def test_arm_gives_the_same_integers(cpu, kind, tmp_path):
    if not (compiler := shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("there is no compiler for aarch64")
    module, x = nn.Linear(131, 100), torch.randn(9, 131)
    options = {"precision": kind}
    if kind == "calibrated":
        layers = nn.Conv2d(3, 84, 3, padding=1), nn.Conv2d(84, 84, 3, padding=1, groups=84)
        module, x = nn.Sequential(*layers, nn.Conv2d(84, 20, 1)), torch.randn(1, 3, 7, 9)
        options = {"precision": "int8", "calibration": [x]}
    ingot.build(module, (x,), out=tmp_path, **options)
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
@pytest.mark.parametrize(
    ("precision", "size"), [("float32", 4), ("bfloat16", 2), ("int8", 1), ("int4", 1)]
)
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


@pytest.mark.slow
@torch.no_grad()
def test_winograds_method_takes_a_filter_of_bfloat16():
    module, x = nn.Conv2d(256, 256, 3, padding=1), torch.randn(1, 256, 16, 16)
    x[0, 0, 0, 0] = torch.inf
    lowered = Lowered(module, (x,), precision="bfloat16")
    assert lowered.kinds == ["Conv"] and lowered.plan().weights.size < 0.51 * module.weight.nbytes
    module.weight.copy_(module.weight.bfloat16())
    assert_same(lowered.compiled()(x), module(x), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_a_model_in_bfloat16_takes_the_dot_products_only_where_nothing_is_rounded():
    embed, head = nn.Embedding(300, 70).bfloat16(), nn.Linear(70, 300, bias=False)
    head.weight, other = embed.weight, nn.Linear(70, 40).bfloat16()

    class Mixed(nn.ModuleList):
        def forward(self, tokens):
            wide = self[3](tokens)
            return head(embed(tokens)), nn.functional.linear(wide, other.weight.float()), wide

    module, tokens = Mixed([embed, head, other, nn.Embedding(300, 70)]), torch.arange(0, 300, 9)
    lowered = Lowered(module, (tokens,))
    assert lowered.kinds == ["Quantized", "Matmul"]
    assert lowered.plan().weights.size < 1.1 * sum(x.nbytes for x in module.parameters())
    torch.testing.assert_close(lowered.compiled()(tokens), module(tokens))


@torch.no_grad()
def test_samples_let_int4_make_up_for_its_errors(tmp_path):
    torch.manual_seed(0)
    module, mixing = nn.Linear(256, 128, bias=False), torch.randn(24, 256)
    x, *samples = (torch.randn(64, 24) @ mixing + 0.05 * torch.randn(64, 256) for _ in range(9))
    plain, compensated = (
        error(Lowered(module, (x,), precision="int4", calibration=y).interpreted()(x), module(x))
        for y in (None, samples)
    )
    assert compensated < plain / 3 and plain < 0.08


def test_the_layers_that_int4_would_harm_most_keep_8_bits():
    torch.manual_seed(0)
    module = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))
    module[5].weight.data[:, ::64] *= 8
    lowered = Lowered(module, (torch.randn(1, 128),), precision="int4")
    assert [x.layer for x in lowered.choices if x.arithmetic == "int8"] == ["5"]
    assert [x.rounding.name for x in lowered.products].count("NIBBLES_BY_64") == 15


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.ModuleList(nn.Linear(40, n, bias=n != 16) for n in (32, 16, 48))
        self.odd, self.gate = nn.Linear(40, 20), nn.Linear(40, 16)

    def forward(self, x):
        return *(layer(x) for layer in (*self.plain, self.odd)), self.gate(x).sigmoid()


@pytest.mark.parametrize(
    "precision", ["int8", *(pytest.param(x, marks=pytest.mark.slow) for x in ("bfloat16", "int4"))]
)
@torch.no_grad()
def test_products_of_one_input_are_joined_and_give_the_same(precision):
    module, x = Siblings(), torch.randn(2, 5, 40)
    assert sum(products(module, (x,), precision=precision)) == 3
    joined = ingot.compile(module, (x,), precision=precision)(x)
    apart = ingot.compile(
        lambda *xs: [f(x) for f, x in zip(module.plain, xs, strict=True)],
        (x, x + 0, x + 0),
        precision=precision,
    )
    assert_same(list(joined[:3]), apart(x, x, x), rtol=0, atol=0)
    assert all(error(a, b) < LOSSES[precision] for a, b in zip(joined, module(x), strict=True))


@torch.no_grad()
def test_a_weight_that_is_also_used_alone_is_not_joined():
    module, x = Siblings(), torch.randn(3, 40)
    module.forward = lambda x: (module.plain[0](x), module.plain[1](x), module.plain[1](x.sin()))
    assert sum(products(module, (x,), precision="int8")) == 3


@pytest.mark.parametrize(("rows", "is_exact"), [(3, True), (3, False), (20, True)])
@torch.no_grad()
def test_weights_take_16_bits_for_few_rows_if_nothing_is_lost(rows, is_exact):
    module = nn.Sequential(nn.Embedding(50, 40), nn.Linear(40, 50, bias=False))
    module[1].weight = module[0].weight
    module = module.bfloat16().float() if is_exact else module
    tokens = torch.arange(rows)
    captured = import_source(module, (tokens,))
    program = replace(captured.program, precision=Precision(decodes=True))
    *_, (_, last) = optimized(program)
    (weight,) = {x.op.weight for x in nodes_of(last) if isinstance(x.op, Constant)}
    assert (weight.dtype is DType.bfloat16) == (is_exact and rows == 3)
    for model in backends(replace(captured, program=program)).values():
        assert_same(model(tokens), module(tokens))
