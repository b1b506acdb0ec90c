"""The ways in which a block of statements can end."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ingot.capture.flow.scalars import boxed


class Exit(enum.IntEnum):
    FALL = 0
    """It reached its end. This is false, so rewritten code can test for a jump."""
    BREAK = 1
    CONTINUE = 2
    RETURN = 3
    DONE = 4
    """The test of the loop around it failed."""


@dataclass(frozen=True)
class Ending:
    """The exits that a block may take. One that always raises has none."""

    exits: frozenset[Exit]
    status: Any = 0
    """The value of the exit that it takes, which is symbolic if there are several."""

    @staticmethod
    def of(*exits: Exit | None) -> "Ending":
        taken = frozenset(x or Exit.FALL for x in exits)
        return Ending(taken, int(max(taken, default=0)))

    def without(self, exit: Exit) -> "Ending":
        rest = self.exits - {exit}
        return Ending(rest, self.status) if len(rest) > 1 else Ending.of(*rest)

    def renamed(self, names: Mapping[Exit, Exit]) -> "Ending":
        exits = frozenset(names.get(x, x) for x in self.exits)
        if len(exits) < 2:
            return Ending.of(*exits)
        if not (changed := sorted(self.exits & names.keys())):
            return self
        new = old = boxed(self.status, torch.int64)
        for exit in changed:
            new = torch.where(old == int(exit), int(names[exit]), new)
        return Ending(exits, new.item())
