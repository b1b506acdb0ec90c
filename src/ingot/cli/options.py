"""The flags for the options of a compilation, which several commands have."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from ingot.artifacts.folder.project import check_name
from ingot.errors import IngotError
from ingot.lower.policy.public import Decompositions
from ingot.options import PRECISIONS, Options, as_path
from ingot.runtime.shared_library import MAX_THREADS
from ingot.toolchain.targets import TARGETS


def _one_of(known: Collection[str]) -> Callable[[str], str]:
    def checked(given: str) -> str:
        if given not in known:
            raise typer.BadParameter(f"use one of {', '.join(known)}")
        return given

    return checked


@contextlib.contextmanager
def _on_the_command_line() -> Iterator[None]:
    try:
        yield
    except IngotError as error:
        raise typer.BadParameter(str(error)) from None


def _prefix(name: str) -> str:
    with _on_the_command_line():
        check_name(name)
    return name


def folder(text: str) -> Path:
    """`Path` would take an empty one, as from an unset variable, for the current folder."""
    with _on_the_command_line():
        return as_path(text, "it")


Precision: TypeAlias = Annotated[
    str,
    typer.Option(
        callback=_one_of(PRECISIONS), help=f"Of the layers' weights: {', '.join(PRECISIONS)}."
    ),
]
KeepFloat32: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(metavar="LAYER", help="Leaves a layer out of --precision. May be repeated."),
]
Threads: TypeAlias = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="How many threads to use.")
]
Gradients: TypeAlias = Annotated[
    bool, typer.Option("--gradients", help="Adds entry points for the gradients.")
]
GradientsOf: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="As --gradients, for only this input, parameter or layer. May be repeated.",
    ),
]
Dump: TypeAlias = Annotated[
    Path | None,
    typer.Option(metavar="DIR", parser=folder, help="Writes each stage of the compiler here."),
]
Target: TypeAlias = Annotated[
    str, typer.Option(callback=_one_of(TARGETS), help=f"One of {', '.join(TARGETS)}.")
]
Name: TypeAlias = Annotated[
    str, typer.Option(callback=_prefix, help="Names the files and the C symbols.")
]


def read_options(
    precision: str,
    keep_float32: list[str] | None,
    policy: Decompositions,
    gradients: list[str] | bool,
    dump: Path | None = None,
) -> Options:
    given = {"precision": precision, "keep_float32": keep_float32, "gradients": gradients}
    return Options.parse({**given, "decompositions": policy, "dump": dump})
