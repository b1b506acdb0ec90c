"""Loads native code from a private copy.

The dynamic loader maps a library's file, so `cp` over that file would crash the process.
"""

import ctypes
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

_PREFIX = "ingot-library-"
_SECONDS_TO_LOAD = 60
"""A copy younger than this may belong to a process that is about to load it."""


def load_code(code: bytes, name: str, original: Path | None = None) -> ctypes.CDLL:
    """Loads `code` as the library `name`. Where no copy may run, it loads the `original` file."""
    if hasattr(os, "memfd_create"):
        with suppress(OSError):
            return _from_memory(code, name)
    try:
        return _from_temporary_folder(code, name)
    except OSError as error:
        if original is None:
            raise
        library = _from_file(original.resolve())
        import logging  # Slow to import, and seldom needed.

        logging.getLogger("ingot").warning(
            "Ingot cannot load a copy of %s (%s), so do not write to that file while the model "
            "is open; or set TMPDIR to a folder from which code may run",
            original,
            error,
        )
        return library


def _from_memory(code: bytes, name: str) -> ctypes.CDLL:
    """Loads from an anonymous file, which works even if the temporary folder is mounted noexec."""
    with open(os.memfd_create(name), "wb") as file:
        file.write(code)
        file.flush()
        # Resolved, since a debugger that opened /proc/self would find its own process.
        return _from_file(Path("/proc/self/fd").resolve() / str(file.fileno()))


def _from_temporary_folder(code: bytes, name: str) -> ctypes.CDLL:
    import tempfile  # Slow to import, and seldom needed.

    if sys.platform == "win32":
        _remove_unused_copies(Path(tempfile.gettempdir()))
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as folder:
        path = Path(folder, name)
        path.write_bytes(code)
        return ctypes.CDLL(os.fspath(path))


def _remove_unused_copies(temporary: Path) -> None:
    """Removes the copies of earlier loads. Windows cannot delete a library while it is loaded."""
    for copy in temporary.glob(f"{_PREFIX}*/*.dll"):
        with suppress(OSError):
            if time.time() - copy.stat().st_mtime > _SECONDS_TO_LOAD:
                copy.unlink()
                copy.parent.rmdir()


def _from_file(path: Path) -> ctypes.CDLL:
    """Loads a file under a path that no other loaded library has.

    `dlopen` returns an already loaded library for a path that it has seen, even if the path now
    leads to another file, as a reused descriptor or a rebuilt library does. So the bits of the
    inode number go into the path, as redundant separators.
    """
    separators = "".join("/." if bit == "1" else "//" for bit in f"{path.stat().st_ino:b}")
    return ctypes.CDLL(f"{path.parent}{separators}/{path.name}")
