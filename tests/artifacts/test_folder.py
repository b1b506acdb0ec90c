"""What a build folder holds, and what a build does to a folder that is already there."""

import errno
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from ingot.artifacts.file import writer
from ingot.artifacts.folder.build import build_folder, check_request
from ingot.artifacts.folder.replacing import replacing_build
from ingot.backends.artifact import EntrySummary, PortSummary
from ingot.errors import IngotError, ToolchainError
from ingot.runtime import load
from tests.helpers.paths import FIXTURES
from tests.runtime import sample
from tests.runtime.sample import WEIGHT, rows


def build(out, artifact=None, **options):
    build_folder(artifact or sample.artifact(), sample.CONVENTIONS, out, **options)
    return out


def with_source(file, text):
    artifact = sample.artifact()
    return replace(artifact, sources={**artifact.sources, file: text})


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def run(*command, cwd):
    if not (shutil.which(command[0]) or command[0].startswith("./")):
        pytest.skip(f"{command[0]} is not installed")
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


@pytest.fixture
def folder(tmp_path):
    return build(tmp_path / "mon modèle $(x)")


def test_builds_are_reproducible_and_hold_no_paths(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path / "empty cache"))
    files = contents(folder)
    assert contents(build(tmp_path / "deeper" / "again")) == files
    assert {file for file in files if "/" not in file} == {
        *("model.h", "libmodel.so", "libmodel.a", "model.ingot", "src", "example.c"),
        *("Makefile", "CMakeLists.txt", ".ingot-build.json", "size_report.txt", "model.f90"),
    }
    for place in (tmp_path, writer.__file__.rpartition("/artifacts")[0]):
        assert not [file for file, data in files.items() if data and os.fsencode(place) in data]


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF")
def test_the_library_is_small_and_exports_only_the_header(folder):
    declared = set(re.findall(r"\b(model_\w+)\(", (folder / "model.h").read_text()))
    exported = run("nm", "-D", "--defined-only", "-j", "libmodel.so", cwd=folder).stdout.split()
    assert set(exported) == declared
    needed = re.findall(r"NEEDED.*\[(\w+)", run("readelf", "-d", "libmodel.so", cwd=folder).stdout)
    assert set(needed) <= {"libc", "libm", "libpthread", "ld"}
    assert (folder / "libmodel.so").stat().st_size < 30_000


def test_make_rebuilds_and_the_example_runs(folder):
    (folder / "libmodel.so").unlink()
    assert run("make", "CFLAGS=-Wall -Wextra -Werror", cwd=folder).stderr == ""
    assert load(folder)(rows(1)).tolist() == [[1, 3, 7, 13]]

    def example(x, *options):
        np.save(folder / "x.npy", x)
        return run("./example", *options, "model.ingot", "x.npy", "y.npy", cwd=folder)

    for count in (0, 5000):
        assert example(rows(count), "--threads", "2").returncode == 0
        expected = rows(count) * WEIGHT + 1
        np.testing.assert_array_equal(np.load(folder / "y.npy"), expected, strict=True)
    assert example(np.int64(4), "--entry", "tally").returncode == 0
    np.testing.assert_array_equal(np.load(folder / "y.npy"), np.int64(30), strict=True)
    for x, message in [
        (np.ones((2, 4)), "input 'x' has dtype float64, expected float32"),
        (np.asfortranarray(rows(2)), "Fortran order"),
        (rows(2).astype(">f4"), "byte order"),
    ]:
        done = example(x)
        assert (done.returncode, message in done.stderr) == (1, True)
    done = run("./example", "model.ingot", cwd=folder)
    assert (done.returncode, done.stderr.endswith("x.npy y.npy\n")) == (2, True)

    build(folder, sample.artifact(bias=2))
    assert load(folder)(rows(1)).tolist() == [[2, 4, 8, 14]]


def test_cmake_takes_the_folder_as_a_subdirectory(tmp_path):
    shutil.copy(build(tmp_path / "my model") / "example.c", tmp_path / "app.c")
    (tmp_path / "CMakeLists.txt").write_text(
        'cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_subdirectory("my model")\n'
        "add_executable(app app.c)\ntarget_link_libraries(app model::shared)\n"
    )
    assert run("cmake", "-B", "out", cwd=tmp_path).stderr == ""
    assert run("cmake", "--build", "out", cwd=tmp_path).stderr == ""
    np.save(tmp_path / "x.npy", rows(1))
    run("./out/app", "my model/model.ingot", "x.npy", "y.npy", cwd=tmp_path)
    assert np.load(tmp_path / "y.npy").tolist() == [[1, 3, 7, 13]]


