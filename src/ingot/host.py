"""Where the operating systems that Python runs on differ."""

import _ctypes
import ctypes
import os
import sys
from collections.abc import Callable


def library_files(name: str) -> tuple[str, ...]:
    """What a model's shared library may be called here."""
    if sys.platform == "win32":
        return (f"{name}.dll",)
    return (f"lib{name}.so", f"lib{name}.dylib") if sys.platform == "darwin" else (f"lib{name}.so",)


def library_file(name: str) -> str:
    """What a native build calls it."""
    return library_files(name)[0]


def unload(library: ctypes.CDLL) -> None:
    if sys.platform == "win32":
        _ctypes.FreeLibrary(library._handle)
    else:
        _ctypes.dlclose(library._handle)


def after_fork(callback: Callable[[], object]) -> None:
    """Has each forked child call it."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


def allowed_processors() -> set[int]:
    """On Linux, those of this thread before OpenMP bound it to a place, as in processors.c."""
    own, process, places = os.sched_getaffinity(0), ctypes.CDLL(None), []
    for place in range(getattr(process, "omp_get_num_places", int)()):
        members = (ctypes.c_int * process.omp_get_place_num_procs(place))()
        process.omp_get_place_proc_ids(place, members)
        places.append(set(members))
    return own.union(*places) if own in places else own
