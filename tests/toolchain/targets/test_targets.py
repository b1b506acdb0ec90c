"""Each target, on an emulator of its machine."""

import contextlib
import dataclasses
import functools
import http.server
import os
import re
import shlex
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import ingot
from benchmarks import microcontroller
from examples import echo
from examples.browser import model as browser_model
from ingot.artifacts.folder.build import build_folder
from ingot.backends.artifact import Section
from ingot.cli.application import execute
from tests.artifacts import models
from tests.helpers.runtimes import as_in_a_new_process
from tests.helpers.sweeps import sampled
from tests.runtime import sample
from tests.toolchain.targets import kit
from tests.toolchain.targets.kit import (
    assert_close,
    build,
    declared,
    need,
    run,
    run_example,
    workload,
    zig_cc,
)

AARCH64 = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
HEADLESS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *("--virtual-time-budget=30000", "--dump-dom"),
)


def need_aarch64():
    need("qemu-aarch64")
    if not any(Path(x, "lib/ld-linux-aarch64.so.1").exists() for x in ("/", AARCH64[-1])):
        pytest.skip("there is no C library for aarch64")


def runtime(*arguments):
    with kit.without_cc(), as_in_a_new_process(arguments):
        assert not execute(["runtime", *map(str, arguments)])


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(["keyword_cnn", "minilm", "peaks"], 3))
def test_aarch64(name, tmp_path):
    need_aarch64()
    compiler, (_, inputs, expected) = zig_cc("aarch64-linux"), workload(name)
    build(name, "aarch64-linux", tmp_path)
    run(*compiler, "example.c", "libmodel.so", "-Wl,-rpath,$ORIGIN", "-o", "app", cwd=tmp_path)
    assert_close(run_example([*AARCH64, "./app"], tmp_path, inputs), expected)
    with pytest.raises(ingot.FormatError, match="built for another machine"):
        ingot.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keyword_cnn", "minilm", "peaks"])
def test_webassembly(name, tmp_path):
    kit.zig()
    _, inputs, expected = workload(name)
    build(name, "wasm32", tmp_path)
    outputs, errors = kit.run_in_node(tmp_path / "model.mjs", tmp_path / "model.ingot", inputs)
    assert_close(outputs, expected)
    for error, part in zip(errors, ("has rank", "not its shape", "must be a"), strict=True):
        assert part in error
    with pytest.raises(ingot.FormatError, match="built for another machine"):
        ingot.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_webassembly_gives_the_same_integers(precision, tmp_path):
    kit.zig()
    _, inputs, expected = workload("keyword_cnn")
    options = {"precision": precision, "calibration": [inputs]}
    kit.build_with_cc("keyword_cnn", "native", tmp_path / "here", **options)
    folder = build("keyword_cnn", "wasm32", tmp_path / "wasm", **options)
    outputs, _ = kit.run_in_node(folder / "model.mjs", folder / "model.ingot", inputs)
    assert_close(outputs, [ingot.load(tmp_path / "here")(*inputs)], 1e-5)
    assert_close(outputs, expected, 1e-2)


def test_node_takes_a_url_as_text_and_holds_the_largest_file_allowed(tmp_path):
    kit.zig()
    _, inputs, expected = workload("policy_mlp")
    folder = build("policy_mlp", "wasm32", tmp_path / "a b")
    file = (folder / "model.ingot").as_uri()
    assert_close(kit.run_in_node(folder / "model.mjs", file, inputs)[0], expected)
    script = """
        const module = new WebAssembly.Module(require("fs").readFileSync("model.wasm"));
        const imports = { wasi_snapshot_preview1: new Proxy({}, { get: () => () => 0 }) };
        process.exit(+!new WebAssembly.Instance(module, imports).exports.model_allocate(2.1e9));
    """
    run("node", "-e", script, cwd=folder)
    large = dataclasses.replace(sample.artifact(), weights=Section(2_100_000_000, ()))
    with kit.without_cc(), pytest.raises(ingot.UnsupportedError, match=r"can load 2\.00 GB"):
        build_folder(large, sample.CONVENTIONS, tmp_path / "large", target="wasm32")


