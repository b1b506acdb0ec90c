"""The hot kernels against float64, on random shapes and strides, for each compiler and target.

For a longer sweep, set INGOT_KERNEL_TRIALS to the number of cases for each kernel and build.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from ingot.backends.c.hot_header import print_header
from ingot.ir.hot import RECORDS, Option
from ingot.ir.hot.records import HEADER
from ingot.toolchain.sources import CSRC
from tests.helpers.paths import C_INCLUDES
from tests.helpers.sweeps import sampled

RUNTIME = CSRC / "kernels"
DRIVER = Path(__file__).with_name("kernels_driver.c")
KERNELS = ["matmul", "conv", "winograd", "depthwise", "planar", "attention"]
TRIALS = int(os.environ.get("INGOT_KERNEL_TRIALS", "200"))
FLAGS = [
    *("-O2", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-fwrapv", "-Wall", "-Wextra", "-Werror"),
]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
LEFT_OUT = {"gcc-native-lean": {Option.PLAIN_WEIGHTS, Option.NARROW_WEIGHTS, Option.EDGE_TILES}}

# A compiler, its flags, and what runs the program.
BUILDS = {
    "gcc-native-sanitized": ("gcc", ["-march=native", *SANITIZE], []),
    "gcc-native-lean": ("gcc", ["-march=native"], []),
    "gcc-avx2": ("gcc", ["-march=haswell"], []),
    "clang-native": ("clang", ["-march=native"], []),
    "clang-x86-64": ("clang", ["-march=x86-64"], []),
    "gcc-aarch64": ("aarch64-linux-gnu-gcc", ["-static"], ["qemu-aarch64"]),
}


def skip_unless_runnable(name):
    compiler, flags, runner = BUILDS[name]
    for tool in [compiler, *runner]:
        if shutil.which(tool) is None:
            pytest.skip(f"{tool} is not installed")
    if {"-march=haswell", "-march=x86-64"} & set(flags) and platform.machine() != "x86_64":
        pytest.skip("the CPU is not x86-64")
    cpu = Path("/proc/cpuinfo")
    if "-march=haswell" in flags and not (cpu.exists() and "avx2" in cpu.read_text()):
        pytest.skip("the CPU has no AVX2")


@pytest.fixture(scope="module", params=sampled(BUILDS, 3))
def driver(request, tmp_path_factory):
    """The command that runs one build of the driver, and its first seed and number of cases."""
    skip_unless_runnable(request.param)
    compiler, flags, runner = BUILDS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "config.h").write_text("#define IG_PREFIX model\n")
    options = {*Option} - {Option.BYTE_EPILOGUES} - LEFT_OUT.get(request.param, set())
    (folder / HEADER).write_text(print_header(options))
    files = {file for name in RECORDS.keys() & KERNELS for file in RECORDS[name].files(options)}
    sources = [DRIVER, *(RUNTIME / f"{name}.c" for name in sorted(files))]
    program = folder / "driver"
    includes = [f"-I{folder}", *C_INCLUDES]
    subprocess.run(
        [compiler, *FLAGS, *flags, *includes, *sources, "-lm", "-o", program], check=True
    )
    first_seed = list(BUILDS).index(request.param) * TRIALS
    return [*runner, program], first_seed, TRIALS // 4 if runner else TRIALS


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_agrees_with_float64_whatever_the_threads(driver, kernel):
    command, first_seed, trials = driver
    trials //= 25 if kernel == "winograd" else 1  # Its cases are large.
    run = subprocess.run(
        [*command, kernel, str(first_seed), str(trials)], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (0, f"{trials} passed\n"), run.stdout + run.stderr
