"""What the compiler asks of every primitive that a hot kernel computes."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, TypeAlias

from ingot.ir.dtypes import DType
from ingot.ir.graph import TensorType
from ingot.ir.hot.records import KernelRecord, Option
from ingot.ir.primitives import Primitive
from ingot.ir.sizes import Shape, Size

FieldValue: TypeAlias = Size | float | Enum | Sequence["FieldValue"] | Mapping[str, "FieldValue"]


@dataclass(frozen=True)
class Window:
    """How a filter moves along one spatial axis."""

    taps: int
    step: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    @property
    def reach(self) -> int:
        """The elements from its first tap to its last, both included."""
        return self.dilation * (self.taps - 1) + 1

    def output_size(self, size: Size) -> Size:
        return (size + self.before + self.after - self.reach) // self.step + 1


def tap_count(windows: Sequence[Window]) -> int:
    return math.prod(window.taps for window in windows)


@dataclass(frozen=True)
class Lines:
    """Says which rows of its first operand a range of a result's rows needs.

    Both tensors are a run of images, and an image is a run of lines. A window moves down the lines.
    The default is for rows that depend only on the same rows of the operand.
    """

    window: Window = Window(1)
    in_image: Size = 1
    """The lines in an image of the operand."""
    rows: Size = 1
    """The rows in a line of the result."""
    operand_rows: Size = 1

    @property
    def is_by_rows(self) -> bool:
        return self == Lines()


class HotOp(Primitive):
    """The last axis of its result holds the columns of the kernel's matrix, the others the rows."""

    record: ClassVar[KernelRecord]

    @abstractmethod
    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        """The value of each field of the record's shape, for operands with these strides."""

    @abstractmethod
    def multiply_adds(self, *operands: TensorType) -> Size:
        """Its cost, if computed the plain way."""

    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        """Whether the kernel can read that operand with these strides. Row-major always works."""
        return shape[-1] == 1 or strides[-1] == 1

    def group_width(self, *operands: TensorType) -> Size:
        """The width of a group of result columns. Within a group, tiles start at whole panels."""
        return self.result_type(*operands).shape[-1]

    def weights_dtype(self, *operands: TensorType) -> DType | None:
        """Which of the record's `weights` it has."""
        return None

    def options(self, *operands: TensorType) -> Set[Option]:
        """Which of the record's `options` it needs, or in the case of an epilogue can use."""
        return self.record.options.keys()

    def lines(self, *operands: TensorType) -> Lines | None:
        """How a band of its rows depends on its first operand; None if it must run whole."""
        return None
