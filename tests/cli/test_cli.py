"""The `ingot` command: what it builds and runs, and how it fails."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import ingot
from examples import echo
from ingot.cli.application import execute
from ingot.cli.examples import parse_shapes
from ingot.cli.models import parse_ranges
from tests.helpers.support import exports_objects

MODEL = """
import torch

def mix(x, file):
    file.add_(1)
    return {"sum": x + file, "size": x.shape[0]}

def make():
    return mix, (torch.ones(1, 3), torch.ones(3))

def broken():
    raise ValueError("no\\nweights")

def lonely():
    return mix

def interrupted():
    raise KeyboardInterrupt

def talkative():
    print("loading")
    return [lambda x: print("calling") or -x, torch.ones(1)]
"""
X, FILE = np.arange(12, dtype=np.float32).reshape(4, 3), np.ones(3, np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "cli_model.py").write_text(MODEL)
    (folder / "junk").write_text("junk")
    np.savez(folder / "ordered.npz", X, FILE)
    np.savez(folder / "short.npz", x=X)
    np.savez(folder / "whole.npz", X.astype(np.int32), FILE)
    np.savez(folder / "huge.npz", X.astype(np.float64) * 1e300, FILE)
    np.save(folder / "x.npy", X)
    np.savez(folder / "pickled.npz", np.array([None]), FILE)
    command = ["build", f"{folder}/cli_model.py:make", "-o", f"{folder}/out"]
    assert execute([*command, "--dynamic", "x:0=1..8"]) == 0
    return folder


def test_run_needs_no_torch_and_writes_outputs_and_mutated_inputs(folder, tmp_path):
    command = ["run", folder / "out", folder / "ordered.npz", "-o", tmp_path / "result"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ingot", *command],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0
    assert "torch" not in {line.split()[-1] for line in done.stderr.splitlines()}
    with np.load(tmp_path / "result") as result:
        assert {name: array.tolist() for name, array in result.items()} == {
            "sum": (X + 2).tolist(),
            "size": 4,
            "file": [2, 2, 2],
        }


def test_run_takes_npy_files_of_everyday_dtypes(tmp_path, monkeypatch, capsys):
    def pick(x, rows, keep, gain):
        return (x[rows] * keep * gain).float()

    monkeypatch.chdir(tmp_path)
    x, rows = torch.from_numpy(X), torch.tensor([3, 0], dtype=torch.int32)
    keep, gain = torch.tensor([True, False, True]), torch.tensor(1.5, dtype=torch.bfloat16)
    ingot.build(pick, (x, rows, keep, gain), out="out")
    np.save("x.npy", np.asfortranarray(X, ">f8"))
    np.save("rows.npy", [3, 0])
    np.savez("rest.npz", keep=[1, 0, 1], gain=1.5)
    for _ in range(2):
        assert execute(["run", "out", "x.npy", "rows.npy", "rest.npz", "-o", "y.npy"]) == 0
        assert np.load("y.npy").tolist() == pick(x, rows, keep, gain).tolist()
    np.save("rows.npy", [1 << 32, 0])
    assert execute(["run", "out", "x.npy", "rows.npy", "rest.npz", "-o", "y.npy"]) == 1
    assert "holds 4294967296, which does not fit int32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("texts", "shape", "dtype"),
    [
        (
            ["4x8", "4X8:float", "[4, 8]:fp32", " (4,8) ", "4 x 8:F32", "4 8:np.float32"],
            (4, 8),
            "float32",
        ),
        (["5:long", "(5,):i64", "5 : torch.int64"], (5,), "int64"),
        (["scalar:bf16", "[]:bfloat16", "():BF16"], (), "bfloat16"),
    ],
)
def test_shapes_as_people_type_them(texts, shape, dtype):
    assert {(x.shape, x.dtype.name) for x in parse_shapes(texts)} == {(shape, dtype)}


def test_ranges_as_people_type_them(tmp_path):
    typed = ["a:0=1..", "b:-1=2..9 ", " c : 1 = 2 .. 9", "d:0=..9", "e:0=2-9"]
    assert list(parse_ranges(typed).values()) == [(1, None), (2, 9), (2, 9), (1, 9), (2, 9)]
    (tmp_path / "open_range.py").write_text(MODEL)
    source = f"{tmp_path}/open_range.py:make"
    assert execute(["build", source, "-o", f"{tmp_path}/out", "--dynamic", "x:0=1.."]) == 0
    many = np.ones((70_000, 3), np.float32)
    assert np.array_equal(ingot.load(tmp_path / "out")(many, FILE.copy())["sum"], many + 2)


@pytest.mark.slow
@exports_objects
def test_a_runtime_knows_the_operators_that_its_models_file_defines(tmp_path):
    command = [sys.executable, "-m", "ingot", "runtime", f"{echo.__file__}:make", "-o", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "warning" not in done.stderr


def test_build_from_a_file_and_run_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    layer, shapes = torch.nn.Linear(3, 2), ({0: torch.export.Dim("n", min=1, max=99)},)
    program = torch.export.export(layer, (torch.ones(2, 3),), dynamic_shapes=shapes)
    torch.export.save(program, "m.pt2")
    assert execute(["build", "m.pt2", "-o", "out", "--name=net", "--dynamic=input:0=1..4"]) == 0
    summary = capsys.readouterr().out
    assert "1 <= input_dim0 <= 4" in summary and "libnet.so" in summary
    np.savez("in.npz", input=X)
    assert execute(["run", "out", "in.npz", "-o", "out.npz", "--threads", "2"]) == 0
    with np.load("out.npz") as result:
        torch.testing.assert_close(torch.tensor(result["output"]), layer(torch.tensor(X)))


def test_entry_points(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.tensor(X)
    ingot.build({"neg": torch.neg, "abs": torch.abs}, {"neg": x, "abs": x}, out="out")
    np.savez("in.npz", X)
    assert execute(["run", "out", "in.npz", "-o", "out.npz"]) == 1
    assert execute(["run", "out", "in.npz", "-o", "out.npz", "--entry", "neg"]) == 0
    with np.load("out.npz") as result:
        assert (result["output"] == -X).all()


@pytest.mark.parametrize("command", ["run out ordered.npz -o", "cache --json"])
def test_an_output_replaces_an_earlier_one_but_no_model(command, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    torch.save(torch.ones(1), tmp_path / "model.pt")
    (tmp_path / "model.py").write_text(MODEL)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    *words, flag = command.split()
    flag = flag.replace("-o", "--out")
    assert [execute([*words, f"{flag}={file}"]) for file in before] == [1, 1]
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert [execute([*words, f"{flag}={tmp_path}/result"]) for _ in range(2)] == [0, 0]


def test_what_a_model_prints_stays_out_of_a_report(folder, capsys):
    assert execute(["explain", f"{folder}/cli_model.py:talkative", "--json"]) == 0
    out, error = capsys.readouterr()
    assert json.loads(out)["operators"] and {"loading", "calling"} <= set(error.split())


def test_version(capsys):
    assert execute(["--version"]) == 0
    assert capsys.readouterr().out.startswith("ingot 0.")


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [
        ("", 2, "Missing command"),
        ("melt", 2, "melt"),
        ("build m.pt2", 2, "-o"),
        ("build m.pt2 -o new --precision float8", 2, "float32"),
        ("build m.pt2 -o new --dynamic x:0", 2, "INPUT:AXIS=MIN..MAX"),
        ("build m.pt2 -o new --dynamic x:0=5..2", 2, "MIN below"),
        ("build cli_model.py -o new", 2, "name a function"),
        ("build m.pt2 -o new --target arm", 2, "aarch64-linux"),
        ("runtime -o new --name 1a", 2, "starting with a letter"),
        ("build m.pt2 --out=", 2, "path of a folder"),
        ("build m.pt2 --out=~/new", 2, "home folder in full"),
        ("verify m.pt2 --input ordered.npz", 2, "--inputs"),
        ("build out -o new", 1, "compiled already"),
        ("build . -o new", 1, "name the model's file"),
        ("build ordered.npz -o new", 1, "arrays, not a model"),
        ("build cli_model:make -o new", 1, "file.py:function"),
        ("run junk ordered.npz -o new", 1, "first compile it"),
        ("run out/libmodel.so ordered.npz -o new", 1, "load the folder"),
        ("build m.pt2 -o new", 1, "cannot read m.pt2"),
        ("build junk -o new", 1, ".pt2 file"),
        ("build none.py:make -o new", 1, "cannot read none.py"),
        ("build cli_model.py:absent -o new", 1, "no function 'absent'"),
        ("build cli_model.py:broken -o new", 1, "cli_model.py:12: ValueError: no weights"),
        ("build cli_model.py:lonely -o new", 1, "as a pair"),
        ("build cli_model.py:interrupted -o new", 1, "interrupted"),
        ("build cli_model.py:make -o new --dynamic y:0=1..2", 1, "it has x, file"),
        ("build cli_model.py:make -o new --dynamic x:1=1..9", 1, "does not allow"),
        ("build cli_model.py:make -o junk", 1, "junk"),
        ("run none ordered.npz -o new", 1, "none"),
        pytest.param(f"inspect {'n' * 300}", 1, "too long", id="a long name"),
        ("run out none.npz -o new", 1, "cannot read none.npz"),
        ("run out junk -o new", 1, "numpy.savez"),
        ("run out pickled.npz -o new", 1, "numpy.savez"),
        ("run out short.npz -o new", 1, "takes x, file"),
        ("run out whole.npz -o new", 1, "has dtype int32, expected float32"),
        ("run out huge.npz -o new", 1, "holds 1e+300, which does not fit float32"),
        ("run out x.npy -o new", 1, "holds 1 unnamed array, but the model takes x, file"),
        ("run out ordered.npz -o new.npy", 1, "write them to new.npz"),
        ("run out ordered.npz -o ordered.npz", 1, "replace the inputs"),
        ("run out ordered.npz -o new/deep.npz", 1, "cannot write"),
        ("run out ordered.npz -o new --threads 0", 2, "--threads"),
    ],
)
def test_a_failure_is_one_line(command, status, text, folder, monkeypatch, capfd):
    monkeypatch.chdir(folder)
    assert execute(command.split()) == status
    out, error = capfd.readouterr()
    assert not out and error.startswith("ingot: ") and error.count("\n") == 1 and text in error
    assert not (folder / "new").exists()
