"""Loads native code from a copy that no one else can name.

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
    """This needs no folder, so it works where the temporary one is mounted noexec."""
    with open(os.memfd_create(name), "wb") as file:
        file.write(code)
        file.flush()
        # To a debugger that follows the name, /proc/self would be the debugger.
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
    """Windows keeps a library's file for as long as it is loaded, so a later load tidies up."""
    for copy in temporary.glob(f"{_PREFIX}*/*.dll"):
        with suppress(OSError):
            if time.time() - copy.stat().st_mtime > _SECONDS_TO_LOAD:
                copy.unlink()
                copy.parent.rmdir()


def _from_file(path: Path) -> ctypes.CDLL:
    """Encodes the file's inode in its path, with separators that change nothing.

    For a name that it has seen, the dynamic loader hands back the old library, even if the name
    now leads to another file.
    """
    steps = "".join("/." if bit == "1" else "//" for bit in f"{path.stat().st_ino:b}")
    return ctypes.CDLL(f"{path.parent}{steps}/{path.name}")
