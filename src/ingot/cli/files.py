"""Writes the files that commands make."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ingot.errors import IngotError


@contextlib.contextmanager
def replaced(file: Path) -> Iterator[BinaryIO]:
    """A stream that becomes `file`. A failure leaves an earlier one intact."""
    try:
        is_plain = file.is_file() or not file.exists()
        final = file.resolve() if is_plain else file
        draft = final.with_name(f".{final.name}.{os.getpid()}") if is_plain else file
        try:
            with open(draft, "wb") as stream:
                yield stream
            if is_plain:
                os.replace(draft, final)
        finally:
            if is_plain:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise IngotError(f"cannot write {file}: {error.strerror or error}") from None


def write_text(file: Path, text: str) -> None:
    with replaced(file) as stream:
        stream.write(text.encode(errors="backslashreplace"))