@pytest.mark.slow
def test_a_runtime_as_webassembly(tmp_path):
    kit.zig()
    tokens = torch.arange(9)
    runtime("--all", "--dtype", "float32", "--target", "wasm32", "-o", tmp_path)
    ingot.pack(models.Everything().eval(), (tokens,), out=tmp_path / "m.ingot")
    outputs, _ = kit.run_in_node(tmp_path / "runtime.mjs", tmp_path / "m.ingot", [tokens])
    with torch.no_grad():
        assert_close(outputs, [x.float() for x in models.Everything()(tokens)])


@pytest.mark.slow
@pytest.mark.parametrize("precision", sampled(["float32", "int8"], 2))
def test_one_library_serves_every_x86_64(precision, tmp_path):
    kit.need_x86()
    _, inputs, expected = workload("keyword_cnn")
    build("keyword_cnn", "x86_64-linux", tmp_path, precision=precision)
    run("cc", "example.c", "libmodel.a", "-lm", "-pthread", "-o", "app", cwd=tmp_path)
    launches = [
        ["qemu-x86_64", "-cpu", cpu, "./app"] for cpu in ("qemu64", "SandyBridge", "Haswell")
    ]
    old, without_avx2, with_avx2, here = (
        run_example(x, tmp_path, inputs) for x in (*launches, ["./app"])
    )
    for outputs in (old, without_avx2, with_avx2, here):
        assert_close(outputs, expected, 1e-4 if precision == "float32" else 1e-2)
    # Only AVX2 and later round a multiply-add once, which shows which code ran.
    assert np.array_equal(old, without_avx2)
    assert precision == "int8" or not np.array_equal(old, with_avx2)


@pytest.mark.sweep
def test_a_runtime_with_custom_code_serves_every_x86_64(tmp_path):
    kit.need_x86()
    block = torch.randn(40)
    runtime(f"{echo.__file__}:make", "--target", "x86_64-linux", "-o", tmp_path)
    ingot.pack(echo.Echo(), (block,), out=tmp_path / "m.ingot")
    run("make", "-j2", "example", "CFLAGS=-O0", cwd=tmp_path)
    for launch in (["qemu-x86_64", "-cpu", "qemu64", "./example"], ["./example"]):
        assert_close(run_example(launch, tmp_path, [block], file="m.ingot"), [echo.Echo()(block)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "cpu", "missing"),
    [("haswell", "SandyBridge", "AVX2"), ("skylake-avx512", "Haswell", "AVX-512")],
)
def test_a_cpu_that_lacks_instructions_gets_an_error(flag, cpu, missing, tmp_path, monkeypatch):
    kit.need_x86()
    monkeypatch.setenv("CC", f"{os.environ['CC']} -march={flag}")
    x = torch.randn(100)
    ingot.build(torch.tanh, (x,), out=tmp_path)
    run("cc", "example.c", "libmodel.a", "-lm", "-pthread", "-o", "app", cwd=tmp_path)
    said = run_example(["qemu-x86_64", "-cpu", cpu, "./app"], tmp_path, [x], status=1)
    assert f"this processor lacks {missing};" in said


@pytest.fixture
def cortex_m(monkeypatch):
    need("qemu-system-arm")
    kit.zig()
    monkeypatch.setenv("CC", f"{shlex.join(microcontroller.COMPILER)} -Wall -Wextra -Werror")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keyword_cnn", "peaks"])
def test_embedded_on_a_cortex_m(name, tmp_path, cortex_m):
    _, (x,), (expected,) = workload(name)
    kit.build_with_cc(name, "embedded", tmp_path)
    usage = microcontroller.emulate(tmp_path, x.numpy(), expected.numpy())
    assert usage.complaint == "input 'input' has shape [-7, 1, 49, 10], expected [1, 1, 49, 10]"
    assert_close([usage.output], [expected])


