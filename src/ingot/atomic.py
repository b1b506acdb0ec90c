"""Writes a file so that it is never seen half written."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_PREFIX = ".ingot-draft-"


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a path to write, which then replaces `file`, or what that links to.

    After a failure the earlier file is still whole, as it is for a process that has it mapped.
    """
    final = file.resolve()
    draft = final.with_name(DRAFT_PREFIX + uuid.uuid4().hex)
    try:
        yield draft
        os.replace(draft, final)
    finally:
        draft.unlink(missing_ok=True)
