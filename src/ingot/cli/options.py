"""The flags for the options of a compilation, which several commands have."""

from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from ingot.decompose.public import Decompositions
from ingot.options import PRECISIONS, Options
from ingot.runtime.library import MAX_THREADS
from ingot.toolchain.targets import TARGETS


def _known(precision: str) -> str:
    if precision not in PRECISIONS:
        raise typer.BadParameter(f"use one of {', '.join(PRECISIONS)}")
    return precision


Precision: TypeAlias = Annotated[
    str, typer.Option(callback=_known, help=f"Of the layers' weights: {', '.join(PRECISIONS)}.")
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
    Path | None, typer.Option(metavar="DIR", help="Writes each stage of the compiler here.")
]
Target: TypeAlias = Annotated[str, typer.Option(help=f"One of {', '.join(TARGETS)}.")]


def read_options(
    precision: str,
    keep_float32: list[str] | None,
    policy: Decompositions,
    gradients: list[str] | bool,
    dump: Path | None = None,
) -> Options:
    given = {"precision": precision, "keep_float32": keep_float32, "gradients": gradients}
    return Options.parse({**given, "decompositions": policy, "dump": dump})
