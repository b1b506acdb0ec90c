"""Writes a model's .ingot file, to disk or to memory, without a second copy of its weights."""

import mmap
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ingot.artifacts.file import layout
from ingot.artifacts.file.conventions import conventions_to_json
from ingot.artifacts.file.memory import allocate
from ingot.backends.artifact import Artifact, Section
from ingot.ir.convention import Convention
from ingot.ir.dtypes import Array

_CHUNK_BYTES = 1 << 22


class _Placed(NamedTuple):
    tag: bytes
    flags: int
    offset: int
    section: Section

    @property
    def end(self) -> int:
        return self.offset + self.section.size


def write_file(artifact: Artifact, conventions: Mapping[str, Convention], path: Path) -> None:
    sections = _place(artifact, conventions)
    with path.open("w+b") as file:
        file.truncate(sections[-1].end)
        _write(artifact, sections, file)
        file.flush()
        os.fsync(file.fileno())


def write_memory(artifact: Artifact, conventions: Mapping[str, Convention]) -> mmap.mmap:
    sections = _place(artifact, conventions)
    memory = allocate(sections[-1].end)
    _write(artifact, sections, memory)
    return memory


def _place(artifact: Artifact, conventions: Mapping[str, Convention]) -> list[_Placed]:
    """Lays the sections out after the header, each at an aligned offset."""
    for section in (artifact.weights, artifact.state):
        if any(at < 0 or at + array.nbytes > section.size for at, array in section.arrays):
            raise ValueError("an array lies outside its section")
    objects = b"".join(map(_object_record, artifact.objects))
    contents = (
        (layout.PLAN_HASH, layout.REQUIRED, _of_bytes(artifact.plan_hash)),
        (layout.CONVENTIONS, 0, _of_bytes(conventions_to_json(conventions))),
        (layout.PLAN, 0, _of_bytes(artifact.bytecode)),
        (layout.OPERATORS, 0, _of_bytes(artifact.operators.encode())),
        (layout.IDENTITY, layout.REQUIRED, _of_bytes(artifact.state_identity)),
        (layout.STATE, layout.REQUIRED, _without_trailing_zeros(artifact.state)),
        (layout.OBJECTS, layout.REQUIRED, _of_bytes(objects)),
        (layout.WEIGHTS, layout.REQUIRED, artifact.weights),
    )
    end = layout.PREAMBLE.size + layout.EXTENT.size + len(contents) * layout.SECTION.size
    placed = []
    for tag, flags, section in contents:
        placed.append(_Placed(tag, flags, end + -end % layout.ALIGNMENT, section))
        end = placed[-1].end
    return placed


def _of_bytes(content: bytes) -> Section:
    return Section(len(content), ((0, np.frombuffer(content, np.uint8)),))


def _object_record(state: bytes) -> bytes:
    """Encodes a custom object as its length and its state, each padded to the alignment."""
    length = len(state).to_bytes(layout.ALIGNMENT, "little")
    return length + state + bytes(-len(state) % layout.ALIGNMENT)


def _without_trailing_zeros(state: Section) -> Section:
    """Drops the arrays that are all zeros. State is mostly caches that start empty."""
    # Compared as bits, since -0.0 is not zero bytes.
    arrays = tuple((at, a) for at, a in state.arrays if a.view(f"u{a.itemsize}").any())
    return Section(max((at + array.nbytes for at, array in arrays), default=0), arrays)


def _write(artifact: Artifact, sections: list[_Placed], file: BinaryIO | mmap.mmap) -> None:
    table = layout.EXTENT.pack(sections[-1].end, len(sections))
    for tag, flags, offset, section in sections:
        for at, array in section.arrays:
            file.seek(offset + at)
            _write_array(array, file)
        checksum = layout.checksum(file, offset, section.size)
        table += layout.SECTION.pack(tag, flags, offset, section.size, checksum)
    version = 2 if artifact.has_sizes_from_data else 1
    file.seek(0)
    file.write(layout.PREAMBLE.pack(layout.MAGIC, version, zlib.crc32(table)) + table)


def _write_array(array: Array, file: BinaryIO | mmap.mmap) -> None:
    """Writes in row-major order. A strided view is copied only a few rows at a time."""
    if array.nbytes <= _CHUNK_BYTES:
        dense = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        file.write(dense.reshape(-1).view(np.uint8).data)
    elif len(array) == 1:
        _write_array(array[0], file)
    else:
        rows = max(1, _CHUNK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            _write_array(array[start : start + rows], file)
