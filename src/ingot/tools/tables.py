"""What the reports share: their conversion to plain data, and the formatting of their text."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from ingot.ir.sizes import LARGEST_SIZE


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A record of names and numbers. `str` gives it as text."""

    def data(self) -> dict[str, Any]:
        """The report as dicts, lists, strings and numbers, ready for JSON."""
        text = json.dumps(dataclasses.asdict(self))
        # JSON has no infinities and no NaN, so those become strings.
        plain: dict[str, Any] = json.loads(text, parse_constant=lambda name: repr(float(name)))
        return plain

    def __repr__(self) -> str:
        return str(self)


def printable(text: str) -> str:
    """Escapes control characters, so that a model's names cannot control the terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def table(
    titles: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()
) -> str:
    """Formats an indented table. The columns numbered in `right` are aligned to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in (titles, *rows)]
    return "\n".join(f"  {line}" for line in aligned(cells, right))


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> Iterator[str]:
    """Pads the cells of each column to one width. An empty column is left out."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            x.rjust(widths[at]) if at in right else x.ljust(widths[at]) for at, x in enumerate(row)
        )
        yield "  ".join(filter(None, cells)).rstrip()


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def size_range(name: str, low: int, high: int) -> str:
    return f"{low} <= {name} <= {high}" if high < LARGEST_SIZE else f"{low} <= {name}"


def byte_size(count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if count < 999.5:  # Anything larger would round to four digits.
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def at_sizes(sizes: dict[str, int]) -> str:
    return " at " + ", ".join(f"{k}={x}" for k, x in sizes.items()) if sizes else ""
