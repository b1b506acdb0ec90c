"""How each of a set of operators is supported: as text, as JSON, and as a page of the manual."""

import dataclasses
import enum
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ingot.errors import FormatError, reporting_os_errors
from ingot.tools.tables import aligned, counted

_PAGE = """\
# Supported operators

These are the core ATen operators of PyTorch {torch}, into which PyTorch can decompose most others.
Ingot takes many more than these. `ingot ops show NAME` tells about any operator, and
`ingot ops coverage MODEL` about those of a model.

A *lowered* operator goes straight to Ingot's primitives. A *decomposed* one is first rewritten by a
[rule](decompositions.md) of PyTorch's or Ingot's. Each was tried on a sample call, all the way
down to primitives; other arguments may take another way, or be refused.

`ingot ops coverage --markdown > docs/operators.md` writes this page.
"""


class Support(enum.StrEnum):
    LOWERED = "lowered"
    DECOMPOSED = "decomposed"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Row:
    operator: str
    category: str
    status: Support
    source: str | None = None
    """Whose rule decomposes the operator: 'pytorch', 'ingot' or 'user'."""
    reason: str = ""
    calls: int | None = None
    """How often the model calls the operator; None without a model."""

    @property
    def support(self) -> str:
        return f"{self.status} by {self.source}" if self.source else str(self.status)

    @property
    def support_with_reason(self) -> str:
        return f"{self.support}: {self.reason}" if self.reason else self.support


@dataclass(frozen=True)
class Change:
    """`before` is None for an operator that is new, and `after` for one that is gone."""

    operator: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Coverage:
    torch: str
    """The version of PyTorch."""
    model: str | None
    """The model's name, or None for the core ATen operators."""
    rows: tuple[Row, ...]

    @staticmethod
    def read(file: Path) -> "Coverage":
        with reporting_os_errors(f"read {file}", FormatError):
            content = file.read_bytes()
        try:
            data = json.loads(content)
            rows = (
                Row(str(x["operator"]), x["category"], Support(x["status"]), x["source"])
                for x in data["operators"]
            )
            return Coverage(data["torch"], data["model"], tuple(rows))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise FormatError(
                f"{file} is not a coverage report; write one with ingot ops coverage --json FILE"
            ) from None

    def data(self) -> dict[str, Any]:
        summary = {
            label: {"count": count, "percent": round(self._percent(count), 1)}
            for label, count in self._counts()
        }
        return {
            "torch": self.torch,
            "model": self.model,
            "total": len(self.rows),
            "summary": summary,
            "operators": [dataclasses.asdict(row) for row in self.rows],
        }

    def changes_since(self, old: "Coverage") -> list[Change]:
        before, after = ({row.operator: row.support for row in x.rows} for x in (old, self))
        every = (Change(name, before.get(name), after.get(name)) for name in sorted(before | after))
        return [change for change in every if change.before != change.after]

    def text(self) -> str:
        cells = [(row.operator, _calls(row.calls), row.support_with_reason) for row in self.rows]
        return "\n".join([*aligned(cells), "", self._summary()]) if cells else self._summary()

    def comparison(self, old: "Coverage") -> str:
        changes = self.changes_since(old)
        cells = [(x.operator, f"{x.before or 'absent'} -> {x.after or 'absent'}") for x in changes]
        count = counted(len(changes), "change") if changes else "No changes"
        heading = f"{count} since the report on {old._subject()}"
        return "\n".join([heading, *(f"  {x}" for x in aligned(cells)), "", self._summary()])

    def markdown(self) -> str:
        title = f"# The {self._subject()}\n" if self.model else _PAGE.format(torch=self.torch)
        lines = [title, "| Support | Operators | Share |", "| --- | ---: | ---: |"]
        lines += [f"| {label} | {n} | {self._percent(n):.1f}% |" for label, n in self._counts()]
        lines += ["", "| Category | Support | Operators |", "| --- | --- | --- |"]
        groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for row in self.rows:
            groups[row.category, row.support_with_reason].append(f"`{row.operator}`")
        for (category, support), names in sorted(groups.items()):
            lines.append(f"| {category} | {support} | {', '.join(names)} |")
        return "\n".join(lines)

    def _subject(self) -> str:
        what = f"operators of {self.model}" if self.model else "core ATen operators"
        return f"{len(self.rows)} {what}, with PyTorch {self.torch}"

    def _counts(self) -> Iterator[tuple[str, int]]:
        for status in Support:
            rows = [row for row in self.rows if row.status is status]
            yield str(status), len(rows)
            yield from sorted(Counter(row.support for row in rows if row.source).items())

    def _percent(self, count: int) -> float:
        return 100 * count / max(len(self.rows), 1)

    def _summary(self) -> str:
        cells = [
            (label.replace("decomposed by", "  by"), f"{count:4}", f"{self._percent(count):5.1f}%")
            for label, count in self._counts()
        ]
        return "\n".join([self._subject(), *(f"  {line}" for line in aligned(cells))])


def _calls(count: int | None) -> str:
    return "" if count is None else f"{count:4} {'call' if count == 1 else 'calls'}"
