"""The contract between the importer and whoever chooses how each operator is compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from ingot.frontend.lowering import Lowering, OpOverload, RefusedError

Source: TypeAlias = Literal["pytorch", "ingot", "user"]


@dataclass(frozen=True)
class Rule:
    """A decomposition: a plain PyTorch function that takes the arguments of its operator.

    It declines a call by returning `NotImplemented`, or by raising `DeclinedError` with a reason.
    """

    function: Callable[..., Any]
    source: Source
    category: str
    place: str = ""
    """The file and line of its registration, unless it is PyTorch's."""


class FaultyRuleError(RefusedError):
    """A rule of the user's is at fault. No other choice is tried, since that would hide it."""


class Chooser(Protocol):
    def choices(self, operator: OpOverload) -> Sequence[Lowering | Rule]:
        """What to try for a call, in order, until one does not decline.

        It may raise `DeclinedError` to say why there is nothing.
        """
