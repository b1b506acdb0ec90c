"""Carries a library and its weights to another process as bytes, and opens them there."""

import functools
import pickle
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

from ingot.artifacts.file import memory
from ingot.errors import FormatError
from ingot.runtime.shared_library import LoadedProgram, SharedLibrary

_OPEN: "weakref.WeakValueDictionary[bytes, LoadedProgram]" = weakref.WeakValueDictionary()
"""By digest. Programs are immutable, so all copies in a process can share one."""
_DIGESTS: "weakref.WeakKeyDictionary[LoadedProgram, bytes]" = weakref.WeakKeyDictionary()


class PickledProgram:
    """Pickles as the bytes of a Program, and unpickles as a Program."""

    def __init__(self, program: LoadedProgram) -> None:
        self._program = program

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Callable[..., LoadedProgram], Any]:
        program, library = self._program, self._program.library
        file = memoryview(program.file).toreadonly()
        if program not in _DIGESTS:
            import hashlib  # It loads OpenSSL, which would add 4 MB to every user of a model.

            digest = hashlib.sha256(library.code)
            digest.update(file)
            _remember(program, digest.digest())
        weights = pickle.PickleBuffer(file) if int(protocol) >= 5 else bytes(file)
        code = library.code, library.prefix, program.is_runtime
        return _opened, (_DIGESTS[program], *code, weights)


def _opened(
    digest: bytes, code: bytes, prefix: str, is_runtime: bool, weights: Any
) -> LoadedProgram:
    if (program := _OPEN.get(digest)) is None:
        # The weights must be aligned, and must outlast the buffer that brought them.
        with memoryview(weights) as given:
            file = memory.allocate(given.nbytes)
            file.write(given)
        _remember(program := LoadedProgram(_library(code, prefix), file, is_runtime), digest)
    return program


def _remember(program: LoadedProgram, digest: bytes) -> None:
    _DIGESTS[program] = digest
    # A mapped file can change, so it must not serve in place of a pickle's own bytes.
    if not memoryview(program.file).readonly:
        _OPEN.setdefault(digest, program)


@functools.lru_cache(maxsize=8)
def _library(code: bytes, prefix: str) -> SharedLibrary:
    """A worker may drop its model after each task. Code is small, so it stays for the next."""
    try:
        return SharedLibrary(code, prefix)
    except FormatError as error:
        raise FormatError(
            f"{str(error).rpartition(';')[0]}; a pickled model needs a machine of the kind that "
            "it was built for, where TMPDIR names a folder from which code may run"
        ) from None