def test_the_header_lists_ports_and_keeps_their_names_as_text(tmp_path):
    port = PortSummary("a*/ b /*/ c??/\n#error \\", "int64", ("n", 2), mutated=True)
    entries = (*sample.artifact().entries, EntrySummary("*/", (port,), (), {}))
    build(tmp_path, replace(sample.artifact(), entries=entries))
    header = (tmp_path / "model.h").read_text()
    assert "input 0: x, float32[rows, 4]" in header
    assert "0 <= rows <= 100000" in header
    done = run("cc", "-std=c99", "-Wall", "-fsyntax-only", "example.c", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_stale_files_go_and_the_users_stay(folder):
    clean = contents(folder)
    build(folder, with_source("extra.c", "int unused;\n"))
    assert (folder / "src" / "extra.c").exists()
    (folder / "notes.txt").write_text("mine")
    (folder / "src" / "mine.c").write_text("mine")
    assert contents(build(folder)) == clean | {"notes.txt": b"mine", "src/mine.c": b"mine"}


@pytest.mark.parametrize("file", ["Makefile", "model.ingot", "src/pool.c", "src/sample.c", "src"])
def test_a_users_file_is_never_overwritten(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ToolchainError, match=file):
        build(tmp_path)
    assert contents(tmp_path) == before


def test_an_edited_file_is_never_overwritten(folder):
    (folder / "example.c").write_text("mine")
    with pytest.raises(ToolchainError, match=r"example\.c was changed"):
        check_request(folder, "model", "native")


def test_builds_into_one_folder_take_turns(tmp_path):
    def add_one(_):
        with replacing_build(tmp_path, "model") as new:
            count = tmp_path / "count.txt"
            (new / "count.txt").write_text(str(int(count.read_text()) + 1 if count.exists() else 1))

    with ThreadPoolExecutor(4) as builders:
        list(builders.map(add_one, range(24)))
    assert (tmp_path / "count.txt").read_text() == "24"


def test_a_file_system_without_locks_will_do(tmp_path):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        build(tmp_path)
    assert not list(tmp_path.glob("*lock*"))


def test_a_second_name_is_refused(folder):
    with pytest.raises(ToolchainError, match="holds the build of 'model'"):
        check_request(folder, "other", "native")


def test_a_failed_build_changes_nothing(folder, tmp_path):
    before = contents(tmp_path)
    for out in (folder, tmp_path / "new" / "folder"):
        with pytest.raises(ToolchainError, match=r"^[^\n]*broken\.c:1[^\n]*$"):
            build(out, with_source("broken.c", "int f(void) { return absent; }\n"))
    assert contents(tmp_path) == before


def test_a_full_disk_changes_nothing(folder, monkeypatch):
    def fsync(_descriptor):
        raise OSError(28, "No space left on device")

    before = contents(folder)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ToolchainError, match="No space left on device"):
        build(folder, sample.artifact(bias=2))
    assert contents(folder) == before


def install(folder, version):
    """Replaces the build with two files that every version has, and one of its own."""
    with replacing_build(folder, "model") as new:
        (new / "src").mkdir()
        for file in ("model.h", "src/pool.c", f"src/{version}.c"):
            (new / file).write_text(version)


def interrupt_after(count, is_fatal=False):
    """Raises after that many renames. If fatal, later ones fail too, as in a dead process."""
    real, done = os.replace, []

    def rename(source, target):
        if is_fatal and len(done) == count:
            raise KeyboardInterrupt
        real(source, target)
        done.append(target)
        if len(done) == count:
            raise KeyboardInterrupt

    return mock.patch("os.replace", rename)


@pytest.mark.parametrize("renames", range(1, 9))
def test_an_interrupt_among_the_renames_changes_nothing(tmp_path, renames):
    install(tmp_path / "out", "first")
    before = contents(tmp_path)
    with interrupt_after(renames), pytest.raises(KeyboardInterrupt):
        install(tmp_path / "out", "second")
    with interrupt_after(min(renames, 4)), pytest.raises(KeyboardInterrupt):
        install(tmp_path / "new", "second")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("renames", range(1, 9))
def test_a_build_that_is_killed_among_the_renames_can_be_repeated(tmp_path, renames):
    out, clean = tmp_path / "out", tmp_path / "clean"
    install(out, "first")
    (out / "src" / "mine.c").write_text("mine")
    with interrupt_after(renames, is_fatal=True), pytest.raises(KeyboardInterrupt):
        install(out, "second")
    for folder in (out, clean):
        install(folder, "third")
    assert contents(out) == contents(clean) | {"src/mine.c": b"mine"}


def test_a_folder_of_the_first_release_is_replaced(tmp_path, folder):
    shutil.unpack_archive(FIXTURES / "version1.tar.xz", tmp_path / "old")
    assert contents(build(tmp_path / "old" / "everything")) == contents(folder)


def test_the_leavings_of_a_killed_build_are_cleared(folder):
    before = contents(folder)
    (folder / ".ingot-staging" / "new").mkdir(parents=True)
    assert contents(build(folder)) == before


@pytest.mark.parametrize("name", ["", "2b", "a-b", "é", "a/b", "a\n", "linux", "math", "m", "ig"])
def test_bad_names(tmp_path, name):
    with pytest.raises(IngotError, match="the name"):
        check_request(tmp_path, name, "native")


@pytest.mark.parametrize("name", ["int", "kernel"])
def test_a_name_may_be_a_keyword_or_that_of_a_runtime_header(tmp_path, name):
    assert load(build(tmp_path, name=name))(rows(1)).tolist() == [[1, 3, 7, 13]]


def test_bad_targets_and_folders(tmp_path):
    with pytest.raises(ToolchainError, match=r"unknown target 'vax'.*native"):
        check_request(tmp_path, "model", "vax")
    (tmp_path / "file").touch()
    with pytest.raises(ToolchainError, match="file is not a folder"):
        check_request(tmp_path / "file" / "out", "model", "native")
