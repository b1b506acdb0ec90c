"""Writes the files that commands make."""

import codecs
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ingot import atomic
from ingot.errors import IngotError


@contextlib.contextmanager
def replaced(file: Path, is_alike: Callable[[Path], bool]) -> Iterator[BinaryIO]:
    """Yields a stream whose contents then replace `file`, atomically.

    An existing file must pass `is_alike`, so that swapped arguments cannot destroy a model.
    """
    try:
        if file.is_file() and not is_alike(file):
            raise IngotError(
                f"{file} is another kind of file, and would be overwritten; "
                "move it, or name another"
            )
        is_device = file.exists() and not file.is_file()  # A pipe, or /dev/stdout.
        place = contextlib.nullcontext(file) if is_device else atomic.replacing(file)
        with place as path, open(path, "wb") as stream:
            yield stream
    except OSError as error:
        raise IngotError(f"cannot write {file}: {error.strerror or error}") from None


def is_plain_text(file: Path) -> bool:
    """Whether the file is text. Python source does not count, since it may be the model."""
    with file.open("rb") as stream:
        head = stream.read(4096)
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return file.suffix != ".py" and (is_utf16 or b"\0" not in head)


def write_text(file: Path, text: str) -> None:
    with replaced(file, is_plain_text) as stream:
        stream.write(text.encode(errors="backslashreplace"))
