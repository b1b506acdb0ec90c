"""The contract between the importer and the policy that chooses lowerings and rules."""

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
"""Views, copies and casts. Tracers insert these freely, so no rule has to declare them."""

_MAX_NESTING = 40


@dataclass(frozen=True)
class Rule:
    """A decomposition: a plain PyTorch function that takes the arguments of its operator.

    It declines a call by returning `NotImplemented`, or by raising `DeclinedError` with a reason.
    """

    function: Callable[..., Any]
    source: Source
    category: str
    place: str = ""
    """The file and line where the rule was registered. It is empty for PyTorch's rules."""
    emits: frozenset[OpOverload] | None = None
    """The operators that the rule declares it may call, besides those in `INCIDENTAL`."""

    def check_calls(self, operator: OpOverload, trace: GraphModule) -> None:
        """Rejects a trace that calls an undeclared operator, which a runtime might then lack."""
        if self.emits is None:
            return
        called = {node.target for node in trace.graph.nodes if isinstance(node.target, OpOverload)}
        extra = filter(torch_compat.returns_tensors, called - self.emits - INCIDENTAL)
        if names := ", ".join(sorted(map(str, extra))):
            raise FaultyRuleError(
                f"the decomposition of {operator} at {self.place} calls {names}, "
                "which it does not declare; add that to its `emits`"
            )


def cycle_start(stack: Sequence[object], call: object) -> int | None:
    """Finds `call` among the calls being decomposed. A very deep stack counts as a cycle too."""
    if call in stack:
        return stack.index(call)
    return 0 if len(stack) >= _MAX_NESTING else None


class FaultyRuleError(RefusedError):
    """A user's rule has a bug. No other choice is tried, since that would hide the bug."""


class Chooser(Protocol):
    def choices(self, operator: OpOverload) -> Sequence[Lowering | Rule]:
        """Lists what to try for a call, in order, until one does not decline.

        It may raise `DeclinedError` to say why there is nothing.
        """
