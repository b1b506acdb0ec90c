"""A model as a guest in a process: its threads, signals, floating-point mode and quotas."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import ingot
from ingot.artifacts.folder.build import build_folder
from ingot.runtime.model import threads_of
from ingot.toolchain.compiler import COMPILE_FLAGS
from tests.helpers.runtimes import executed
from tests.helpers.support import import_source
from tests.runtime import sample
from tests.toolchain.targets.kit import need, need_x86, run

CHECKS = Path(__file__).with_name("thread_checks.c")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("build")
    build_folder(sample.artifact(state=True), sample.CONVENTIONS, out)
    return out


def test_forks_crashes_interrupts_and_rounding_in_c(folder, tmp_path):
    run("cc", "-I", folder, CHECKS, folder / "libmodel.a", "-lm", "-pthread", cwd=tmp_path)
    assert run("./a.out", folder / "model.ingot", cwd=tmp_path).stdout == "passed\n"


def test_interrupts_and_rounding_on_aarch64(folder, tmp_path):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    sources = [*COMPILE_FLAGS, "-O0", "-I", folder, CHECKS, *folder.glob("src/*.c")]
    run("aarch64-linux-gnu-gcc", "-static", *sources, "-lm", "-pthread", cwd=tmp_path)
    done = run("qemu-aarch64", "./a.out", folder / "model.ingot", "emulated", cwd=tmp_path)
    assert done.stdout == "passed\n"


def test_every_thread_flushes_subnormals_when_the_caller_does():
    x = torch.full((1 << 21,), 1e-30)
    model = ingot.compile(lambda x: x * 1e-10, (x,), threads=2)
    for flushes in (False, True, False):
        torch.set_flush_denormal(flushes)
        try:
            results = [model(x).view(torch.int32) for _ in range(8)]
        finally:
            torch.set_flush_denormal(False)
        assert {int(x.count_nonzero()) for x in results} == {0 if flushes else x.numel()}


class AlarmError(Exception):
    pass


@pytest.fixture
def alarm():
    """Sets off a signal whose handler lets two go by, and then raises."""
    seen = []

    def handle(*_):
        seen.append(None)
        if len(seen) == 3:
            raise AlarmError

    before = signal.signal(signal.SIGALRM, handle)
    yield lambda: signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def count_to(x, end):
    return torch.while_loop(lambda x: x != end, lambda x: (x + 2,), (x,))[0]


def count_in_python(x, end):
    while x != end:
        x = x + 2
    return x


@pytest.mark.slow
@pytest.mark.parametrize("source", [count_to, count_in_python])
@pytest.mark.parametrize("route", ["compiled", "runtime"])
def test_a_signal_stops_an_endless_loop(route, source, alarm):
    zero, odd, even = torch.tensor(0), torch.tensor(-1), torch.tensor(10)
    if route == "runtime":
        captured = import_source(source, (zero, even))
        model = executed(captured.program, captured.conventions)
    else:
        model = ingot.compile(source, (zero, even))
    alarm()
    with pytest.raises(AlarmError):
        model(zero, odd)
    assert model(zero, even) == 10


def test_a_handler_cannot_use_the_state_of_the_call_that_ctrl_c_interrupts():
    total, zero, odd = torch.tensor(0), torch.tensor(0), torch.tensor(-1)
    model = ingot.compile(lambda x, end: total.add_(count_to(x, end)) * 1, (zero, torch.tensor(4)))
    before = signal.signal(signal.SIGINT, lambda *_: model.save_state())
    try:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(ingot.IngotError, match="a signal handler cannot use a model"):
            model(zero, odd)
    finally:
        signal.signal(signal.SIGINT, before)
    model.reset()
    assert model(zero, torch.tensor(4)) == 4


def test_an_event_loop_hears_of_one_ctrl_c_once():
    total, heard = torch.tensor(0), []
    model = ingot.compile(lambda x, end: total.add_(count_to(x, end)) * 1, (total * 1, total + 4))

    async def serve():
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, heard.append, "SIGINT")
        (timer := threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))).start()
        model(torch.tensor(0), torch.tensor(40_000_000))
        timer.join()
        await asyncio.sleep(0.1)

    asyncio.run(serve())
    assert heard == ["SIGINT"]


def test_other_handlers_wait_until_the_state_is_whole():
    total, saved = torch.tensor(0), []
    model = ingot.compile(lambda x, end: total.add_(count_to(x, end)) * 1, (total * 1, total + 4))
    before = signal.signal(signal.SIGUSR1, lambda *_: saved.append(model.save_state()))
    try:
        (timer := threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1))).start()
        assert model(torch.tensor(0), torch.tensor(20_000_000)) == 20_000_000
        timer.join()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(saved) == 1


@pytest.mark.parametrize("outcome", ["is trimmed", "outgrows its room", "is an error"])
def test_a_waiting_handler_saves_the_state_whatever_follows_the_run(outcome):
    def counted(x, end, length):
        count = count_to(x, end)
        if length < 0:
            raise ValueError("no length")
        marks = torch.zeros((length + count - end).item())
        return marks + total.add_(count)

    total, zero, saved = torch.tensor(0), torch.tensor(0), []
    model = ingot.compile(counted, (zero, zero + 4, zero + 3))
    length = {"is trimmed": 3, "outgrows its room": 1000, "is an error": -1}[outcome]
    before = signal.signal(signal.SIGUSR1, lambda *_: saved.append(try_to_save()))

    def try_to_save():
        with contextlib.suppress(ingot.IngotError):  # A failed run may leave no state to save.
            return model.save_state()

    try:
        (timer := threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGUSR1))).start()
        if length < 0:
            with pytest.raises(Exception, match="no length"):
                model(zero, zero + 20_000_000, zero + length)
        else:
            assert model(zero, zero + 20_000_000, zero + length).tolist() == [20_000_000] * length
        timer.join()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(saved) == 1 and (saved[0] or length < 0)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_stops_a_reduction_to_one_number(threads, alarm):
    x = torch.ones(1 << 22)
    model = ingot.compile(lambda x: (x[:, None] - x).abs().sum(), (x.to("meta"),), threads=threads)
    alarm()
    with pytest.raises(AlarmError):
        model(x)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_stops_one_long_kernel(threads, alarm):
    def pairs(x):
        return torch.sin(x[:, None] * x).sum(1)

    length = {0: torch.export.Dim("length", min=2)}
    model = ingot.compile(pairs, (torch.rand(8),), dynamic_shapes=(length,), threads=threads)
    alarm()
    with pytest.raises(AlarmError):
        model(torch.ones(1 << 21))  # It would take an hour.
    signal.setitimer(signal.ITIMER_REAL, 0)
    x = torch.rand(20_011)  # This takes several slices.
    expected = torch.sin(x[::97, None] * x).sum(1)
    torch.testing.assert_close(model(x)[::97], expected, rtol=1e-4, atol=0)


BOUND = """
import os, sys, numpy, ingot
from ingot import host
from ingot.runtime import model