@pytest.mark.slow
def test_int8_fits_a_cortex_m_as_its_build_says(tmp_path, cortex_m, capsys):
    program, (x,), (expected,) = workload("keyword_cnn")
    torch.export.save(program, tmp_path / "m.pt2")
    np.savez(tmp_path / "samples.npz", torch.randn(8, *x.shape[1:]))
    options = ["--precision", "int8", "--calibration", f"{tmp_path}/samples.npz"]
    out = tmp_path / "out"
    assert not execute(
        ["build", f"{tmp_path}/m.pt2", "-o", str(out), "--target=embedded", *options]
    )
    usage = microcontroller.emulate(out, x.numpy(), expected.numpy())
    assert_close([usage.output], [expected], 1e-2)
    assert usage.flash <= 56_000 and usage.ram <= 24_000
    said = re.search(
        r"flash: (\S+) kB.*RAM: (\S+) kB static, and (\S+) kB.*stack: at most (\S+) kB",
        capsys.readouterr().out,
        re.S,
    )
    flash, static, workspace, stack = (1000 * float(x) for x in said.groups())
    # The board adds its own code, and the compiler's routines for 64-bit division.
    assert flash < usage.flash < flash + 2500
    assert static + workspace == pytest.approx(usage.ram - usage.stack, abs=500)
    assert usage.stack < stack < 5000
    constant = re.search(r"#define model_WORKSPACE_BYTES (\d+)", (out / "model.h").read_text())
    assert int(constant[1]) == pytest.approx(workspace, rel=0.01)


EVERY_COUNT_OF_ROWS = """
#include <stdio.h>
#include "example.c"
static float x[128 * 2048], y[128 * 10];
int main(void) {
  ingot_error error;
  int failed = example_start(model_ingot, model_ingot_size, &error);
  for (int rows = 2; rows <= 128 && !failed; rows++) {
    ingot_tensor in = {x, INGOT_FLOAT32, 2, {rows, 2048}}, out = {y, INGOT_FLOAT32, 2, {rows, 10}};
    failed = example_run(&in, 1, &out, 1, &error);
  }
  if (failed) fprintf(stderr, "%s", error.message);
  return failed;
}"""


