"""Brings a model's file into memory, where the library uses its weights in place."""

import mmap
import os
import stat
from contextlib import suppress
from pathlib import Path

from ingot.artifacts.file.layout import MAGIC, damaged
from ingot.errors import FormatError

_HUGE_PAGE = 2 << 20


def allocate(size: int) -> mmap.mmap:
    """Allocates zeroed, page-aligned memory, on huge pages where the system has them."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def load_file(path: Path, *, mapped: bool) -> mmap.mmap:
    """Returns a private copy of the file's bytes, or if `mapped` a read-only mapping."""
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
        raise FormatError(f"{path} is not an Ingot file")
    with open(path, "rb", buffering=0) as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(len(MAGIC))
        if start != MAGIC or size < len(MAGIC):
            raise FormatError(f"{path} is not an Ingot file")
        if mapped:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        memory = allocate(size)
        done = memory.write(start)
        while done < len(memory):
            if not (count := file.readinto(memoryview(memory)[done:])):
                raise damaged(path, "it is cut short")
            done += count
        return memory
