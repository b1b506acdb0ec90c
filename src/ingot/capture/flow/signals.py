"""How staging stops a trace. None of these is an `Exception`, so the model does not catch them."""

import traceback
from dataclasses import dataclass
from types import TracebackType
from typing import NamedTuple, NoReturn

from ingot.errors import UnsupportedError
from ingot.lower.diagnostics import format_frame, place_of

RESULT = "its result"
"""The name of the variable that holds what a function returns."""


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

    @property
    def remedy(self) -> str:
        if self.subject.endswith(".grad"):
            return "take one step first, and clear gradients with zero_grad(set_to_none=False)"
        if self.subject.startswith("the identity"):
            return "keep its position in a list, and compare those"
        if self.reason.startswith("has other keys"):
            return "make all its entries before that; for an optimizer's state, take one step first"
        return "give it one type and rank on all paths, with a tensor as its first value"


class UnmergedStop(StagingStop):
    """The model needs a value that has no one type. It may have, if the paths are kept apart."""

    def __init__(self, mismatch: Mismatch) -> None:
        super().__init__(
            f"needs {mismatch.subject}, which {mismatch.reason}, after the branch or loop on data",
            mismatch.remedy,
            str(mismatch.site),
        )
        self.site, self.is_result = mismatch.site, mismatch.subject == RESULT


class SharedWriteStop(StagingStop):
    """A write in place reaches another tensor on some paths through the branch at `site`."""

    def __init__(self, site: Site | None, place: str | None = None) -> None:
        super().__init__(
            "needs a write in place to reach a tensor that shares its memory on some paths only",
            "write x = x + y in place of x += y, or clone() the tensor before the write",
            place or place_of(traceback.extract_stack()) or str(site or ""),
        )
        self.site = site


class FailedPath(BaseException):
    """Carries an error out of a region. The model must not catch it: only some paths have it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def unwrapped(self) -> BaseException:
        """The error, with a traceback that also has the frames outside the region."""
        chain = self.error.__traceback__
        for frame, line in reversed(list(traceback.walk_tb(self.__traceback__))):
            chain = TracebackType(chain, frame, frame.f_lasti, line)
        return self.error.with_traceback(chain)


class RetraceStop(BaseException):
    """More of the model has to be rewritten first."""


def refuse(action: str, remedy: str, place: str | None = None) -> NoReturn:
    raise StagingStop(action, remedy, place)
