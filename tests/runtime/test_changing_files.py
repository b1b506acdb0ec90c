"""An open model does not depend on its files, and holds their weights once."""

import copy
import errno
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ingot
from ingot.artifacts.file import memory
from ingot.runtime import private_code
from ingot.runtime.model import program_of

X = torch.linspace(-1, 1, 1024).view(2, 512)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """Two folders with different code and weights, and eager's answer for the first."""
    root = tmp_path_factory.mktemp("builds")
    first, second = nn.Linear(512, 512), nn.Sequential(nn.Tanh(), nn.Linear(512, 100))
    ingot.build(first.eval(), (X,), out=root / "first")
    ingot.build(second.eval(), (X,), out=root / "second")
    return root / "first", root / "second", first(X).detach()


@pytest.fixture
def live(builds, tmp_path):
    return shutil.copytree(builds[0], tmp_path / "live")


@pytest.fixture
def expected(builds):
    return builds[2]


def refuse(*_):
    raise OSError(errno.EACCES, "Permission denied")


WATCHER = """
import copy, os, pickle, shutil, sys, ingot
live, new, x, has_memfd = pickle.load(sys.stdin.buffer)
if not has_memfd:
    vars(os).pop("memfd_create", None)
model, results = ingot.load(live), []
for change in (shutil.copyfile, lambda _, file: open(file, "wb").close()):
    for name in ("model.ingot", "libmodel.so"):
        change(new / name, live / name)
    results += [model(x), copy.copy(model)(x)]
pickle.dump((results, model), sys.stdout.buffer)
"""


@pytest.mark.parametrize("has_memfd", [True, False])
def test_a_folder_may_be_copied_over_and_cut_short(builds, live, expected, tmp_path, has_memfd):
    (temporary := tmp_path / "temporary").mkdir()
    printed = subprocess.check_output(
        [sys.executable, "-c", WATCHER],
        input=pickle.dumps((live, builds[1], X.numpy(), has_memfd)),
        env={**os.environ, "TMPDIR": str(temporary)},
    )
    results, unpickled = pickle.loads(printed)
    np.testing.assert_allclose([*results, unpickled(X.numpy())], [expected] * 5, atol=1e-5)
    assert not list(temporary.iterdir())


@on_linux
def test_no_temporary_folder_is_needed(live, expected, monkeypatch):
    monkeypatch.setattr(private_code, "_from_temporary_folder", refuse)
    model = ingot.load(live)
    torch.testing.assert_close(model(X), expected)
    assert str(live) not in Path("/proc/self/maps").read_text()


def test_where_no_copy_may_run_the_library_is_loaded_in_place(live, expected, monkeypatch, caplog):
    monkeypatch.setattr(private_code, "_from_memory", refuse)
    monkeypatch.setattr(private_code, "_from_temporary_folder", refuse)
    torch.testing.assert_close(ingot.load(live)(X), expected)
    assert "do not write to that file" in caplog.text


def test_each_file_is_read_once(live, expected, monkeypatch):
    def read_and_empty(path, *, mapped):
        content = load_file(path, mapped=mapped)
        for name in ("model.ingot", "libmodel.so"):
            (live / name).write_bytes(b"")
        return content

    load_file = memory.load_file
    monkeypatch.setattr(memory, "load_file", read_and_empty)
    torch.testing.assert_close(ingot.load(live)(X), expected)


def test_a_file_that_shrinks_while_it_is_read_is_refused(live, monkeypatch):
    def cut_and_allocate(size):
        os.truncate(live / "model.ingot", size // 2)
        return allocate(size)

    allocate = memory.allocate
    monkeypatch.setattr(memory, "allocate", cut_and_allocate)
    with pytest.raises(ingot.FormatError, match="cut short"):
        ingot.load(live)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_flipped_bit_is_refused(live, mapped):
    content = bytearray((live / "model.ingot").read_bytes())
    content[len(content) // 2] ^= 0x40
    (live / "model.ingot").write_bytes(content)
    with pytest.raises(ingot.FormatError, match=r"model\.ingot is damaged: the weights do not"):
        ingot.load(live, mapped=mapped)


def test_a_pipe_is_refused_without_waiting(live):
    (live / "model.ingot").unlink()
    os.mkfifo(live / "model.ingot")
    with pytest.raises(ingot.FormatError, match="is not an Ingot file"):
        ingot.load(live)


@on_linux
def test_a_mapped_model_uses_the_files_pages(live, expected):
    model = ingot.load(live, mapped=True)
    assert str(live / "model.ingot") in Path("/proc/self/maps").read_text()
    shutil.rmtree(live)
    for each in (model, copy.copy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each(X), expected)
    with pytest.raises(ingot.IngotError, match="mapped is 'no'"):
        ingot.load(live, mapped="no")


def test_a_pickle_never_comes_back_as_a_mapped_model(live):
    mapped = ingot.load(live, mapped=True)
    assert program_of(pickle.loads(pickle.dumps(mapped))) is not program_of(mapped)


PEAK = """
import re, sys, numpy, ingot
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
ingot.load(sys.argv[1], threads=1)(numpy.ones((1, 4096), "f4"))
print(peak() - before)
"""


@on_linux
def test_peak_memory_holds_the_weights_once(tmp_path):
    ingot.build(nn.Linear(4096, 2048).eval(), (torch.ones(1, 4096),), out=tmp_path)
    growth = int(subprocess.check_output([sys.executable, "-c", PEAK, tmp_path]))
    assert 0.8 < growth / (tmp_path / "model.ingot").stat().st_size < 1.3


def test_compiling_makes_no_copy_of_the_weights_beside_the_models_own():
    """NumPy's arrays are traced, and the model's memory is not."""
    layer, x = nn.Linear(4096, 2048).eval(), torch.ones(1, 4096)
    ingot.compile(layer, (x,))  # Imports would count.
    tracemalloc.start()
    try:
        model = ingot.compile(layer, (x,))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < layer.weight.nbytes / 2
    torch.testing.assert_close(model(x), layer(x).detach(), atol=1e-4, rtol=1e-4)
