"""Builds for other machines, and runs what was built."""

import functools
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import ingot
from benchmarks.workloads import WORKLOADS
from ingot.toolchain.compiler import zig_arguments
from ingot.toolchain.targets import TARGETS

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def need(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


def need_x86():
    need("qemu-x86_64")
    if platform.machine() != "x86_64":
        pytest.skip("this machine has no C library for x86-64")


def zig():
    if not (package := importlib.util.find_spec("ziglang")):
        pytest.skip("the zig extra is not installed")
    return Path(package.origin).with_name("zig")


def zig_cc(target):
    return [zig(), *zig_arguments(TARGETS[target]), "-O2"]


def without_cc():
    return mock.patch.dict(os.environ, CC="")


def run(*command, cwd=None, status=0, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def peaks(input):
    """A program with a loop, a branch, a growing list and sizes from data."""
    levels, found = input.flatten(), []
    while len(levels) > 0:
        found.append(levels.max() if len(found) % 2 else levels.mean())
        levels = levels[levels < levels.max() - 0.5]
    return torch.nn.functional.pad(torch.stack(found), (0, 20 - len(found)))[None]


@functools.cache
def workload(name):
    """Its source, inputs and outputs."""
    if name == "peaks":
        x = torch.randn(1, 1, 49, 10, generator=torch.Generator().manual_seed(0))
        return peaks, (x,), [peaks(x)]
    with torch.no_grad():
        module, inputs = WORKLOADS[name]()
        return torch.export.export(module, inputs), inputs, [module(*inputs)]


def build_with_cc(name, target, out, **options):
    source, inputs, _ = workload(name)
    example = tuple(x / 3 for x in inputs) if source is peaks else None
    ingot.build(source, example, out=out, target=target, **options)


def build(name, target, out, **options):
    with without_cc():
        build_with_cc(name, target, out, **options)
    return out


def assert_close(actual, expected, limit=1e-4):
    for ours, eager in zip(actual, expected, strict=True):
        assert ours.shape == eager.shape
        assert np.linalg.norm(ours - eager.numpy()) <= limit * np.linalg.norm(eager)


def run_example(launch, folder, inputs, count=1, file="model.ingot", status=0):
    """Gives the outputs of the folder's example, or if it is to fail, what it said."""
    names = [f"in{at}.npy" for at in range(len(inputs))], [f"out{at}.npy" for at in range(count)]
    for name, tensor in zip(names[0], inputs, strict=True):
        np.save(folder / name, tensor.numpy())
    done = run(*launch, "--threads", "2", file, *names[0], *names[1], cwd=folder, status=status)
    return done.stderr if status else [np.load(folder / name) for name in names[1]]


def run_in_node(loader, file, inputs):
    need("node")
    given = [{"data": x.flatten().tolist(), "shape": x.shape} for x in inputs]
    (loader.parent / "inputs.json").write_text(json.dumps(given))
    printed = run("node", HERE / "run.mjs", loader, file, loader.parent / "inputs.json").stdout
    result = json.loads(printed)
    assert result["again"] == result["outputs"]
    return [np.reshape(x["data"], x["shape"]) for x in result["outputs"]], result["errors"]


def declared(folder, name="model"):
    return set(re.findall(rf"\b({name}_\w+)\(", (folder / f"{name}.h").read_text()))


def commands_in(guide):
    """Its blocks of shell commands."""
    return re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / guide).read_text(), re.M | re.S)
