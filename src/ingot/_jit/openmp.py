"""Runs segments on PyTorch's OpenMP threads.

Those spin for milliseconds after each operator, so Ingot's own pool would find its cores taken.
"""

import ctypes
import functools
import multiprocessing
import os

import torch

from ingot import torch_compat
from ingot._native import OPENMP_PARALLEL_FOR
from ingot.runtime.sessions import Threads

_FUNCTIONS = (
    "GOMP_parallel_start",
    "GOMP_parallel_end",
    "omp_get_thread_num",
    torch_compat.THREAD_COUNT,
)
"""The fields of the struct `openmp` in csrc/python/openmp.c."""
_MIN_ELEMENTS = 1 << 16
"""On tensors this large PyTorch uses its threads too."""
_IMPORTING_PROCESS = os.getpid()


class _OpenMpThreads:
    parallel_for = OPENMP_PARALLEL_FOR

    def __init__(self) -> None:
        # A library's handle also finds the symbols of the libraries that it depends on.
        library = ctypes.CDLL(torch_compat.NATIVE_LIBRARY)
        found = (ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in _FUNCTIONS)
        self._context = (ctypes.c_void_p * len(_FUNCTIONS))(*found)
        self.address = ctypes.addressof(self._context)


def openmp_threads_for(threads: int, largest_tensor: int) -> Threads | None:
    """Returns PyTorch's threads if they suit a segment."""
    suits = largest_tensor >= _MIN_ELEMENTS and threads == torch.get_num_threads()
    # OpenMP's threads do not survive a fork, and OpenMP would wait for them forever.
    is_child = os.getpid() != _IMPORTING_PROCESS or multiprocessing.parent_process() is not None
    return _find_threads() if suits and not is_child else None


@functools.cache
def _find_threads() -> Threads | None:
    try:
        return _OpenMpThreads() if torch.backends.openmp.is_available() else None  # type: ignore[no-untyped-call]
    except (AttributeError, OSError):  # Not every build of PyTorch has these symbols.
        return None
