"""The flags that choose the precision of a model's layers."""

from typing import Annotated, TypeAlias

import typer

from ingot.options import PRECISIONS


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
