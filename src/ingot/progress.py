"""Shows what a long build is doing, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Progress: TypeAlias = Callable[[str], None]

_PATIENCE = 2.0
"""The seconds after which a build counts as long."""


@contextmanager
def shown_progress(in_logs: bool = False) -> Iterator[Progress]:
    """A status line on a terminal. Elsewhere nothing, or with `in_logs` a line now and then."""
    stream = sys.stderr  # Capture redirects the name, to keep PyTorch quiet.
    if stream is not None and stream.isatty():
        from rich.console import Console
        from rich.progress import Progress as Display
        from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
        )
        with Display(
            *columns,
            console=Console(file=stream),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as display:
            task = display.add_task("Starting", total=None)
            yield lambda step: display.update(task, description=step)
        return
    last = time.monotonic()

    def log(step: str) -> None:
        nonlocal last
        if in_logs and time.monotonic() - last >= _PATIENCE:
            last = time.monotonic()
            print(step, file=stream, flush=True)

    yield log


def silent(_message: str) -> None:
    """Shows no progress."""
