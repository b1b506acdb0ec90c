"""Shows what a long build is doing, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Progress: TypeAlias = Callable[[str], None]

_SECONDS_BETWEEN_LOG_LINES = 2.0


@contextmanager
def shown_progress(in_logs: bool = False) -> Iterator[Progress]:
    """Yields a callback that shows the current step as a status line on a terminal.

    Without a terminal it shows nothing, or with `in_logs` prints a step every few seconds.
    """
    stream = sys.stderr  # Read once, since capture redirects it to silence PyTorch.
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
        if in_logs and time.monotonic() - last >= _SECONDS_BETWEEN_LOG_LINES:
            last = time.monotonic()
            print(step, file=stream, flush=True)

    yield log


def silent(_message: str) -> None:
    """Shows no progress."""
