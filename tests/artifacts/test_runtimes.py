"""Models as data: packing them, choosing a runtime, and knowing beforehand whether it will do."""

import json
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torchgen.selective_build.selector import SelectiveBuilder

import ingot
from benchmarks import workloads
from examples import echo
from ingot.artifacts.operators.choosing import Selection
from ingot.artifacts.operators.dependencies import DependencyGraph
from ingot.artifacts.operators.reading import parse_list
from tests.artifacts import models
from tests.helpers.paths import ROOT
from tests.helpers.support import assert_same, exports_objects
from tests.helpers.sweeps import sampled

FLOAT32 = ("--all", "--dtype", "float32")
CHANGING = """
import torch, ingot

library = ingot.Library("changing", code='''
int fill(const ingot_tensor *x, {c_type} n, ingot_tensor *y, ingot_error *error) {{
  (void)error;
  for (int64_t i = 0; i < ingot_count(x); i++) ((float *)y->data)[i] = n;
  return 0;
}}''')
fill = library.define("fill(Tensor x, {kind} n) -> Tensor", c="fill")

def make():
    return (lambda x: fill(x, 2)), (torch.ones(3),)
"""


def agrees(make, file, runtime, **tolerances):
    source, inputs = make()
    with torch.no_grad():
        assert_same(ingot.load(file, runtime=runtime)(*inputs), source(*inputs), **tolerances)


def report(run, file, runtime, status=0):
    run("inspect", file, "--runtime", runtime, "--json", "report.json", status=status)
    return json.loads(Path("report.json").read_text())


def kilobytes(runtime):
    return (runtime / "libruntime.so").stat().st_size / 1024


@pytest.mark.slow
def test_other_weights_run_on_compiled_kernels_and_other_networks_on_generic_ones(run, runtime):
    for make, is_compiled in ((models.tuned, True), (models.other, False)):
        run("pack", f":{make.__name__}", "-o", "m.ingot")
        agrees(make, "m.ingot", runtime(":mlp"))
        found = report(run, "m.ingot", runtime(":mlp"))
        assert found["can_run"]
        assert found["compiled_calls"] == found["calls"] * is_compiled


@pytest.mark.slow
def test_generic_only_leaves_the_compiled_kernels_out(run, runtime):
    generic = runtime(":mlp", "--generic-only")
    run("pack", ":mlp", "-o", "m.ingot")
    agrees(models.mlp, "m.ingot", generic)
    assert "0 of 3 calls (0%)" in run("inspect", "m.ingot", "--runtime", generic)
    archives = (x / "libruntime.a" for x in (generic, runtime(":mlp")))  # These are not padded.
    assert operator.lt(*(x.stat().st_size for x in archives))


def test_packing_needs_no_compiler_and_gives_the_file_of_a_build(tmp_path, monkeypatch, runtime):
    ingot.build(*models.mlp(), out=tmp_path / "built")
    agrees(models.mlp, tmp_path / "built", runtime(":mlp"))
    monkeypatch.setenv("CC", "/no/such/compiler")
    ingot.pack(*models.mlp(), out=tmp_path / "model.ingot")
    assert (tmp_path / "model.ingot").read_bytes() == (tmp_path / "built/model.ingot").read_bytes()


@pytest.mark.slow
def test_what_is_missing_is_named_with_the_options_that_add_it(run, runtime):
    run("pack", ":wider", "-o", "m.ingot")
    with pytest.raises(ingot.FormatError) as caught:
        ingot.load("m.ingot", runtime=runtime(":mlp"))
    options = str(caught.value).partition("the model, or ")[2].split()
    assert {"aten::tanh", "aten::erf", "aten::conv2d", "float64"} <= set(options)
    assert "aten::conv2d" in run("inspect", "m.ingot", "--runtime", runtime(":mlp"), status=1)
    assert not report(run, "m.ingot", runtime(":mlp"), status=1)["can_run"]
    agrees(models.wider, "m.ingot", runtime(":mlp", *options))


def test_a_list_too_long_for_a_message_in_c_is_whole_in_python(run, runtime):
    run("pack", ":many", "-o", "m.ingot")
    with pytest.raises(ingot.FormatError) as caught:
        ingot.load("m.ingot", runtime=runtime(":mlp"))
    assert str(caught.value).count("--op ") >= 15
    link = [
        "cc",
        runtime(":mlp") / "example.c",
        runtime(":mlp") / "libruntime.a",
        "-lm",
        "-pthread",
    ]
    subprocess.run(link, check=True)
    said = subprocess.run(["./a.out", "m.ingot"], capture_output=True, text=True).stderr
    assert re.search(
        r"--op aten::tan --dtype float32, .* `ingot inspect` lists, or the model$", said
    )


@pytest.mark.parametrize("name", sampled(workloads.GROUPS["small"] + workloads.GROUPS["fusion"], 5))
def test_a_runtime_for_the_bare_names_of_its_roots_runs_a_workload(run, runtime, name):
    source = f"{workloads.__file__}:{name}"
    operators = yaml.safe_load(run("ops", "list", source))["operators"]
    roots = {x.partition(".")[0] for x, use in operators.items() if use["is_root_operator"]}
    Path("roots.txt").write_text("\n".join(roots))
    run("runtime", "--ops", "roots.txt", "--dtype", "float32", "-o", "runtime")
    run("pack", source, "-o", "m.ingot")
    agrees(workloads.WORKLOADS[name], "m.ingot", "runtime", rtol=1e-4, atol=1e-5)


