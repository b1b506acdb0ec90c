"""A GPU that is not there: the kernels' own source, compiled for the host and run there."""

import ctypes
import functools
import re
import subprocess
import tempfile
import threading
from pathlib import Path

from ingot.backends.gpu.drivers.cuda import Nvrtc
from ingot.backends.gpu.drivers.driver import compiler_failure
from ingot.backends.gpu.tasks import BLOCK_THREADS

HERE = Path(__file__).parent
WARPS = {"cuda.h": 32, "hip.h": 64}
ARCHITECTURES = (80, 90)
_UNDEFINED = "alignment,bounds,integer-divide-by-zero,shift-exponent,signed-integer-overflow"
_ONE_GRID_AT_A_TIME = threading.Lock()


def load(image, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "image.so").write_bytes(image)
        return ctypes.CDLL(f"{folder}/image.so", mode)


@functools.cache
def scheduler():
    command = ["cc", "-O2", "-shared", "-fPIC", HERE / "emulator.c", "-o"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command, f"{folder}/emulator.so"], check=True)
        library = ctypes.CDLL(f"{folder}/emulator.so", ctypes.RTLD_GLOBAL)
    library.emulate.restype = ctypes.c_char_p
    return library


class HostCompiler:
    def __init__(self, dialect):
        self.dialect = dialect
        self.identity = f"emulated {dialect} {(HERE / 'emulator.h').read_text()}"

    def compile(self, text, headers):
        names = re.findall(r'(?:IG_KERNEL|extern "C" __global__ void) (\w+)\(', text)
        with tempfile.TemporaryDirectory() as folder:
            for name, header in headers.items():
                Path(folder, name).write_text(header)
            command = [
                *("c++", "-xc++", "-", "-std=c++17", "-ffreestanding", "-nostdinc", "-nostdlib"),
                *(f"-I{folder}", "-include", HERE / "emulator.h", "-ffp-contract=off", "-fPIC"),
                *(f"-DIG_WARP={WARPS[self.dialect]}", f"-DIG_BLOCK={BLOCK_THREADS}", "-pipe"),
                *(f"-fsanitize={_UNDEFINED}", "-fsanitize-undefined-trap-on-error"),
                *("-fno-exceptions", "-shared", "-lm", "-o", f"{folder}/kernel.so"),
            ]
            whole = text + "".join(f"\nEMULATE({name})" for name in names)
            done = subprocess.run(command, input=whole, capture_output=True, text=True)
            if done.returncode:
                raise compiler_failure("c++", done.stderr)
            return Path(folder, "kernel.so").read_bytes()


class Emulated:
    """A driver whose device memory is the host's."""

    def __init__(self, dialect):
        self.compiler, self._warp = HostCompiler(dialect), WARPS[dialect]
        self._kept, self._scheduler = [], scheduler()

    def load(self, image, name):
        return load(image)[f"emulated_{name}"]

    def pinned_memory(self, size):
        self._kept.append(memory := ctypes.create_string_buffer(b"\xff" * (size + 16)))
        aligned = -(-ctypes.addressof(memory) // 16) * 16
        return aligned, aligned

    def launch(self, launches, stream):
        for each in launches:
            shape, given = (ctypes.c_uint * 6)(*each.grid, *each.block), each.parameters
            with _ONE_GRID_AT_A_TIME:
                fault = self._scheduler.emulate(
                    each.function, shape, self._warp, ctypes.c_void_p(given)
                )
            assert fault is None, fault.decode()


def nvrtc_report(text, headers, architecture):
    """The PTX of a kernel, once NVRTC has compiled it without a warning or a spill."""
    ptx, log, cubin = Nvrtc(architecture).outputs(text, headers, "PTX", "ProgramLog", "CUBIN")
    log = log.decode().rstrip("\0")
    assert cubin.startswith(b"\x7fELF") and f"sm_{architecture}" in log
    assert "warning" not in log, log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    return ptx.decode()
