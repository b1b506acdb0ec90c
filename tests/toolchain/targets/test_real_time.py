"""Generated kernels and the executor, among many threads and where nothing may block."""

import subprocess
import sys

import pytest
import torch

import ingot
from ingot import api
from ingot.artifacts.file import standalone
from ingot.artifacts.folder import build as folders
from ingot.artifacts.folder.size_report import Blame
from ingot.backends.bytecode.print_runtime import generate_runtime
from ingot.options import Options
from ingot.toolchain.compiler import COMPILE_FLAGS
from tests.artifacts import models
from tests.toolchain.targets.kit import HERE, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses seccomp and GNU ld")
WRAPS = [f"-Wl,--wrap={x}" for x in ("malloc", "calloc", "posix_memalign", "pthread_mutex_lock")]
LENGTHS = ({0: torch.export.Dim("length", min=2, max=50)},)


@pytest.fixture(scope="module", params=["build", "runtime"])
def folder(request, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    if request.param == "build":
        ingot.build(*models.everything(), dynamic_shapes=LENGTHS, out=out)
        return out
    made = api.pack_in_memory(api.Request(*models.everything(), LENGTHS, Options()), "", len)
    generated = generate_runtime(made.assembly.table_entries, ())
    folders.build_runtime(generated, Blame({}, {}), "", out, name="model")
    standalone.write(made.artifact, made.conventions, out / "model.ingot", embed=False)
    return out


def program(folder, *parts):
    run(
        "cc",
        "-I.",
        HERE / "real_time.c",
        *parts,
        *WRAPS,
        "-lm",
        "-pthread",
        "-o",
        "app",
        cwd=folder,
    )
    return lambda mode: subprocess.run(
        ["./app", "model.ingot", mode], cwd=folder, capture_output=True, text=True
    )


@pytest.mark.slow
def test_a_run_makes_no_allocation_lock_or_system_call(folder):
    app = program(folder, "libmodel.a")
    assert app("counted").returncode == 0
    if (status := app("sealed").returncode) == 77:
        pytest.skip("this system has no strict seccomp; allocations and locks were counted")
    assert status == 0


@pytest.mark.slow
def test_eight_threads_are_clean_under_thread_sanitizer(folder):
    sources = sorted(folder.glob("src/*.c"))
    done = program(folder, *COMPILE_FLAGS, "-O0", "-fsanitize=thread", *sources)("threads")
    if "FATAL: ThreadSanitizer" in done.stderr:
        pytest.skip("ThreadSanitizer does not work on this machine")
    assert (done.returncode, done.stderr) == (0, "")
