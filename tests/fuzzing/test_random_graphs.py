"""Generated C against the interpreter, on random Graphs."""

import dataclasses
import platform
import re
import shutil

import pytest

from tests.fuzzing import graphs, networks
from tests.helpers.sweeps import sampled


@pytest.mark.parametrize("seed", sampled(range(60), 3))
def test_native(seed):
    graphs.check(seed)


def test_a_product_of_empty_tensors():
    graphs.check(2239)


@pytest.mark.parametrize("seed", sampled(range(200), 3))
def test_generic_kernels(seed):
    graphs.check(seed, way="generic")


def test_compiled_kernels_in_a_runtime():
    for seed in range(8):
        graphs.check(seed, way="in_its_runtime")


@pytest.mark.parametrize("compiler", ["clang", "gcc -march=x86-64-v3", "gcc -march=x86-64"])
@pytest.mark.parametrize("seed", sampled(range(100, 120), 3))
def test_other_compilers_and_vector_widths(compiler, seed, monkeypatch):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"{compiler} is not installed")
    if "x86" in compiler and platform.machine() != "x86_64":
        pytest.skip("this machine is not x86-64")
    monkeypatch.setenv("CC", f"{compiler} -Wall -Wextra -Werror")
    graphs.check(seed)


def test_a_planted_error_is_caught(monkeypatch):
    compile_program = graphs.compile_program

    def with_wrong_sign(*args, **kwargs):
        artifact = compile_program(*args, **kwargs)
        sources = {
            name: re.sub(r"(= t\d+) - ", r"\1 + ", c) for name, c in artifact.sources.items()
        }
        return dataclasses.replace(artifact, sources=sources)

    monkeypatch.setattr(graphs, "compile_program", with_wrong_sign)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        for seed in range(20):
            graphs.check(seed)


@pytest.mark.parametrize("seed", sampled(range(40), 8))
def test_networks_of_large_layers(seed):
    networks.check(seed)
