"""Carries a library and its weights to another process as bytes, and opens them there."""

import functools
import mmap
import pickle
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, SupportsIndex

from ingot.errors import FormatError, IngotError
from ingot.runtime.library import Library, Program

_OPEN: "weakref.WeakValueDictionary[bytes, Program]" = weakref.WeakValueDictionary()
"""By digest. Programs are immutable, so all copies in a process can share one."""
_DIGESTS: "weakref.WeakKeyDictionary[Program, bytes]" = weakref.WeakKeyDictionary()


class PickledProgram:
    """Pickles as the bytes of a Program, and unpickles as a Program."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Callable[..., Program], Any]:
        program, library = self._program, self._program.library
        file = memoryview(program.file).toreadonly()
        if program not in _DIGESTS:
            import hashlib  # It loads OpenSSL, which would add 4 MB to every user of a model.

            digest = hashlib.sha256(library.code)
            digest.update(file)
            _remember(program, digest.digest())
        weights = pickle.PickleBuffer(file) if int(protocol) >= 5 else bytes(file)
        return _opened, (_DIGESTS[program], library.code, library.prefix, weights)


def _opened(digest: bytes, code: bytes, prefix: str, weights: Any) -> Program:
    if (program := _OPEN.get(digest)) is None:
        # The weights must be aligned, and must outlast the buffer that brought them.
        with memoryview(weights) as given:
            file = mmap.mmap(-1, given.nbytes, access=mmap.ACCESS_COPY)
            file.write(given)
        _remember(program := Program(_library(code, prefix), file), digest)
    return program


def _remember(program: Program, digest: bytes) -> None:
    _DIGESTS[program] = digest
    _OPEN.setdefault(digest, program)


@functools.lru_cache(maxsize=8)
def _library(code: bytes, prefix: str) -> Library:
    """A worker may drop its model after each task. Code is small, so it stays for the next."""
    try:
        with tempfile.TemporaryDirectory(prefix="ingot-") as folder:
            path = Path(folder, f"lib{prefix}.so")
            path.write_bytes(code)
            return Library(path, prefix)
    except OSError as error:
        raise IngotError(f"cannot unpickle the model: {error}; set TMPDIR") from None
    except FormatError as error:
        raise FormatError(
            f"{str(error).rpartition(';')[0]}; a pickled model needs a machine of the kind that "
            "it was built for, where TMPDIR names a folder from which code may run"
        ) from None