def test_a_misspelt_dtype_is_named():
    listing = parse_list("kernel_metadata: {aten::add: [Float, float16]}", "a list")
    with pytest.warns(UserWarning, match="no such dtypes: float16; .* Half"):
        Selection(DependencyGraph()).add_list(listing)


@pytest.mark.slow
def test_runtimes_are_small(runtime):
    small = (f"{workloads.__file__}:{name}" for name in workloads.GROUPS["small"])
    assert kilobytes(runtime()) <= 33
    assert kilobytes(runtime(*small)) <= 200
    assert kilobytes(runtime(*FLOAT32)) <= 1500
    assert not list((runtime(":mlp") / "src").glob("*conv.c"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF")
def test_a_runtime_has_no_constructors_and_exports_only_its_header(runtime):
    def tool(*command):
        return subprocess.check_output([*command, runtime(":mlp") / "libruntime.so"], text=True)

    declared = re.findall(r"\b(runtime_\w+)\(", (runtime(":mlp") / "runtime.h").read_text())
    assert set(tool("nm", "-D", "--defined-only", "-j").split()) == set(declared)
    assert "INIT" not in tool("readelf", "-d")


def test_the_folder_says_what_it_holds_and_why(run, runtime):
    folder = runtime(":mlp")
    listing = SelectiveBuilder.from_yaml_path(str(folder / "selected_operators.yaml"))
    assert listing.is_root_operator("aten::linear")
    assert not listing.is_operator_selected("aten::tanh")
    sizes = run("inspect", folder)
    alone = re.search(r"aten::linear +([\d,]+) +[\d,]+  a root of models.py:mlp", sizes)[1]
    assert 5000 < int(alone.replace(",", "")) < kilobytes(folder) * 1024
    run("runtime", "--ops", folder / "selected_operators.yaml", "-o", "again")
    run("pack", ":other", "-o", "m.ingot")
    agrees(models.other, "m.ingot", "again")
    run("build", ":mlp", "-o", "built")
    assert re.search(r"aten::layer_norm +[1-9]", Path("built/size_report.txt").read_text())


def test_inspect_and_run_need_no_torch(run, runtime):
    run("pack", ":mlp", "--dynamic", "input:0=1..9", "-o", "m.ingot")
    np.savez("in.npz", np.ones((7, 20), np.float32))
    Path("torch.py").write_text("raise ImportError('torch was imported')")

    def command(*arguments):
        line = [sys.executable, "-m", "ingot", *arguments, "--runtime", runtime(":mlp")]
        return subprocess.check_output(line, text=True)

    assert "float32[7, 32]" in command("run", "m.ingot", "in.npz", "-o", "out.npz")
    shown = command("inspect", "m.ingot", "--plan")
    assert re.search(r"input: float32\[(\w+), 20\].*1 <= \1 <= 9", shown, re.DOTALL)
    assert "aten::linear(Tensor input, Tensor weight" in shown
    assert "matmul.float32" in shown


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [True, False])
def test_state_loops_and_dynamic_sizes(run, runtime, compiles):
    dynamic = ("--dynamic", "tokens:0=2..50")
    run("pack", ":everything", *dynamic, "-o", "m.ingot")
    run("build", ":everything", *dynamic, "-o", "built")
    chosen = runtime(":everything", *dynamic) if compiles else runtime(*FLOAT32)
    assert (report(run, "m.ingot", chosen)["compiled_calls"] > 0) == compiles
    model, static, eager = (
        ingot.load("m.ingot", runtime=chosen),
        ingot.load("built"),
        models.Everything(),
    )
    with torch.no_grad():
        for length in (2, 31, 5):
            tokens = torch.arange(length) % 10
            assert_same(model(tokens), eager(tokens), rtol=1e-4, atol=1e-5)
        static.restore_state(model.save_state())
        assert_same(static(tokens)[2], eager(tokens)[2])
    with pytest.raises(ingot.InputError, match="expected 2 to 50"):
        model(torch.zeros(51, dtype=torch.int64))
    with pytest.raises(ingot.InputError, match=r"index 10 is out of bounds .* models\.py:\d+"):
        model(torch.tensor([0, 10]))


@pytest.mark.sweep
def test_gradients(run, runtime):
    run("pack", ":mlp", "--gradients", "-o", "m.ingot")
    source, (x,) = models.mlp()
    trained = ingot.compile(source, (x,), gradients=True)
    bare = ("--op", "linear", "--op", "relu", "--op", "layer_norm", "--dtype", "float32")
    for chosen in (runtime(":mlp", "--gradients"), runtime(*bare, "--gradients")):
        model, cotangent = ingot.load("m.ingot", runtime=chosen), torch.randn(3, 32)
        ours, theirs = (each["forward_vjp"](x, cotangent) for each in (model, trained))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
        listing = SelectiveBuilder.from_yaml_path(str(chosen / "selected_operators.yaml"))
        assert listing.is_operator_selected_for_training("aten::linear")


@pytest.mark.slow
def test_a_precision_is_selected_too(run, runtime):
    run("pack", ":mlp", "--precision", "int8", "-o", "m.ingot")
    with pytest.raises(ingot.FormatError, match="--precision int8"):
        ingot.load("m.ingot", runtime=runtime(":mlp"))
    run("runtime", "m.ingot", "--generic-only", "-o", "runtime")
    source, inputs = models.mlp()
    expected = ingot.compile(source, inputs, precision="int8")(*inputs)
    assert_same(ingot.load("m.ingot", runtime="runtime")(*inputs), expected)


@pytest.mark.slow
@exports_objects
def test_custom_operators_and_classes(tmp_path, runtime):
    block, file = torch.randn(40), tmp_path / "echo.ingot"
    ingot.pack(echo.Echo(delay=50), (block,), out=file)
    with pytest.raises(ingot.FormatError, match=r"echo::saturate .*echo::Ring_push .*echo::Ring "):
        ingot.load(file, runtime=runtime(":mlp"))
    names = ("echo::Ring_read", "echo::Ring_push", "echo::saturate", "add", "mul")
    listed = runtime("--library", echo.__file__, *(x for name in names for x in ("--op", name)))
    for chosen in (listed, runtime(f"{echo.__file__}:make")):
        model, eager = ingot.load(file, runtime=chosen), echo.Echo(delay=50)
        for _ in range(3):
            assert_same(model(block), eager(block))


@pytest.mark.sweep
def test_a_function_whose_schema_has_changed_is_missing(tmp_path):
    for kind, c_type in (("int", "int64_t"), ("float", "double")):
        (tmp_path / f"with_{kind}.py").write_text(CHANGING.format(kind=kind, c_type=c_type))

    def command(*arguments):
        line = [sys.executable, "-m", "ingot", *arguments]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

    assert not command("pack", "with_int.py:make", "-o", "m.ingot").returncode
    done = command("runtime", "m.ingot", "--library", "with_float.py", "-o", "runtime")
    assert "not as it was: --op changing::fill" in done.stderr


def test_a_runtime_from_a_file_runs_it_even_without_operators(run):
    x, count = torch.randn(3), torch.tensor(3, dtype=torch.int32)
    ingot.pack(lambda x, count: (x, count.item() + 1), (x, count), out="m.ingot")
    run("runtime", "m.ingot", "-o", "runtime")
    assert_same(ingot.load("m.ingot", runtime="runtime")(x, count), (x, 4))


@pytest.mark.slow
def test_decompositions_as_a_table_in_c(tmp_path):
    """These are the commands at the top of the example."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = (ROOT / "examples/variance.py").read_text().split('"""')[1].partition("\n\n")[2]
    script = commands.replace("\\\\", "\\").replace("cc ", "cc -Wall -Wextra -Wpedantic -Werror ")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    printed = subprocess.check_output(
        ["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True
    )
    squares = torch.arange(12.0) ** 2
    expected = [
        x for rows in (2, 3, 4) for x in (squares.view(rows, -1).var(1), squares.var()[None])
    ]
    for line, variances in zip(printed.splitlines()[-6:], expected, strict=True):
        assert_same(torch.tensor([float(x) for x in line.split()]), variances, rtol=1e-5, atol=1e-4)


def test_bad_command_lines_and_paths(run, runtime):
    assert "is none of bool" in run("runtime", "--dtype", "fp33", "-o", "r", status=2)
    assert "aten.linear" in run("runtime", "--op", "aten::lineer", "-o", "r", status=1).replace(
        "::", "."
    )
    assert not Path("r").exists()
    Path("notes.txt").write_text("mine")
    assert "would be overwritten" in run("pack", ":mlp", "-o", "notes.txt", status=1)
    assert Path("notes.txt").read_text() == "mine"
    assert "no folder" in run("pack", ":mlp", "-o", "none/m.ingot", status=1)
    assert "not an Ingot file" in run("inspect", "notes.txt", status=1)
    run("pack", ":mlp", "-o", "m.ingot")
    assert "not a runtime folder" in run("inspect", "m.ingot", "--runtime", ".", status=1)
    with pytest.raises(ingot.FormatError, match="name a runtime for it"):
        ingot.load("m.ingot")
    with pytest.raises(ingot.FormatError, match="is a runtime; name a"):
        ingot.load(runtime(":mlp"))


def test_a_loaded_file_can_be_packed_over(tmp_path, runtime):
    file, x = tmp_path / "m.ingot", torch.randn(3, 20)
    ingot.pack(nn.Identity(), (x,), out=file)
    ingot.pack(*models.mlp(), out=file)
    first = ingot.load(file, runtime=runtime(":mlp"))
    ingot.pack(*models.tuned(), out=file)
    assert_same(first(x), models.mlp()[0](x).detach())
    assert [path.name for path in tmp_path.iterdir()] == ["m.ingot"]
