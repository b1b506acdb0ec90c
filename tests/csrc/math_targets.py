"""Builds and runs the C drivers of the math tests, for each compiler and instruction set."""

import math
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ingot.toolchain.sources import CSRC
from tests.helpers.paths import C_INCLUDES

HERE = Path(__file__).resolve().parent
HEADERS = CSRC / "math"
BINARY = ("atan2", "hypot", "pow")
FLAGS = (
    *("-O2", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"),
    *("-Wall", "-Wextra", "-Werror", *C_INCLUDES),
)


@dataclass(frozen=True)
class Target:
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()
    cpu_flag: str | None = None

    def missing(self):
        """Why this machine cannot build for the target and run the result, if so."""
        cross = ("aarch64-linux-gnu-gcc",) if self.emulator else ()
        for program in (self.compiler[0], *self.emulator, *cross):
            if not shutil.which(program):
                return f"{program} is not installed"
        if self.cpu_flag:
            info = Path("/proc/cpuinfo")
            flags = info.read_text().split() if info.exists() else []
            if platform.machine() != "x86_64" or self.cpu_flag not in flags:
                return f"the CPU lacks {self.cpu_flag}"
        return None

    def build(self, source, folder):
        """Returns the command that runs the program."""
        program = folder / Path(source).stem
        subprocess.run([*self.compiler, *FLAGS, HERE / source, "-o", program, "-lm"], check=True)
        return [*self.emulator, program]


TARGETS = {
    "gcc-native": Target(("gcc", "-march=native")),
    "gcc-avx2": Target(("gcc", "-march=x86-64-v3"), cpu_flag="avx2"),
    "gcc-sse2": Target(("gcc", "-march=x86-64"), cpu_flag="sse2"),
    # Hiding SSE2 selects the code for CPUs that the headers know nothing about.
    "gcc-plain": Target(("gcc", "-march=x86-64", "-U__SSE2__"), cpu_flag="sse2"),
    "gcc-neon": Target(("aarch64-linux-gnu-gcc", "-static"), ("qemu-aarch64",)),
    "clang-native": Target(("clang", "-march=native")),
    "clang-avx2": Target(("clang", "-march=x86-64-v3"), cpu_flag="avx2"),
    "clang-sse2": Target(("clang", "-march=x86-64"), cpu_flag="sse2"),
    "clang-neon": Target(("clang", "--target=aarch64-linux-gnu", "-static"), ("qemu-aarch64",)),
}


def stated_bounds():
    """Each function's bound in ULP, from the comment above it. Both types have the same."""
    pattern = r"/\* Within ([\d.]+) ULP[^\n]*\nIG_INLINE ig_vec ig_([a-z\d]+)"
    text = "".join(path.read_text() for path in sorted(HEADERS.glob("vmath*.h")))
    found = re.findall(pattern, text)
    bounds = {name: float(bound) for bound, name in found}
    assert len(found) == text.count("/* Within") and len(bounds) == len(set(found))
    return bounds


def unary_bounds():
    """Those of the functions that math_driver.c can sweep."""
    return {name: bound for name, bound in stated_bounds().items() if name not in BINARY}


def largest_error(driver, name, step, sizes=(0, math.inf)):
    """The largest error in ULP over every `step`th float32, and the input that gave it."""
    command = [*driver, name, *map(str, sizes), str(step)]
    error, where = subprocess.check_output(command, text=True).split()
    return float(error), float(where)
