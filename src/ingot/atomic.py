"""Writes a file so that it is never seen half written."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_PREFIX = ".ingot-draft-"


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a temporary path to write, and then renames it over `file` or its link target.

    The old contents survive a failure, and stay valid for a process that has them mapped.
    """
    final = file.resolve()
    draft = final.with_name(DRAFT_PREFIX + uuid.uuid4().hex)
    try:
        yield draft
        os.replace(draft, final)
    finally:
        draft.unlink(missing_ok=True)
