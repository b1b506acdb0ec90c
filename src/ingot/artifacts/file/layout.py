"""The layout of a .ingot file, and its checksums. docs/file-format.md specifies both."""

import os
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ingot.errors import FormatError, reporting_os_errors

MAGIC = b"\x89INGOT\r\n"
VERSION = 2
"""The newest. A file has the oldest version that can hold it: 1, unless it has sizes from data."""
ALIGNMENT = 64

PREAMBLE = struct.Struct("<8sII")  # Magic, version, and the CRC-32 of EXTENT and the table.
EXTENT = struct.Struct("<QQ")  # The file's size and the number of sections.
SECTION = struct.Struct("<4sIQQQ")

REQUIRED = 1  # A section's flag: a reader that does not know its tag must refuse the file.
PLAN_HASH, CONVENTIONS, STATE, WEIGHTS = b"HASH", b"PYTH", b"STAT", b"WGHT"
IDENTITY, OBJECTS, PLAN, OPERATORS = b"IDEN", b"OBJS", b"PLAN", b"OPER"

_MANDATORY = frozenset({PLAN_HASH, IDENTITY, STATE, OBJECTS, WEIGHTS})
"""The sections that every file has, and that every reader knows."""
_BAD_SECTION = "a section does not match its checksum"
_BAD_WEIGHTS = "the weights do not match their checksum"
_MOST_SECTIONS = 256
_BLOCK = 4096  # The bytes that the checksum adds up at a time.
_CHUNK = 64 * _BLOCK  # The bytes that are read at a time.


class SectionRecord(NamedTuple):
    tag: bytes
    flags: int
    offset: int
    size: int
    checksum: int


class Readable(Protocol):
    def seek(self, offset: int, /) -> object: ...
    def read(self, size: int, /) -> bytes: ...


def checksum(file: Readable, offset: int, size: int) -> int:
    """The CRC-32 of each block's sum of words. It is several times as fast as a plain CRC-32."""
    file.seek(offset)
    crc = 0
    for start in range(0, size, _CHUNK):
        chunk = file.read(min(_CHUNK, size - start))
        words = np.frombuffer(chunk + bytes(-len(chunk) % _BLOCK), "<u8")
        crc = zlib.crc32(words.reshape(-1, _BLOCK // 8).sum(axis=1).astype("<u8").tobytes(), crc)
    return crc


@dataclass(frozen=True)
class File:
    """A file whose header and checksums are right."""

    path: Path
    version: int
    sizes: Mapping[bytes, int]
    contents: Mapping[bytes, bytes]
    """The bytes of the sections that Python reads."""

    def __getitem__(self, tag: bytes) -> bytes:
        if tag not in self.contents:
            raise damaged(self.path, "a section is missing")
        return self.contents[tag]


def read_file(path: Path) -> File:
    """Checks a file without holding its weights in memory."""
    with reporting_os_errors(f"read {path}", FormatError):
        if path.exists() and not path.is_file():
            raise FormatError(f"{path} is not an Ingot file")
        with path.open("rb") as file:
            return parse(path, file, os.fstat(file.fileno()).st_size)


def parse(path: Path, file: Readable, length: int, *, check_weights: bool = True) -> File:
    """Checks the `length` bytes of `file`. `path` only names it in errors."""
    version, records = _read_table(path, file, length)
    contents = {}
    for tag, flags, offset, size, expected in records:
        if flags & REQUIRED and tag not in _MANDATORY:
            name = tag.decode(errors="replace")
            raise FormatError(f"{path} needs support for section '{name}'; use a newer Ingot")
        if (check_weights or tag != WEIGHTS) and checksum(file, offset, size) != expected:
            raise damaged(path, _BAD_WEIGHTS if tag == WEIGHTS else _BAD_SECTION)
        if tag in (CONVENTIONS, PLAN, OPERATORS):
            file.seek(offset)
            contents[tag] = file.read(size)
    sizes = {record.tag: record.size for record in records}
    if not sizes.keys() >= _MANDATORY:
        raise damaged(path, "a section is missing")
    return File(path, version, sizes, contents)


def damaged(path: Path, reason: object) -> FormatError:
    return FormatError(f"{path} is damaged: {reason}; build or copy it again")


def _read_table(path: Path, file: Readable, length: int) -> tuple[int, list[SectionRecord]]:
    """Checks the header, and returns the format version and the section table."""
    file.seek(0)
    head = file.read(PREAMBLE.size + EXTENT.size)
    if not head.startswith(MAGIC):
        raise FormatError(f"{path} is not an Ingot file")
    if len(head) < PREAMBLE.size + EXTENT.size:
        raise damaged(path, "it is cut short")
    _, version, crc = PREAMBLE.unpack_from(head)
    size, count = EXTENT.unpack_from(head, PREAMBLE.size)
    if version > VERSION:
        raise FormatError(
            f"{path} has format version {version}, but this Ingot reads up to version {VERSION}; "
            "use a newer Ingot"
        )
    table = file.read(min(count, _MOST_SECTIONS) * SECTION.size)
    if (
        not version
        or len(table) != count * SECTION.size
        or zlib.crc32(head[PREAMBLE.size :] + table) != crc
    ):
        raise damaged(path, "it is cut short" if length < size else "its header is wrong")
    if length != size:
        raise damaged(path, "it is cut short" if length < size else "it is too long")
    records = list(map(SectionRecord._make, SECTION.iter_unpack(table)))
    used = len(head) + len(table)
    for record in records:
        if record.offset % ALIGNMENT or not used <= record.offset <= size - record.size:
            raise damaged(path, "its section table is wrong")
        used = record.offset + record.size
    return version, records