given = os.sched_getaffinity(0)
loaded_first = ingot.load(sys.argv[1], threads=2)
import torch

assert len(os.sched_getaffinity(0)) < len(given), "OpenMP has not bound the main thread"
assert host.allowed_processors() == given
assert model.threads_of(ingot.load(sys.argv[1])) == int(sys.argv[2])
before = set(os.listdir("/proc/self/task"))
loaded_first(numpy.ones((6000, 4), "float32"))
(worker,) = set(os.listdir("/proc/self/task")) - before
assert os.sched_getaffinity(int(worker)) == given != os.sched_getaffinity(0)
"""


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it takes two processors")
def test_workers_do_not_inherit_the_core_that_openmp_binds_the_main_thread_to(folder):
    threads = threads_of(ingot.load(folder))
    settings = os.environ | {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    command = [sys.executable, "-c", BOUND, folder, str(threads)]
    subprocess.run(command, env=settings, check=True, timeout=120)


QUOTAS = r"""
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <string.h>

FILE *__real_fopen(const char *, const char *);
FILE *__wrap_fopen(const char *path, const char *mode) { return __real_fopen(path + 1, mode); }
int __wrap_sched_getaffinity(int thread, size_t size, cpu_set_t *set) {
  memset(set, 0, size);
  for (int i = 0; i < 64; i++) CPU_SET(i, set);
  return thread;
}
int model_default_threads(void);
int main(void) { return printf("%d", model_default_threads()) < 0; }
"""


def v1(group, quota):
    files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000}
    return {f"cpu{group}/{name}": number for name, number in files.items()}


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/a", {"a/cpu.max": "max 100000"}, 64),
        ("5:cpuset:/x\n4:cpu,cpuacct:/a/b\n0::/y", v1("", -1) | v1("/a/b", 400_000), 4),
        ("0::/y\n4:cpuacct,cpu:/a/b", v1("/a", 200_000) | v1("/a/b", -1), 2),
        ("4:cpu:/docker/1f", v1("", 500_000), 5),
        ("4:cpuacct:/a", v1("/a", 200_000), 64),
    ],
)
def test_the_default_threads_keep_to_a_quota(groups, files, threads, folder, tmp_path):
    """The program sees 64 processors, and its own folder as the root."""
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**named, "proc/self/cgroup": groups, "main.c": QUOTAS}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    wraps = "-Wl,--wrap=fopen,--wrap=sched_getaffinity"
    run("cc", "main.c", folder / "libmodel.a", wraps, cwd=tmp_path)
    assert run("./a.out", cwd=tmp_path).stdout == str(threads)


def test_a_shipped_library_is_hardened(folder):
    headers = run("readelf", "-lWd", folder / "libmodel.so").stdout
    assert "GNU_RELRO" in headers and "BIND_NOW" in headers and " RWE " not in headers
    assert np.array_equal(ingot.load(folder)(sample.rows(1)), [[1, 3, 7, 13]])


def test_a_library_for_android_suits_pages_of_16_kb(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -D__ANDROID__ -Wl,-z,max-page-size=4096")
    build_folder(sample.artifact(), sample.CONVENTIONS, tmp_path)
    segments = run("readelf", "-lW", tmp_path / "libmodel.so").stdout.splitlines()
    assert {line.split()[-1] for line in segments if " LOAD " in line} == {"0x4000"}


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "is_aligned"), [("", True), ("-D_WIN64", False)])
def test_gcc_for_windows_takes_no_vector_to_be_aligned(flags, is_aligned, tmp_path, monkeypatch):
    """Debian's MinGW has a patch of its own for that, so Linux's gcc plays the part."""
    need_x86()
    monkeypatch.setenv("CC", f"gcc -march=skylake-avx512 {flags}")
    ingot.build(lambda x: (x @ x).softmax(1), torch.ones(64, 64), out=tmp_path)
    code = run("objdump", "-d", tmp_path / "libmodel.so").stdout
    assert bool(re.search(r"vmovap|vmovdqa", code)) == is_aligned
