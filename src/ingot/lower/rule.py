"""The contract between the importer and whoever chooses how each operator is compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch.fx import GraphModule

from ingot import torch_compat
from ingot.lower.lowering import Lowering, OpOverload, RefusedError

Source: TypeAlias = Literal["pytorch", "ingot", "user"]

INCIDENTAL = frozenset(
    overload
    for packet in """
        view _unsafe_view reshape flatten unflatten permute transpose t expand squeeze unsqueeze
        slice select alias detach clone contiguous lift_fresh_copy to _to_copy scalar_tensor
    """.split()  # noqa: SIM905
    for overload in torch_compat.overloads("aten", packet)
    if torch_compat.is_functional(overload) and overload is not torch.ops.aten.view.dtype
)
"""Views, copies and casts, which a tracer adds as it sees fit, and so no rule has to declare."""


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
    emits: frozenset[OpOverload] | None = None
    """All that it can call apart from the `INCIDENTAL`, if it declares that."""

    def check_calls(self, operator: OpOverload, trace: GraphModule) -> None:
        """A runtime that was built on the declaration would lack whatever breaks it."""
        if self.emits is None:
            return
        called = {node.target for node in trace.graph.nodes if isinstance(node.target, OpOverload)}
        extra = filter(torch_compat.returns_tensors, called - self.emits - INCIDENTAL)
        if names := ", ".join(sorted(map(str, extra))):
            raise FaultyRuleError(
                f"the decomposition of {operator} at {self.place} calls {names}, "
                "which it does not declare; add that to its `emits`"
            )


class FaultyRuleError(RefusedError):
    """A rule of the user's is at fault. No other choice is tried, since that would hide it."""


class Chooser(Protocol):
    def choices(self, operator: OpOverload) -> Sequence[Lowering | Rule]:
        """What to try for a call, in order, until one does not decline.

        It may raise `DeclinedError` to say why there is nothing.
        """
