"""Sizes at the limits, and a machine that fails in the middle of a build."""

import os
import resource
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ingot
from ingot.cli.application import execute
from tests.artifacts import models
from tests.helpers.support import assert_same

BUILD = ["build", f"{models.__file__}:other", "-o"]


@pytest.mark.sweep
@pytest.mark.parametrize("door", ["compile", "jit"])
def test_a_chain_of_20_000_operators(door):
    def chain(x):
        for _ in range(5_000):
            x = ((x.T + 1) * 3) % 17
        return x

    x = torch.arange(6.0).view(2, 3)
    fast = ingot.compile(chain, (x,)) if door == "compile" else ingot.jit(chain, fallback=False)
    for _ in range(2):
        assert_same(fast(x), chain(x))


@pytest.mark.sweep
@pytest.mark.parametrize("door", ["compile", "jit"])
def test_a_tensor_of_more_than_2_to_the_31_elements(door):
    def function(x, places):
        return x + 1, x.view(-1)[places], x.amax(0), x.T[-3:, -2:] * 2

    x = torch.zeros(2**16 + 3, 2**15, dtype=torch.uint8)
    places = torch.tensor([5, 2**31 - 1, 2**31, -1])
    x.view(-1)[places] = torch.tensor([1, 2, 3, 4], dtype=torch.uint8)
    fast = ingot.jit(function, fallback=False)
    fast = ingot.compile(function, (x, places)) if door == "compile" else fast
    for _ in range(2):
        assert all(map(torch.equal, fast(x, places), function(x, places)))


@pytest.fixture
def out(tmp_path):
    """A folder with a build in it, which must be as it was afterwards."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    ingot.build(*models.mlp(), out=(folder := tmp_path / "out"))
    before = contents()
    yield folder
    assert contents() == before


def compiler_that(does, tmp_path, monkeypatch):
    """It does that in place of compiling the kernels."""
    script = f'case "$*" in *kernels0.c*) {does};; esac; exec {os.environ["CC"]} "$@"'
    monkeypatch.setenv("CC", shlex.join(["sh", "-c", script, "cc"]))
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path / "cache"))


def test_a_compiler_that_is_killed(out, tmp_path, monkeypatch, capsys):
    compiler_that("kill -KILL $$", tmp_path, monkeypatch)
    assert execute([*BUILD, str(out)]) == 1
    assert "killed, as when memory runs out" in capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c(out, tmp_path, monkeypatch):
    compiler_that("kill -INT 0; sleep 9", tmp_path, monkeypatch)

    def as_in_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, "-m", "ingot", *BUILD, out]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=as_in_a_terminal)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "ingot: interrupted")
    assert "Traceback" not in done.stderr and not list(tmp_path.glob("cache/*/.ingot-draft-*"))


@pytest.mark.parametrize("room", [100, 40_000])
def test_files_that_cannot_be_written_whole(room, out):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ingot.ToolchainError, match=r"File too large|size limit"):
            ingot.build(torch.nn.Linear(200, 100).eval(), (torch.ones(200),), out=out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_cache_that_cannot_be_written_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("INGOT_CACHE_DIR", str(Path(__file__, "cache")))
    assert_same(ingot.compile(torch.neg, (torch.ones(2),))(torch.ones(2)), -torch.ones(2))
    (said,) = [record.getMessage() for record in caplog.records if record.name == "ingot"]
    assert "cannot write to the cache" in said and "INGOT_CACHE_DIR" in said
