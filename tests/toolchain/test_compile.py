"""Finding the compiler, the object cache, and the writing of weights."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from ingot.artifacts.file import layout, writer
from ingot.artifacts.folder.build import check_request
from ingot.backends.artifact import Section
from ingot.errors import ToolchainError
from ingot.in_process import build_model, load_unit
from ingot.ir.hot import Conv, Option
from ingot.toolchain import compiler
from ingot.toolchain.cache import ObjectCache
from ingot.toolchain.compiler import find_compiler
from ingot.toolchain.sources import runtime_sources
from tests.runtime import sample
from tests.runtime.sample import rows


def answer(bias=1, **options):
    return build_model(sample.artifact(bias=bias), sample.CONVENTIONS, **options)(rows(1))[0, 0]


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.slow
def test_only_what_changed_is_compiled_again(tmp_path, monkeypatch):
    log = tmp_path / "log"
    body = f'echo "$@" >> {shlex.quote(str(log))}; exec cc "$@"'
    monkeypatch.setenv("CC", str(script(tmp_path / "my tools" / "cc", body)))
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path / "cache"))

    def compiled(bias):
        log.write_text("")
        assert answer(bias) == bias
        return [word for word in log.read_text().split() if word.endswith(".c")]

    everything = compiled(1)
    assert "pool.c" in everything
    assert compiled(1) == []
    assert compiled(2) == ["sample.c"]
    for entry in (tmp_path / "cache" / "objects").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert sorted(compiled(1)) == sorted(everything)
    monkeypatch.setenv("CC", os.environ["CC"] + " -DOTHER")
    assert sorted(compiled(1)) == sorted(everything)


@pytest.mark.parametrize("header", ["<mine.h>", '"mine.h"', "HEADER"])
def test_a_change_in_a_header_on_the_include_path_is_seen(tmp_path, monkeypatch, header):
    monkeypatch.setenv("CPATH", str(tmp_path))
    text = f"#define HEADER <mine.h>\n#include {header}\nint answer(void) {{ return ANSWER; }}\n"
    for value in (1, 2):
        (tmp_path / "mine.h").write_text(f"#define ANSWER {value}\n")
        assert load_unit("custom_mine.c", text).answer() == value


def test_an_unusable_cache_is_survived_and_nothing_is_left(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert answer() == 1
    assert os.listdir(tmp_path) == ["file"]


def test_the_cache_drops_what_was_used_least_recently(tmp_path):
    cache, keys = ObjectCache(tmp_path, limit=300), [digit * 64 for digit in "120"]
    (tmp_path / "notes").write_bytes(bytes(1000))
    for age, key in enumerate(keys[:2]):
        cache.put(key, bytes(100))
        os.utime(tmp_path / key, (age, age))
    assert cache.get(keys[0]) == bytes(100)
    cache.put(keys[2], bytes(100))
    cache.shrink(cache.limit)
    assert sorted(os.listdir(tmp_path)) == [keys[2], keys[0], "notes"]


@pytest.mark.parametrize("form", ["{}", "{} -DA", "'{}' -DA"])
def test_cc_may_hold_spaces_and_backslashes(tmp_path, monkeypatch, form):
    path = script(tmp_path / "my tools" / r"bin\my cc", 'exec cc "$@"')
    monkeypatch.setenv("CC", form.format(path))
    assert find_compiler("native").command == (str(path), *form.split()[1:])


def test_without_cpuinfo_two_processors_still_share_no_objects(monkeypatch):
    def identity(processor):
        monkeypatch.setattr(platform, "processor", lambda: processor)
        compiler._probe.cache_clear()
        return find_compiler("native").identity

    monkeypatch.setattr(compiler, "open", mock.Mock(side_effect=FileNotFoundError), raising=False)
    assert identity("Intel64 Family 6 Model 85") != identity("AMD64 Family 23 Model 1")
    compiler._probe.cache_clear()


def test_clang(monkeypatch):
    if not shutil.which("clang"):
        pytest.skip("clang is not installed")
    monkeypatch.setenv("CC", "clang -Wall -Wextra -Werror")
    assert answer() == 1


def test_a_missing_or_failing_compiler_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    failing = script(tmp_path / "failing", "echo one >&2; echo 'error: two' >&2; exit 1")
    for variables, message in [
        ({"CC": "absent-cc -O1"}, "CC='absent-cc -O1' was not found"),
        ({"CC": "'cc"}, "cannot read CC"),
        ({"CC": str(failing)}, "^failing failed: error: two$"),
        ({"CC": "true"}, "is not gcc or clang"),
        ({"CC": "", "PATH": str(tmp_path)}, "no C compiler found; install gcc or clang"),
    ]:
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)
        with pytest.raises(ToolchainError, match=message):
            check_request(tmp_path / "out", "model", "native")


@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only"])
def test_fast_math_is_refused(monkeypatch, flag):
    monkeypatch.setenv("CC", f"cc {flag}")
    with pytest.raises(ToolchainError, match="Fast-math flags"):
        load_unit("kernels.c", '#include "loops.h"\n')


def test_a_failed_link_quotes_the_linker(monkeypatch):
    monkeypatch.setenv("CC", "cc -labsent")
    with pytest.raises(ToolchainError, match=r"failed: .*absent"):
        answer()


def test_the_dumped_commands_build_the_library(tmp_path, monkeypatch):
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path / "empty"))
    messages = []
    assert answer(dump=tmp_path / "a dump", progress=messages.append) == 1
    assert messages[-1] == "Linking"
    subprocess.run(["sh", tmp_path / "a dump" / "build.sh"], check=True)
    assert (tmp_path / "a dump" / "libmodel.so").is_file()


@pytest.mark.parametrize("file", ["config.h", "build.sh"])
def test_a_dump_overwrites_an_earlier_dump_and_nothing_else(tmp_path, file):
    (tmp_path / file).write_text("mine")
    with pytest.raises(ToolchainError, match=f"{file} is not from a dump"):
        answer(dump=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {file: "mine"}
    (tmp_path / file).unlink()
    assert [answer(bias, dump=tmp_path) for bias in (1, 2)] == [1, 2]
    assert "BIAS 2" in (tmp_path / "sample.h").read_text()


def test_kernels_bring_what_they_need():
    plain, with_winograd = (Conv.record.files(x) for x in (set(), {Option.WINOGRAD_LINES}))
    extra = set(runtime_sources("m", plain)) - set(runtime_sources("m"))
    assert extra == {"conv.c", "gemm.c", "microkernel.c"}
    assert "winograd.c" in runtime_sources("m", with_winograd)


def test_weights_are_written_in_row_major_order_without_a_copy(tmp_path):
    large = np.arange(8 << 20, dtype=np.float32).reshape(1, 2048, -1).transpose(0, 2, 1)
    arrays = ((128, large), (0, np.array(3, ">i2")), (64, np.zeros((0, 2), np.int8)))
    artifact = replace(sample.artifact(), weights=Section(large.nbytes + 131, arrays))
    tracemalloc.start()
    try:
        writer.write_file(artifact, sample.CONVENTIONS, tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 4
    finally:
        tracemalloc.stop()
    content = (tmp_path / "file").read_bytes()
    assert content.endswith(b"\3" + bytes(127) + large.tobytes() + bytes(3))
    assert writer.write_memory(artifact, sample.CONVENTIONS)[:] == content
    assert layout.read_file(tmp_path / "file")[b"PYTH"].startswith(b"{")


def test_state_of_zeros_takes_no_room():
    def size(*arrays):
        artifact = replace(sample.artifact(), state=Section(1 << 20, arrays))
        return len(writer.write_memory(artifact, sample.CONVENTIONS))

    assert size((0, np.zeros(1 << 16))) == size()
    assert size((0, -np.zeros(1 << 16))) == size() + (8 << 16)
