"""Hides the differences between the operating systems that Python runs on."""

import _ctypes
import ctypes
import os
import sys
from collections.abc import Callable


def library_files(name: str) -> tuple[str, ...]:
    """Returns the file names that a model's shared library may have on this system."""
    if sys.platform == "win32":
        return (f"{name}.dll",)
    return (f"lib{name}.so", f"lib{name}.dylib") if sys.platform == "darwin" else (f"lib{name}.so",)


def library_file(name: str) -> str:
    """Returns the file name that a native build gives its shared library."""
    return library_files(name)[0]


def unload(library: ctypes.CDLL) -> None:
    if sys.platform == "win32":
        _ctypes.FreeLibrary(library._handle)
    else:
        _ctypes.dlclose(library._handle)


def after_fork(callback: Callable[[], object]) -> None:
    """Registers a callback to run in each forked child."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


def allowed_processors() -> set[int]:
    """Returns this thread's Linux CPU affinity from before OpenMP bound it, like processors.c."""
    own, process, places = os.sched_getaffinity(0), ctypes.CDLL(None), []
    if not hasattr(process, "omp_get_num_places"):
        return own
    for place in range(process.omp_get_num_places()):
        members = (ctypes.c_int * process.omp_get_place_num_procs(place))()
        process.omp_get_place_proc_ids(place, members)
        places.append(set(members))
    return own.union(*places) if own in places else own
