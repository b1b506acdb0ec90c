"""Builds and runs kernels.c. Usage: python -m benchmarks.kernels [TEXT]"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import machine
from ingot.backends.c.hot_header import print_header
from ingot.ir.hot import Attention, Conv, Depthwise, Matmul, Option
from ingot.ir.hot.records import HEADER
from ingot.toolchain.compiler import COMPILE_FLAGS
from ingot.toolchain.sources import runtime_sources


def main(arguments: list[str]) -> int:
    options = {*Option} - {Option.BYTE_EPILOGUES}
    files = {x for op in (Matmul, Conv, Depthwise, Attention) for x in op.record.files(options)}
    sources = runtime_sources("model", files) | {HEADER: print_header(options).encode()}
    compiler, *flags = machine.compiler()
    with tempfile.TemporaryDirectory() as folder:
        for name, text in sources.items():
            Path(folder, name).write_bytes(text)
        units = [str(Path(__file__).with_suffix(".c")), *(f"{file}.c" for file in sorted(files))]
        command = [
            compiler,
            "-march=native",
            *flags,
            *COMPILE_FLAGS,
            "-I.",
            *units,
            "-o",
            "kernels",
        ]
        subprocess.run(command, cwd=folder, check=True)
        return subprocess.run([Path(folder, "kernels"), *arguments], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
