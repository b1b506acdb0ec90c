"""Runs short segments on PyTorch's own threads.

Those spin for milliseconds after each operator, so threads of Ingot's would find their cores taken.
"""

import ctypes
import functools
import multiprocessing
import os
from importlib import import_module

import torch

from ingot import torch_compat
from ingot.runtime.sessions import Threads

_FUNCTIONS = (
    "GOMP_parallel",
    "omp_get_thread_num",
    "omp_get_num_threads",
    torch_compat.THREAD_COUNT,
)
_MOST_CALLS = 8
"""OpenMP waits for all its threads after each kernel, which takes long on a busy machine."""
_FEWEST_ELEMENTS = 1 << 16
"""On tensors this large PyTorch uses its threads too."""
_FIRST_PROCESS = os.getpid()


class _Team:
    def __init__(self) -> None:
        # A library's handle also finds the symbols of those that it depends on.
        library = ctypes.CDLL(torch_compat.NATIVE_LIBRARY)
        found = (ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in _FUNCTIONS)
        self._context = (ctypes.c_void_p * len(_FUNCTIONS))(*found)
        self.address = ctypes.addressof(self._context)
        self.parallel_for: int = import_module("ingot._jit._team").parallel_for()


def team_for(threads: int, calls: int | None, largest_tensor: int) -> Threads | None:
    is_short = calls is not None and calls <= _MOST_CALLS
    suits = is_short and largest_tensor >= _FEWEST_ELEMENTS and threads == torch.get_num_threads()
    # OpenMP's threads do not survive a fork, and it would wait for them forever.
    is_child = os.getpid() != _FIRST_PROCESS or multiprocessing.parent_process() is not None
    return _team() if suits and not is_child else None


@functools.cache
def _team() -> Threads | None:
    try:
        return _Team() if torch.backends.openmp.is_available() else None  # type: ignore[no-untyped-call]
    except (AttributeError, ImportError, OSError):
        return None