@pytest.mark.slow
@pytest.mark.parametrize("most_shapes", [1000, 10])
def test_the_memory_of_an_embedded_build_serves_every_call(most_shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("ingot.workspace._MOST_SHAPES", most_shapes)
    shapes, layer = ({0: torch.export.Dim("rows", max=128)},), torch.nn.Linear(2048, 10)
    ingot.build(
        layer, (torch.ones(3, 2048),), dynamic_shapes=shapes, target="embedded", out=tmp_path
    )
    (tmp_path / "main.c").write_text(EVERY_COUNT_OF_ROWS)
    run("cc", "main.c", "libmodel.a", "-lm", "-o", "main", cwd=tmp_path)
    run("./main", cwd=tmp_path)


class Sensor(torch.nn.Module):
    """Its convolutions have few channels, and its loop has a small product."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Conv1d(3, 8, 9), torch.nn.Conv1d(8, 8, 39)
        self.recurrent = torch.nn.GRU(8, 16)

    def forward(self, x):
        return self.recurrent(self.second(self.first(x).relu()).relu()[0].T)[1]


@pytest.mark.slow
@torch.no_grad()
def test_int8_makes_a_narrow_network_smaller_on_a_cortex_m(tmp_path, cortex_m, capsys):
    torch.manual_seed(0)
    module, (x, *samples) = Sensor(), torch.randn(9, 1, 3, 256)
    usages, expected = [], module(x)
    for name, options in ("a", {}), ("b", {"precision": "int8", "calibration": samples}):
        ingot.build(module, (x,), out=tmp_path / name, target="embedded", **options)
        usages.append(microcontroller.emulate(tmp_path / name, x.numpy(), expected.numpy()))
    floats, integers = usages
    torch.export.save(torch.export.export(module.first, (x,)), source := tmp_path / "m.pt2")
    assert not execute(["build", str(source), "-o", f"{tmp_path}/c", "--target=embedded"])
    stack = 1000 * float(re.search(r"stack: at most (\S+) kB", capsys.readouterr().out)[1])
    assert floats.stack < stack < 1.25 * floats.stack
    assert_close([floats.output], [expected])
    assert_close([integers.output], [expected], 2e-2)
    assert integers.flash < floats.flash < 55_000 and integers.ram < floats.ram
    assert integers.instructions < floats.instructions


@pytest.mark.slow
def test_an_embedded_runtime_calls_nothing_of_a_system(tmp_path):
    runtime(f"{models.__file__}:mlp", "--target", "embedded", "-o", tmp_path)
    listed = run("nm", "-u", "-j", "libruntime.a", cwd=tmp_path).stdout.split()
    foreign = {x for x in listed if not re.match(r"runtime_|_|.*\.o:", x)}
    assert {x for x in foreign if not x.startswith("mem")} <= {
        *(
            x + suffix
            for x in ("floor", "ceil", "trunc", "rint", "fmod", "pow")
            for suffix in ("", "f")
        )
    }
    source, (x,) = models.mlp()
    ingot.pack(source, (x,), out=tmp_path / "m.c", embed=True)
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "example.c"\n#include "m.c"\n'
        "int main(void) {\n"
        "  static float x[60], y[96];\n"
        "  ingot_tensor in = {x, INGOT_FLOAT32, 2, {3, 20}};\n"
        "  ingot_tensor out = {y, INGOT_FLOAT32, 2, {3, 32}};\n"
        "  if (example_start(m_ingot, m_ingot_size, 0)) return 1;\n"
        "  if (example_run(&in, 1, &out, 1, 0)) return 1;\n"
        '  for (int i = 0; i < 96; i++) printf("%.9g ", y[i]);\n}\n'
    )
    run("cc", "main.c", "libruntime.a", "-lm", cwd=tmp_path)
    printed = np.float32(run("./a.out", cwd=tmp_path).stdout.split()).reshape(3, 32)
    assert_close([printed], [source(x * 0).detach()])


def test_macos_links_and_exports_only_its_header(tmp_path):
    compiler, lister = zig_cc("aarch64-macos"), shutil.which("llvm-nm") or "llvm-nm-14"
    need(lister)
    build("policy_mlp", "aarch64-macos", tmp_path)
    exported = run(lister, "-gUj", "libmodel.dylib", cwd=tmp_path).stdout.split()
    linkers = {"__mh_dylib_header", "___dso_handle"}
    assert set(exported) - linkers == {f"_{name}" for name in declared(tmp_path)}
    for library in ("libmodel.dylib", "libmodel.a"):
        run(*compiler, "example.c", library, "-o", "app", cwd=tmp_path)


@pytest.mark.slow
def test_a_machine_without_a_compiler_builds_with_zig_and_the_same_each_time(tmp_path, monkeypatch):
    kit.zig()
    monkeypatch.setenv("PATH", str(tmp_path))
    folders = []
    for attempt in ("first", "second"):
        monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path / f"{attempt} cache"))
        folder = build("policy_mlp", "native", tmp_path / attempt)
        folders.append({x.relative_to(folder): x.read_bytes() for x in folder.rglob("*.*")})
    assert folders[0] == folders[1]
    assert not [x for x, content in folders[0].items() if os.fsencode(sys.prefix) in content]
    _, inputs, expected = workload("policy_mlp")
    assert_close([ingot.load(folder)(*inputs).numpy()], expected)


def test_a_compiler_for_another_target_is_refused(tmp_path):
    with pytest.raises(ingot.ToolchainError, match=r"does not compile for wasm32; .* unset it"):
        ingot.build(torch.neg, (torch.ones(1),), out=tmp_path, target="wasm32")


def follow(commands, folder):
    (folder / "examples").mkdir(exist_ok=True)
    shutil.copytree(kit.ROOT / "examples/browser", folder / "examples/browser", dirs_exist_ok=True)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return run("sh", "-ec", commands, cwd=folder, env=os.environ | {"PATH": path, "CC": ""}).stdout


@pytest.mark.slow
def test_the_guide_from_a_file_to_a_c_app(tmp_path):
    need("cmake")
    printed = follow("".join(kit.commands_in("from-pt2-to-c.md")), tmp_path)
    (eager,), ours = (re.findall(rf"^{x}: (.*)", printed, re.M) for x in ("PyTorch", "C"))
    assert len(ours) == 2
    np.testing.assert_allclose(
        [np.float32(x.split()) for x in ours], [np.float32(eager.split())] * 2, atol=2e-4
    )


@contextlib.contextmanager
def served(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@pytest.mark.slow
def test_the_guide_to_the_browser(tmp_path):
    kit.zig()
    need("chromium", "node")
    building, _serving, in_node = kit.commands_in("browser.md")
    expected = browser_model.make()[0](torch.tensor([[0.2, 0.7]])).item()
    assert float(follow(building + in_node, tmp_path).split()[-1]) == pytest.approx(
        expected, abs=1e-4
    )
    flags = list(HEADLESS)
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with served(tmp_path / "examples/browser") as address:
        page = run("chromium", *flags, address).stdout
    shown = re.search(r'<p id="answer">Above, with a probability of ([\d.]+)', page)
    assert shown, page
    assert float(shown[1]) == pytest.approx(expected, abs=1e-4)
