"""`ingot build` works when the package is installed far from the checkout."""

import os
import runpy
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import ingot
from tests.helpers.paths import ROOT
from tests.helpers.support import exports_objects
from tests.helpers.sweeps import sampled
from tests.helpers.tasks import SIZES, saved

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation"]


def run(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, **options)


@pytest.fixture
def repository(tmp_path):
    """A repository with what a commit of the working tree would hold."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path / "repository"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.slow
@exports_objects
@pytest.mark.parametrize("way", sampled(["git", "wheel"], 2))
def test_an_installed_ingot_builds_and_runs(way, repository, tmp_path):
    requirement = f"git+{repository.as_uri()}"
    if way == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, requirement)
    shutil.rmtree(repository)
    there = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import ingot; print(ingot.__file__)", **there)

    model, x = torch.nn.Linear(5, 3), torch.randn(2, 5)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    np.savez(tmp_path / "in.npz", x.numpy())
    run(site / "bin/ingot", "build", "model.pt2", "-o", "out", **there)
    run(site / "bin/ingot", "run", "out", "in.npz", "-o", "result.npz", **there)
    (result,) = np.load(tmp_path / "result.npz").values()
    torch.testing.assert_close(torch.from_numpy(result), model(x).detach())

    source = saved(tmp_path / "encoder", "BertModel", **SIZES)
    run(site / "bin/ingot", "build", source, "--task", "embed", "-o", "embed", **there)
    assert ingot.load(tmp_path / "embed")(["one text", "two"]).shape == (2, SIZES["hidden_size"])


@pytest.mark.parametrize("is_free_threaded", [False, True])
def test_only_a_python_with_a_gil_gets_the_stable_abi(is_free_threaded):
    with (
        mock.patch("setuptools.setup") as setup,
        mock.patch("sysconfig.get_config_var", {"Py_GIL_DISABLED": is_free_threaded}.get),
    ):
        runpy.run_path(ROOT / "setup.py")
    given = setup.call_args.kwargs
    (extension,) = given["ext_modules"]
    is_limited = "Py_LIMITED_API" in dict(extension.define_macros)
    assert {is_limited, extension.py_limited_api, bool(given["options"])} == {not is_free_threaded}


def test_without_a_compiler_zig_builds_the_extension(tmp_path):
    pytest.importorskip("ziglang")
    bare = {"cwd": ROOT, "env": {**os.environ, "CC": "no-such-compiler"}}
    folders = ["--build-lib", tmp_path, "--build-temp", tmp_path]
    run(sys.executable, "setup.py", "build_ext", *folders, **bare)
    run(sys.executable, "-c", "from _native import Caller", cwd=tmp_path / "ingot")
