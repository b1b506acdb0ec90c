"""The machine's limits: its peak rate of float32 multiply-adds, and its read bandwidth."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import instructions, machine

SOURCE = Path(__file__).resolve().with_suffix(".c")
HEADERS = SOURCE.parents[1] / "src/ingot/csrc"
TRIES = 7
CACHE_LINE = 64


class Probes:
    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "limits.so")
            flags = ["-O2", "-shared", "-fPIC", f"-I{HEADERS}/core", f"-I{HEADERS}/simd"]
            flags += [] if instructions.is_held() else ["-march=native"]
            subprocess.run([*machine.compiler(), *flags, SOURCE, "-o", path], check=True)
            self.library = ctypes.CDLL(str(path))
        integer, pointer = ctypes.c_int64, ctypes.c_void_p
        self.library.multiply_add.argtypes = [integer, ctypes.c_float, pointer]
        self.library.read_memory.argtypes = [pointer, integer, integer, pointer]
        self.library.multiply_add.restype = self.library.read_memory.restype = ctypes.c_double
        self.sink = ctypes.pointer(ctypes.c_float())

    def peak_flops(self, threads: int) -> float:
        return best_rate(lambda _: self.library.multiply_add(20_000_000, 0.5, self.sink), threads)

    def read_bandwidth(self, threads: int, size: int) -> float:
        """Bytes a second over a working set of `size` bytes, from whichever cache holds it."""
        count = max(size // threads // 4, 1024)
        passes = max(1, 2**28 // count)
        # Ones, because pages of zeros that were never written are all the same page.
        buffers = [np.ones(count + CACHE_LINE, np.float32) for _ in range(threads)]
        starts = [buffer.ctypes.data + -buffer.ctypes.data % CACHE_LINE for buffer in buffers]
        return best_rate(
            lambda thread: self.library.read_memory(starts[thread], count, passes, self.sink),
            threads,
        )


def best_rate(work: Callable[[int], float], threads: int) -> float:
    """The most that `work`, which returns how much it did, does in a second on all threads."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(TRIES):
            start = time.perf_counter()
            done = sum(pool.map(work, range(threads)))
            rates.append(done / (time.perf_counter() - start))
    return max(rates)
