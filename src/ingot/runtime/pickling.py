"""Carries a library and its weights to another process as bytes, and opens them there."""

import functools
import pickle
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

from ingot.artifacts.file import memory
from ingot.errors import FormatError
from ingot.runtime.shared_library import LoadedProgram, SharedLibrary, without_remedy

_OPEN: "weakref.WeakValueDictionary[bytes, LoadedProgram]" = weakref.WeakValueDictionary()
"""The open programs, by digest. They are immutable, so all copies in a process share one."""
_DIGESTS: "weakref.WeakKeyDictionary[LoadedProgram, bytes]" = weakref.WeakKeyDictionary()


class PickledProgram:
    """Pickles as the code and weights of a LoadedProgram, and unpickles as a LoadedProgram."""

    def __init__(self, program: LoadedProgram) -> None:
        self._program = program

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Callable[..., LoadedProgram], Any]:
        program, library = self._program, self._program.library
        file = memoryview(program.file).toreadonly()
        if program not in _DIGESTS:
            import hashlib  # It loads OpenSSL, which would add 4 MB to every user of a model.

            hasher = hashlib.sha256(library.code)
            hasher.update(file)
            _remember(program, hasher.digest())
        has_buffers = int(protocol) >= 5
        weights = pickle.PickleBuffer(file) if has_buffers else bytes(file)
        digest = _DIGESTS[program]
        return _opened, (digest, library.code, library.prefix, program.is_runtime, weights)


def _opened(
    digest: bytes, code: bytes, prefix: str, is_runtime: bool, weights: Any
) -> LoadedProgram:
    if (program := _OPEN.get(digest)) is None:
        # The weights must be aligned, and must outlast the buffer that brought them.
        with memoryview(weights) as given:
            file = memory.allocate(given.nbytes)
            file.write(given)
        program = LoadedProgram(_library(code, prefix), file, is_runtime)
        _remember(program, digest)
    return program


def _remember(program: LoadedProgram, digest: bytes) -> None:
    _DIGESTS[program] = digest
    # A mapped file can change, so it must not serve in place of a pickle's own bytes.
    if not memoryview(program.file).readonly:
        _OPEN.setdefault(digest, program)


@functools.lru_cache(maxsize=8)
def _library(code: bytes, prefix: str) -> SharedLibrary:
    """Loads code. It is small, so it is cached for workers that drop the model after each task."""
    try:
        return SharedLibrary(code, prefix)
    except FormatError as error:
        raise FormatError(
            f"{without_remedy(error)}; a pickled model needs a machine of the kind that "
            "it was built for, where TMPDIR names a folder from which code may run"
        ) from None
