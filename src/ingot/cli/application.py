"""Gathers the subcommands, and turns each failure into one line of text and an exit status."""

import contextlib
import importlib.metadata
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NoReturn

import typer

from ingot.cli.build import build, pack
from ingot.cli.cache import cache
from ingot.cli.contents import inspect
from ingot.cli.inspection import explain, profile, verify
from ingot.cli.ops import ops
from ingot.cli.reports import ReportCommand
from ingot.cli.run import run
from ingot.cli.runtime import runtime
from ingot.errors import IngotError

DONE, FAILED, WRONG_COMMAND_LINE = 0, 1, 2
_INTERRUPTED = 130
"""What typer returns after Ctrl-C."""

# Typer exports only this subclass of the error for a wrong command line.
_UsageError: Any = typer.BadParameter.__base__

application = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
application.command()(build)
application.command()(pack)
application.command()(runtime)
application.command()(run)
for _report in (inspect, explain, verify, profile, cache):
    application.command(cls=ReportCommand)(_report)
application.add_typer(ops, name="ops")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ingot {importlib.metadata.version('torch-ingot')}")
        raise typer.Exit


@application.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compile PyTorch models into small, fast C libraries."""


def main() -> NoReturn:
    sys.exit(execute(sys.argv[1:]))


def execute(arguments: Sequence[str]) -> int:
    """Runs a command line and returns its exit status."""
    try:
        with _plain_warnings():
            status = application(list(arguments), prog_name="ingot", standalone_mode=False)
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "ingot"
        return _fail(f"{error.format_message()} (see '{command} --help')", WRONG_COMMAND_LINE)
    except IngotError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        return _fail("out of memory")
    except (KeyboardInterrupt, typer.Abort):
        status = _INTERRUPTED
    return _fail("interrupted") if status == _INTERRUPTED else status or DONE


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Prints each warning once, without the source line that Python would add."""
    shown: set[str] = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            print(f"ingot: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def _fail(message: str, status: int = FAILED) -> int:
    print(f"ingot: {message}", file=sys.stderr)
    return status
