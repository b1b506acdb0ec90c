"""The C interface, as a C program sees it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from ingot.artifacts.folder.build import build_folder
from ingot.toolchain.compiler import COMPILE_FLAGS
from tests.runtime import sample

CHECKS = Path(__file__).with_name("interface_checks.c")
COUNTED = ("malloc", "calloc", "posix_memalign", "pthread_mutex_lock", "sched_yield")
STRICT = ("-Wall", "-Wextra", "-Werror")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("build")
    build_folder(sample.artifact(state=True), sample.CONVENTIONS, out)
    return out


def need(tool):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def run_checks(folder, work, compiler, inputs, runner=()):
    wraps = [f"-Wl,--wrap={name}" for name in COUNTED]
    command = [
        *compiler,
        *STRICT,
        "-I",
        folder,
        CHECKS,
        *inputs,
        *wraps,
        "-pthread",
        "-o",
        "checks",
    ]
    built = run(*command, cwd=work)
    assert (built.returncode, built.stderr) == (0, "")
    done = run(*runner, "./checks", folder / "model.ingot", cwd=work)
    assert (done.stderr, done.stdout) == ("", "passed\n")


def sources(folder):
    return [*COMPILE_FLAGS, *sorted(folder.glob("src/*.c"))]


def test_the_static_library(folder, tmp_path):
    run_checks(folder, tmp_path, ["cc"], [folder / "libmodel.a"])


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_under_sanitizers(folder, tmp_path, sanitizer):
    compiler = ["cc", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    (tmp_path / "empty.c").write_text("int main(void) { return 0; }")
    if (
        run(*compiler, "empty.c", cwd=tmp_path).returncode
        or run("./a.out", cwd=tmp_path).returncode
    ):
        pytest.skip(f"-fsanitize={sanitizer} does not work on this machine")
    run_checks(folder, tmp_path, compiler, sources(folder))


def test_with_clang(folder, tmp_path):
    need("clang")
    run_checks(folder, tmp_path, ["clang"], sources(folder))


def test_on_aarch64(folder, tmp_path):
    need("aarch64-linux-gnu-gcc")
    need("qemu-aarch64")
    compiler = ["aarch64-linux-gnu-gcc", "-static"]
    run_checks(folder, tmp_path, compiler, sources(folder), ["qemu-aarch64"])


@pytest.mark.parametrize(
    ("compiler", "language", "standard"),
    [
        ("gcc", "c", "c99"),
        ("clang", "c", "c99"),
        ("g++", "c++", "c++17"),
        ("clang++", "c++", "c++17"),
    ],
)
def test_header_and_example_are_standard(folder, compiler, language, standard):
    need(compiler)
    flags = ["-x", language, f"-std={standard}", "-pedantic", *STRICT, "-fsyntax-only"]
    done = run(compiler, *flags, "example.c", cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")


TWO_MODELS = r"""
#include <stdio.h>
#include "model.h"
#include "other.h"

#define RUN(name, path) { \
  name##_model *model; name##_session *session; \
  float x[4] = {1, 1, 1, 1}, y[4]; \
  ingot_tensor input = {x, INGOT_FLOAT32, 2, {1, 4}}, output = {y, INGOT_FLOAT32, 2, {1, 4}}; \
  if (name##_open(path, &model, NULL) || name##_session_create(model, 2, &session, NULL) || \
      name##_run(session, 0, &input, 1, &output, 1, NULL)) return 1; \
  printf("%g ", y[3]); }

int main(int argc, char **argv) { RUN(model, argv[1]) RUN(other, argv[2]) return argc - 3; }
"""


@pytest.mark.parametrize("suffix", ["a", "so"])
def test_two_models_link_into_one_program(folder, tmp_path, suffix):
    other = tmp_path / "other"
    build_folder(sample.artifact(bias=2), sample.CONVENTIONS, other, name="other")
    (tmp_path / "main.c").write_text(TWO_MODELS)
    libraries = [folder / f"libmodel.{suffix}", other / f"libother.{suffix}"]
    flags = [f"-I{folder}", f"-I{other}", f"-Wl,-rpath,{folder}:{other}", "-pthread"]
    assert run("cc", "main.c", *libraries, *flags, cwd=tmp_path).stderr == ""
    done = run("./a.out", folder / "model.ingot", other / "other.ingot", cwd=tmp_path)
    assert done.stdout == "5 6 "
