"""The layout of a .ingot file, and its checksums. docs/file-format.md specifies both."""

import struct
import zlib
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ingot.errors import FormatError

MAGIC = b"\x89INGOT\r\n"
VERSION = 1
ALIGNMENT = 64

PREAMBLE = struct.Struct("<8sII")  # Magic, version, and the CRC-32 of EXTENT and the table.
EXTENT = struct.Struct("<QQ")  # The file's size and the number of sections.
SECTION = struct.Struct("<4sIQQQ")

REQUIRED = 1
PLAN_HASH, CONVENTIONS, STATE, WEIGHTS = b"HASH", b"PYTH", b"STAT", b"WGHT"
IDENTITY, OBJECTS = b"IDEN", b"OBJS"

_BLOCK = 4096
_CHUNK = 64 * _BLOCK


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
    """The CRC-32 of the sums of each block's words: several times as fast as that of the bytes."""
    file.seek(offset)
    crc = 0
    for start in range(0, size, _CHUNK):
        chunk = file.read(min(_CHUNK, size - start))
        words = np.frombuffer(chunk + bytes(-len(chunk) % _BLOCK), "<u8")
        crc = zlib.crc32(words.reshape(-1, _BLOCK // 8).sum(axis=1).astype("<u8").tobytes(), crc)
    return crc


def verify_and_read_conventions(path: Path) -> bytes:
    """Checks the weights of a file that the C loader has accepted, which checks all the rest."""
    with path.open("rb") as file:
        file.seek(PREAMBLE.size)
        _, count = EXTENT.unpack(file.read(EXTENT.size))
        records = map(SectionRecord._make, SECTION.iter_unpack(file.read(count * SECTION.size)))
        sections = {record.tag: record for record in records}
        weights = sections[WEIGHTS]
        if checksum(file, weights.offset, weights.size) != weights.checksum:
            raise FormatError(
                f"{path} is damaged: the weights do not match their checksum; "
                "build or copy it again"
            )
        if CONVENTIONS not in sections:
            raise FormatError(f"{path} does not say how Python calls it; build it again")
        file.seek(sections[CONVENTIONS].offset)
        return file.read(sections[CONVENTIONS].size)
