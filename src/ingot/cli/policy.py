"""The flags that choose decompositions, which every command that reads operators has."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

import typer

from ingot.lower.policy.public import Decompositions

_MANY = "May be repeated, or hold several with commas."

Decompose: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        "--decompose",
        metavar="OP",
        help=f"Opens an operator or a category, even if Ingot has a kernel for it. {_MANY}",
    ),
]
Keep: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--keep", metavar="OP", help=f"Keeps an operator or a category whole. {_MANY}"),
]
Experimental: TypeAlias = Annotated[
    bool, typer.Option("--experimental-decompositions", help="Adds all of PyTorch's other rules.")
]


def read_policy(
    decompose: Sequence[str] | None, keep: Sequence[str] | None, experimental: bool
) -> Decompositions:
    """Call it after `read_model`: the model's file may bring rules, categories and operators."""
    return Decompositions(_names(decompose), _names(keep), experimental)


def _names(options: Sequence[str] | None) -> list[str]:
    return [name for option in options or () for name in option.split(",") if name.strip()]
