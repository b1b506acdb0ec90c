"""`ingot inspect`: what a .ingot file holds, and whether a runtime can run it. It runs nothing."""

from pathlib import Path
from typing import Annotated

import typer

from ingot.artifacts.file.layout import read_file
from ingot.artifacts.folder.project import SIZE_REPORT
from ingot.artifacts.folder.runtime_contents import CONTENTS, RuntimeContents, lack_error
from ingot.cli.reports import Json, deliver
from ingot.errors import FormatError, reporting_os_errors
from ingot.runtime.loading import model_file
from ingot.tools.inspect import describe_file


def inspect(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A .ingot file, a build folder or a runtime.")
    ],
    runtime: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Fails unless this runtime can run it.")
    ] = None,
    plan: Annotated[bool, typer.Option("--plan", help="Lists every step.")] = False,
    json: Json = None,
) -> None:
    """Print what a .ingot file holds, and how much of it a runtime has."""
    if runtime is None and (path / CONTENTS).is_file() and not any(path.glob("*.ingot")):
        _inspect_runtime(path, json)
        return
    file, contents = read_file(model_file(path)), RuntimeContents.read(runtime) if runtime else None
    report = describe_file(file, contents)
    deliver(report.text(plan), report.data(), json)
    if report.refusal:
        raise FormatError(f"{runtime} cannot run {path}: {report.refusal}")
    if runtime and report.lacks:
        raise lack_error(path, runtime, report.lacks)


def _inspect_runtime(folder: Path, json: Json) -> None:
    contents = RuntimeContents.read(folder)
    with reporting_os_errors(f"read {folder / SIZE_REPORT}", FormatError):
        sizes = (folder / SIZE_REPORT).read_text(encoding="utf-8", errors="replace")
    deliver(sizes.rstrip(), contents.data(), json)
