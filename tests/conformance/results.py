"""What a run found, and the file that keeps it: a line of JSON for each OpInfo and variant."""

import dataclasses
import json
from collections import Counter
from dataclasses import dataclass

CRASHED, WRONG, REFUSED, PASSED = STATUSES = "crashed", "wrong", "refused", "passed"
"""Worst first."""


@dataclass(frozen=True)
class Outcome:
    sample: int
    status: str | None
    """None if there was nothing to run, or nothing to compare with."""
    detail: str = ""
    """The ground for passing, or the cause of a failure."""
    exclusion: str | None = None
    """Why the sample is not eligible."""
    call: str = ""


@dataclass(frozen=True)
class Result:
    name: str
    variant: str
    settings: dict
    seconds: float
    outcomes: list[Outcome]

    @property
    def key(self):
        return self.variant, self.name

    @property
    def exclusion(self):
        """An OpInfo is eligible if at least half of its samples are."""
        reasons = Counter(x.exclusion for x in self.outcomes if x.exclusion)
        if not self.outcomes:
            return "it has no samples"
        return reasons.most_common(1)[0][0] if 2 * reasons.total() > len(self.outcomes) else None

    @property
    def status(self):
        """The worst of its samples'. Only the refusal of an ineligible one is no failure."""
        found = {x.status for x in self.outcomes if not (x.exclusion and x.status == REFUSED)}
        return next((status for status in STATUSES if status in found), None)

    def having(self, status):
        return [outcome for outcome in self.outcomes if outcome.status == status]


def load(path):
    """The results in a file by key. A later line replaces an earlier one."""
    results = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        fields = json.loads(line)
        result = Result(**{**fields, "outcomes": [Outcome(**x) for x in fields["outcomes"]]})
        results[result.key] = result
    return results


def append(path, result):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(dataclasses.asdict(result)) + "\n")
