"""Whether a trace may stage control flow that it could also follow as plain Python."""

from dataclasses import dataclass

LONG_LOOP = 64
"""A loop of this many rounds is rolled, although its count is known."""
LONG_IF_DYNAMIC = 5
"""The same for a loop whose rounds have branches, loops or sizes that depend on data."""


@dataclass
class OptionalStaging:
    """Covers tests of dynamic sizes, which can be guarded, and long loops, which can be unrolled.

    If a capture that used it fails, the capture is made again without.
    """

    is_allowed: bool = False
    was_used: bool = False

    def use(self) -> bool:
        self.was_used |= self.is_allowed
        return self.is_allowed
