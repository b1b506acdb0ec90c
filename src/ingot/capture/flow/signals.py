"""How staging stops a trace. None of these is an `Exception`, so the model does not catch them."""

import traceback
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from ingot.errors import UnsupportedError
from ingot.lower.diagnostics import format_frame, place_of


class Site(NamedTuple):
    """The first line of a statement."""

    file: str
    line: int

    def __str__(self) -> str:
        return format_frame(traceback.FrameSummary(self.file, self.line, ""))


class StagingStop(BaseException):
    """The model cannot be staged as it is rewritten now."""

    def __init__(self, action: str, remedy: str, place: str | None = None) -> None:
        self.stack = traceback.extract_stack()
        place = place_of(self.stack) if place is None else place
        self.refusal = UnsupportedError(f"the model {action}{place}; {remedy}")


@dataclass(frozen=True)
class Mismatch:
    """Why the paths through a statement have no common value for something."""

    site: Site
    subject: str
    reason: str


class UnmergedStop(StagingStop):
    """The model needs a value that has no one type. It may have, if the paths are kept apart."""

    def __init__(self, mismatch: Mismatch) -> None:
        super().__init__(
            f"needs {mismatch.subject}, which {mismatch.reason}, after the branch or loop on data",
            "give it one type and rank on all paths, with a tensor as its first value",
            str(mismatch.site),
        )
        self.site = mismatch.site


class FailedPath(BaseException):
    """Carries an error out of a region. The model must not catch it: only some paths have it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class RetraceStop(BaseException):
    """More of the model has to be rewritten first."""


def refuse(action: str, remedy: str, place: str | None = None) -> NoReturn:
    raise StagingStop(action, remedy, place)
