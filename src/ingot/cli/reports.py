"""`--json`, which every report takes: with a file it saves the report, and alone it prints it."""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer
from typer.core import TyperCommand

from ingot.cli.files import write_text
from ingot.cli.models import is_model
from ingot.progress import Progress, shown_progress

_FLAG, _STANDARD_OUTPUT = "--json", "-"

Json: TypeAlias = Annotated[
    str | None,
    typer.Option(_FLAG, metavar="[FILE.json]", help="Saves the report; alone, prints it as JSON."),
]


class ReportCommand(TyperCommand):
    """Lets `--json` go without a value, which typer does not."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = itertools.zip_longest(args, args[1:], fillvalue="--")
        bare = f"{_FLAG}={_STANDARD_OUTPUT}"
        args = [bare if x == _FLAG and not self._is_file(after) else x for x, after in pairs]
        return super().parse_args(ctx, args)

    def _is_file(self, argument: str) -> bool:
        """Whether the argument after `--json` is its file, and not a flag or a positional."""
        if argument.startswith("-"):
            return argument == _STANDARD_OUTPUT
        takes_positional = any(x.required or x.name == "action" for x in self.params)
        return argument.lower().endswith(".json") or not (takes_positional or is_model(argument))


@contextlib.contextmanager
def preparing_report() -> Iterator[Progress]:
    """Shows progress, and sends what the model prints to standard error, out of the report."""
    with shown_progress() as progress, contextlib.redirect_stdout(sys.stderr):
        yield progress


def deliver(text: str, data: object, destination: str | None) -> None:
    """Prints a report, and saves or prints its data as the value of `--json` asks."""
    if destination is not None:
        serialized = json.dumps(data, indent=2)
        if destination == _STANDARD_OUTPUT:
            text = serialized
        else:
            write_text(Path(destination), f"{serialized}\n")
    print(text)
