"""Detects calls for which a trace is invalid, although their sizes and strides match it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ingot import torch_compat
from ingot.runtime.operands import memory_of

SHARED_MEMORY = "it writes to a tensor that shares memory with another of its inputs; pass a clone"
_MOVED = "it addresses memory with as_strided, and an input's offset is not that of the trace"
_HISTORY = "it takes a gradient, and one of its inputs has a history or a hook; detach that one"


@dataclass(frozen=True)
class Hazards:
    mutated: Sequence[int] = ()
    offsets: Mapping[int, int] = field(default_factory=dict)
    """By position, the storage offsets of the inputs, if the trace depends on them."""
    differentiated: Sequence[int] = ()
    """The inputs that it takes gradients through, which in a trace are leaves."""

    def __bool__(self) -> bool:
        return bool(self.mutated or self.offsets or self.differentiated)

    def found_in(self, arguments: Sequence[Any], overlap_too: bool = True) -> str | None:
        if self.offsets and any(
            arguments[at].storage_offset() != x for at, x in self.offsets.items()
        ):
            return _MOVED
        if any(map(torch_compat.has_history, map(arguments.__getitem__, self.differentiated))):
            return _HISTORY
        overlaps = overlap_too and self.mutated and _overlaps(arguments, self.mutated)
        return SHARED_MEMORY if overlaps else None


def _overlaps(arguments: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether an argument at one of these positions has elements in common with any other."""
    blocks = []
    for position, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor) and argument.layout is torch.strided:
            storage = argument.untyped_storage()
            start = storage.data_ptr()
            blocks.append((start, start + storage.nbytes(), position))
    # A sweep over the storages by address, so that only overlapping ones are compared.
    open_blocks: list[tuple[int, int]] = []
    for start, end, position in sorted(blocks):
        open_blocks = [block for block in open_blocks if block[0] > start]
        for _, other in open_blocks:
            if (position in written or other in written) and np.shares_memory(
                memory_of(arguments[position]), memory_of(arguments[other])
            ):
                return True
        open_blocks.append((end, position))
    return False
