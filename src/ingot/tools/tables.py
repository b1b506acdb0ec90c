"""What the reports have in common: plain data, and tables of text."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any


class Report:
    """A frozen dataclass of names and numbers. `str` gives it as text."""

    def data(self) -> dict[str, Any]:
        """The report as dicts, lists, strings and numbers, ready for JSON."""
        plain: dict[str, Any] = _plain(self)
        return plain

    def __repr__(self) -> str:
        return str(self)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)  # JSON has no infinities and no NaN.
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def printable(text: str) -> str:
    """A name from a model cannot start a line of its own, or send codes to a terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def table(
    titles: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()
) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = (
        [(x.rjust if at in right else x.ljust)(widths[at]) for at, x in enumerate(row)]
        for row in cells
    )
    return "\n".join(f"  {'  '.join(row)}".rstrip() for row in aligned)


def byte_size(count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def at_sizes(sizes: dict[str, int]) -> str:
    return " at " + ", ".join(f"{k}={x}" for k, x in sizes.items()) if sizes else ""
