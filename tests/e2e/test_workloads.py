"""The benchmark's small models, and its large architectures with random weights, as builds."""

import re
import subprocess

import numpy as np
import pytest
import torch
import transformers
from torch.export import Dim

import ingot
from benchmarks import footprint
from benchmarks.workloads import WORKLOADS, Pretrained, tokens
from tests.helpers.paths import ROOT
from tests.helpers.sweeps import sampled


def relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected.numpy()) / np.linalg.norm(expected.numpy()))


def assert_ships(folder, most_kilobytes):
    library = folder / "libmodel.so"
    assert footprint.stripped_size(library) <= most_kilobytes * 1000
    needs = {name.split(".")[0] for name in footprint.needed_libraries(library)}
    assert needs <= {"libc", "libm", "libpthread"}


@pytest.mark.parametrize("title", sampled(["MiniLM", "ResNet-50"], 2))
@torch.no_grad()
def test_a_library_is_as_small_as_the_readme_says(title, tmp_path):
    """A tenth more is allowed, for other compilers and instruction sets."""
    claim = re.search(rf"{title} (?:compiles )?to (\d+) KB", (ROOT / "README.md").read_text())
    ingot.build(*WORKLOADS[title.lower().replace("-", "")](), out=tmp_path)
    assert_ships(tmp_path, 1.1 * int(claim[1]))
    (tmp_path / "model.ingot").unlink()


@pytest.mark.parametrize(("name", "kilobytes"), [("policy_mlp", 40), ("keyword_cnn", 65)])
def test_a_c_program_gets_eagers_answer_from_a_small_library(name, kilobytes, tmp_path):
    module, (x,) = WORKLOADS[name]()
    ingot.build(module, (x,), out=tmp_path)
    assert_ships(tmp_path, kilobytes)
    np.save(tmp_path / "x.npy", x.numpy())
    compile_command = ["cc", "-std=c99", "example.c", "libmodel.a", "-lm", "-pthread", "-o", "app"]
    subprocess.run(compile_command, cwd=tmp_path, check=True)
    subprocess.run(["./app", "model.ingot", "x.npy", "y.npy"], cwd=tmp_path, check=True)
    assert relative_error(np.load(tmp_path / "y.npy"), module(x).detach()) < 1e-4


@pytest.mark.slow
@torch.no_grad()
def test_one_build_of_an_encoder_serves_every_length_and_batch(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        hidden_size=96, num_hidden_layers=2, num_attention_heads=3, intermediate_size=200
    )
    module = Pretrained(transformers.BertModel(config), "input_ids", "attention_mask").eval()
    axes = {0: Dim("batch", min=1, max=9), 1: Dim("length", min=1, max=512)}
    example = tokens(7), torch.ones(1, 7, dtype=torch.long)
    ingot.build(module, example, out=tmp_path, dynamic_shapes=((axes, axes),))
    assert_ships(tmp_path, 100)
    model = ingot.load(tmp_path)
    for batch, length in [(1, 1), (1, 2), (9, 1), (3, 17), (2, 129), (1, 512), (9, 64)]:
        ids = torch.randint(20000, (batch, length))
        mask = (torch.arange(length) <= torch.randint(length, (batch, 1))).long()
        assert relative_error(model(ids.numpy(), mask.numpy()), module(ids, mask)) < 1e-4
    for shape, word in [((1, 513), "513"), ((10, 4), "10")]:
        with pytest.raises(ingot.InputError, match=word):
            model(np.ones(shape, np.int64), np.ones(shape, np.int64))
    with pytest.raises(ingot.InputError, match=r"99999.*embedding"):
        model(np.full((1, 4), 99999), np.ones((1, 4), np.int64))


@pytest.mark.slow
@torch.no_grad()
def test_a_residual_network(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(hidden_sizes=[32, 64, 96], depths=[2, 1, 2], num_labels=10)
    module = Pretrained(transformers.ResNetForImageClassification(config), "pixel_values").eval()
    image = torch.randn(2, 3, 65, 48)
    ingot.build(module, (image,), out=tmp_path)
    assert_ships(tmp_path, 91)
    assert relative_error(ingot.load(tmp_path)(image.numpy()), module(image)) < 1e-4
