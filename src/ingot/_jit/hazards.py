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
    differentiates: bool = False
    """Whether it takes a gradient, which in a trace would treat the inputs as leaves."""

    def __bool__(self) -> bool:
        return bool(self.mutated or self.offsets or self.differentiates)

    def found_in(self, arguments: Sequence[Any], overlap_too: bool = True) -> str | None:
        if any(arguments[at].storage_offset() != offset for at, offset in self.offsets.items()):
            return _MOVED
        if self.differentiates and any(map(torch_compat.has_history, arguments)):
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
