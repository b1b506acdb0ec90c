"""The report of `ingot ops show`: how one operator is supported."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ingot.tools.coverage.report import Row, Support


@dataclass(frozen=True)
class RuleSummary:
    source: str
    category: str
    place: str
    is_on: bool

    def __str__(self) -> str:
        place = f", at {self.place}" if self.source == "user" else ""
        state = "" if self.is_on else " (off unless enabled)"
        return f"source {self.source}, category {self.category}{place}{state}"


@dataclass(frozen=True)
class Description:
    row: Row
    schema: str
    rules: tuple[RuleSummary, ...]
    """The operator's rules, in the order in which they are tried."""
    sample: str | None
    """The arguments of the sample call, which the fields below describe."""
    opens_into: tuple[str, ...]
    """If the operator is decomposed, the operators that are lowered in its place."""
    primitives: tuple[str, ...]

    def data(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        row = fields.pop("row")
        del row["calls"]
        return {**row, **fields}

    def text(self) -> str:
        row = self.row
        was_imported = self.sample is not None and row.status is not Support.UNSUPPORTED
        fields = [
            ("schema", self.schema),
            ("category", row.category),
            ("support", row.support_with_reason),
            *(("rule", rule) for rule in map(str, self.rules or ["none"])),
            ("sample", self.sample),
            ("decomposed", ", ".join(self.opens_into)),
            ("primitives", ", ".join(self.primitives) or ("none" if was_imported else "")),
        ]
        return "\n".join([row.operator, *(f"  {name + ':':12}{x}" for name, x in fields if x)])
