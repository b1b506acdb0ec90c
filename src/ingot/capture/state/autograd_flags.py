"""Refuses state that lies in what autograd keeps on a tensor: `requires_grad`, and the version.

Compiled code has neither, so each call would find them as the trace did.
"""

import traceback
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot.errors import UnsupportedError
from ingot.lower.arguments import leaves
from ingot.lower.diagnostics import place_of


class FlagUses(TorchFunctionMode):
    """Records how one trace uses them. Tensors are known by the `memory_id` of the real ones."""

    def __init__(self, real: Mapping[int, Tensor], differentiates: bool) -> None:
        """`real` has the weights, by the `memory_id` of their fakes."""
        super().__init__()
        self.relied_on: set[int] = set()
        """The weights whose `requires_grad` mattered before the call had set it."""
        self.versions: dict[int, str] = {}
        """The weights whose versions it read, with the line."""
        self._assigned: dict[int, tuple[bool, str]] = {}
        self._weights = {**real, **{torch_compat.memory_id(x): x for x in real.values()}}
        self.differentiates = differentiates
        self._found = {torch_compat.memory_id(x): x.requires_grad for x in real.values()}

    @property
    def changed(self) -> dict[int, str]:
        """The weights that the call leaves with another `requires_grad`, with the line."""
        return {k: line for k, (flag, line) in self._assigned.items() if flag != self._found[k]}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            with torch_compat.without_function_modes():
                self._note(*torch_compat.tensor_attribute(func), [*args, *(kwargs or {}).values()])
        return func(*args, **kwargs or {})

    def _note(self, name: str | None, assigns: bool, args: Sequence[Any]) -> None:
        if name == torch_compat.VERSION_ATTRIBUTE:
            for memory in self._weights_among(args):
                self.versions.setdefault(memory, place_of(traceback.extract_stack()))
        elif name == "requires_grad_" or (name == "requires_grad" and assigns):
            for memory in self._weights_among(args):
                self._assigned[memory] = all(args[1:]), place_of(traceback.extract_stack())
        elif name == "requires_grad" or (self._is_recording() and name != "grad"):
            self.relied_on.update(x for x in self._weights_among(args) if x not in self._assigned)

    def _is_recording(self) -> bool:
        return self.differentiates and torch.is_grad_enabled()

    def _weights_among(self, args: Sequence[Any]) -> list[int]:
        memories = (torch_compat.memory_id(x) for x in leaves(args) if isinstance(x, Tensor))
        return [torch_compat.memory_id(self._weights[x]) for x in memories if x in self._weights]


def require_steady_flags(traces: Sequence[FlagUses], written: Collection[int]) -> None:
    """`traces` are those of all entry points in all phases, which write to `written`."""
    relied_on = {memory for trace in traces for memory in trace.relied_on}
    for memory, line in (x for trace in traces for x in trace.changed.items()):
        # If each call makes the change, the comparison with eager sees both cases.
        is_compared = all(memory in x.changed and not x.differentiates for x in traces)
        if memory in relied_on and not is_compared:
            raise UnsupportedError(
                f"the model changes a weight's requires_grad{line}, and a later call depends on "
                "that; set it outside the model, or at the start of every call"
            )
    for read, line in (x for trace in traces for x in trace.versions.items()):
        if read in written:
            raise UnsupportedError(
                f"the model reads the version of a tensor that changes between calls{line}; "
                "count the changes in an attribute instead"
            )
