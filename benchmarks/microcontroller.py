"""Measures keyword_cnn on an emulated Cortex-M4. It counts instructions, not a board's cycles."""

import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from elftools.elf.elffile import ELFFile

import ingot
from benchmarks.case import Case, make_case
from benchmarks.report import table

COMPILER = (
    *(sys.executable, "-m", "ziglang", "cc"),
    *("-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp"),
)
EMULATOR = (
    "qemu-system-arm -M mps2-an386 -display none -nic none -semihosting -icount 0 -kernel app"
)
_BOARD = Path(__file__).with_name("cortex_m4.c")
_LOOP_ROUNDS = 1_000_000


@dataclass(frozen=True)
class Usage:
    """Of a whole firmware image. Its input is in neither memory, and its output in RAM."""

    flash: int
    ram: int
    """With the stack."""
    stack: int
    instructions: int
    output: Any
    complaint: str
    """The error of a call whose batch is -7."""


def on_board(case: Case, folder: Path, **options: Any) -> Usage:
    with mock.patch.dict(os.environ, CC=shlex.join(COMPILER)):
        ingot.build(case.module, case.inputs, out=folder, target="embedded", **options)
    return emulate(folder, case.arrays[0], case.expected[0])


def emulate(folder: Path, given: Any, expected: Any) -> Usage:
    """Runs an embedded build on an input. `expected` gives the shape of the output."""
    shapes = [f"{x.ndim}, {{{', '.join(map(str, x.shape))}}}" for x in (given, expected)]
    (folder / "case.h").write_text(
        f"static const float input_data[] = {{{', '.join(map(str, given.flat))}}};\n"
        f"#define INPUT_SHAPE {shapes[0]}\n#define OUTPUT_SHAPE {shapes[1]}\n"
        f"#define OUTPUT_COUNT {expected.size}\n#define LOOP_ROUNDS {_LOOP_ROUNDS}\n"
    )
    files = [_BOARD, "example.c", "libmodel.a", "-T", _BOARD.with_suffix(".ld")]
    link = [*COMPILER, "-Os", "-g", f"-I{folder}", *map(str, files), "-Wl,-e,start,--gc-sections"]
    subprocess.run([*link, "-o", "app"], cwd=folder, check=True)
    run = subprocess.run(EMULATOR.split(), cwd=folder, check=True, capture_output=True, text=True)
    *lines, complaint = (line for line in run.stderr.split("\n") if "warning" not in line)
    status, loop_ticks, ticks, stack, *bits = (int(line, 16) for line in lines)
    if status:
        raise RuntimeError(f"the model failed with the status {status}")
    with (folder / "app").open("rb") as file:
        sizes = {x.name: x["sh_size"] for x in ELFFile(file).iter_sections()}
    return Usage(
        sizes[".text"] + sizes.get(".data", 0) - given.nbytes,
        sizes.get(".data", 0) + sizes[".bss"] + stack,
        stack,
        round(ticks * 2 * _LOOP_ROUNDS / loop_ticks),
        np.array(bits, np.uint32).view(np.float32).reshape(expected.shape),
        complaint,
    )


@torch.no_grad()
def measure(folder: Path) -> list[dict[str, str]]:
    case = make_case("keyword_cnn", 1)
    samples = [torch.randn_like(case.inputs[0]) for _ in range(32)]
    usages = {
        "float32": on_board(case, folder / "float32"),
        "calibrated int8": on_board(case, folder / "int8", precision="int8", calibration=samples),
    }
    return [
        {
            "keyword_cnn": name,
            "Flash, KB": f"{usage.flash / 1000:.1f}",
            "RAM, KB": f"{usage.ram / 1000:.1f}",
            "Of which stack": f"{usage.stack / 1000:.1f}",
            "Instructions for a multiply-add": f"{2 * usage.instructions / case.flops():.2f}",
            "Relative error": f"{case.error(usage.output):.0e}",
        }
        for name, usage in usages.items()
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(table(measure(Path(scratch))))
