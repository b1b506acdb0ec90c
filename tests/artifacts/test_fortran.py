"""The Fortran module of a build folder."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ingot
from examples import forces
from ingot.artifacts.folder.build import build_folder
from ingot.artifacts.folder.fortran import module_name
from ingot.backends.artifact import EntrySummary, PortSummary
from tests.helpers.support import assert_same
from tests.runtime import sample

STRICT = ("-std=f2008", "-Wall", "-Wextra", "-Werror")
TWO_BUILDS = """
use model_module
use other_module, only: other_model => ingot_model, other_session => ingot_session
type(ingot_model) :: model
type(ingot_session) :: session
type(other_model) :: other
type(other_session) :: second
real, target :: x(4, 1) = 1, y(4, 1), z(4, 1)
call model%open("model/model.ingot")
call other%open("other/other.ingot")
call session%create(model)
call second%create(other)
call session%run([ingot_array(x)], [ingot_array(y)])
call second%run([ingot_array(y)], [ingot_array(z)])
print *, z
end
"""


def gfortran(*arguments, cwd):
    if not shutil.which("gfortran"):
        pytest.skip("gfortran is not installed")
    return subprocess.run(["gfortran", *arguments], cwd=cwd, capture_output=True, text=True)


class Parts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor(0))

    def forward(self, x):
        return (2 * x).t()

    def tally(self, step):
        return self.total.add_(step) * 1

    def turn(self, z):
        return z * 1j

    def positive(self, x):
        return x[x > 0]


def test_a_fortran_program_uses_the_whole_interface(tmp_path):
    parts = Parts().eval()
    inputs = {
        "forward": (torch.ones(3, 4),),
        "tally": (torch.tensor(1),),
        "turn": (torch.ones(2, dtype=torch.complex64),),
        "positive": (torch.ones(300),),
    }
    sources = {name: getattr(parts, name) for name in inputs}
    shapes = {"forward": ({0: torch.export.Dim("rows", max=9)},)}
    ingot.build(sources, inputs, dynamic_shapes=shapes, out=tmp_path)
    program = Path(__file__).with_name("fortran_checks.f90")
    files = ("model.f90", program, "libmodel.a", "-pthread")
    assert gfortran(*STRICT, "-O2", *files, "-o", "app", cwd=tmp_path).stderr == ""
    done = subprocess.run(["./app"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.returncode, "absent" in done.stderr) == ("done\n", 1, True)
    module, header = ((tmp_path / x).read_text() for x in ("model.f90", "model.h"))
    for function in set(re.findall(r"\bmodel_(\w+)\(", header)):
        assert re.search(rf"\bc_{function}(_at)?\b", module.partition("\ncontains")[2])


def test_the_example_gives_the_energies_and_forces_of_eager(tmp_path):
    potential = forces.build(tmp_path)
    files = ("potential.f90", Path(forces.__file__).with_suffix(".f90"), "libpotential.a")
    assert gfortran(*STRICT, "-O2", *files, "-pthread", "-o", "app", cwd=tmp_path).stderr == ""
    for atoms in (1, 2, 37):
        printed = subprocess.check_output(["./app", "potential.ingot", str(atoms)], cwd=tmp_path)
        numbers = torch.tensor(list(map(float, printed.split())), dtype=torch.float64)
        positions, found = numbers[1:].reshape(atoms, 2, 3).unbind(1)
        assert_same((numbers[0], found), potential(positions))


@pytest.mark.parametrize("name", ["Ingot_tensor", "x" * 64])
def test_any_name_and_any_text_give_a_valid_module(name, tmp_path):
    text = "$omp é\nend module & /* \\" + "é@NAME@" * 60
    entries = (EntrySummary(text, (PortSummary(text, "int64", (text, 2)),), (), {}),)
    artifact = replace(sample.artifact(), entries=entries)
    build_folder(artifact, sample.CONVENTIONS, tmp_path, name=name)
    assert max(map(len, (tmp_path / f"{name}.f90").read_bytes().splitlines())) <= 132
    (tmp_path / "app.f90").write_text(
        f"use {module_name(name)}\nif (ingot_default_threads() < 1) error stop\nend\n"
    )
    files = (f"{name}.f90", "app.f90", f"lib{name}.a", "-pthread")
    assert gfortran(*STRICT, "-cpp", *files, "-o", "app", cwd=tmp_path).stderr == ""
    subprocess.run(["./app"], cwd=tmp_path, check=True)


def test_an_array_that_is_no_target_does_not_compile(tmp_path):
    build_folder(sample.artifact(), sample.CONVENTIONS, tmp_path)
    (tmp_path / "app.f90").write_text(
        "use model_module\nreal :: x(2)\ntype(ingot_tensor) :: t\nt = ingot_array(x)\nend\n"
    )
    done = gfortran("-fsyntax-only", "model.f90", "app.f90", cwd=tmp_path)
    assert done.returncode and "ingot_array" in done.stderr


def test_long_names_give_different_modules():
    assert module_name("x" * 64) != module_name("x" * 63 + "y")


def test_two_builds_share_a_program_and_its_tensors(tmp_path):
    for bias, name in enumerate(("model", "other")):
        build_folder(sample.artifact(bias=bias), sample.CONVENTIONS, tmp_path / name, name=name)
    (tmp_path / "app.f90").write_text(TWO_BUILDS)
    files = (
        "model/model.f90",
        "other/other.f90",
        "app.f90",
        "model/libmodel.a",
        "other/libother.a",
    )
    assert gfortran(*STRICT, *files, "-pthread", "-o", "app", cwd=tmp_path).stderr == ""
    printed = subprocess.check_output(["./app"], cwd=tmp_path)
    assert list(map(float, printed.split())) == (sample.WEIGHT**2 + 1).tolist()
