"""A slot is one tensor that a branch or a loop passes on, with its value on each path."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot.capture.flow.lists import Chunk, ItemFormat
from ingot.capture.flow.scalars import boxed


class _Dead:
    def __repr__(self) -> str:
        return "DEAD"


DEAD: Any = _Dead()
"""What a variable holds on a path that never reads it again."""


@dataclass(frozen=True)
class VaryingSize:
    """A size that depends on the path. Sizes that are equal on every path are one."""

    formulas: tuple[Any, ...]


@dataclass(eq=False)
class JoinSlot:
    dtype: torch.dtype
    dims: list[Any]
    """Sizes, and `VaryingSize`s."""
    values: Sequence[Any]
    """For each path a tensor or a number, or with a `format`, the parts of a list."""
    format: ItemFormat | None = None
    is_memory: bool = False
    """Whether it stands for the elements of an older tensor, which some path writes in place."""
    result: Any = None

    def operand(self, path: int, skipped: int = 0) -> Tensor:
        """Copies its value on a path. `skipped` leaves out the first parts of a list."""
        value = self.values[path]
        if self.format and value is not DEAD:
            rows = [self.format.rows(part) for part in value[skipped:]]
            value = torch.cat(rows) if rows else DEAD
        if value is DEAD:
            shape = [0 if isinstance(x, VaryingSize) else x for x in self.dims]
            return torch.zeros(shape, dtype=self.dtype)
        return value.clone() if isinstance(value, Tensor) else boxed(value, self.dtype)

    def sources(self, path: int) -> list[Tensor]:
        """The tensors that eager would pass on themselves."""
        value = self.values[path]
        parts = value if self.format and value is not DEAD else [value]
        found = (x.rows if isinstance(x, Chunk) else x for x in parts)
        return [] if self.is_memory else [x for x in found if isinstance(x, Tensor)]

    def extends(self, path: int, rows: Tensor) -> bool:
        """Whether on a path it is a list that begins with these rows."""
        parts = self.values[path]
        if not self.format or parts is DEAD or not parts:
            return False
        return isinstance(parts[0], Chunk) and parts[0].rows is rows
