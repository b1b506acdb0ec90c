"""Tensors of reals that exist as bytes, and the operations that can be done on the bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ingot.ir.builder import Builder
from ingot.ir.dtypes import Array, DType, item_size
from ingot.ir.graph import Op, Value
from ingot.ir.primitives import Bitcast, Concat, Full, Pointwise, Reduce, View
from ingot.ir.quantization import ROUNDING_SHIFT, Dequantize, Quantize
from ingot.ir.sizes import Shape, Size
from ingot.passes.quantize.channels import Channels, channels_of, spread, through_view

LARGEST = 255
SIGNED_OFFSET = 128
"""Signed bytes are held plus this."""
_SHIFT_BITS = int(np.float32(ROUNDING_SHIFT).view(np.int32))


@dataclass(frozen=True)
class Grid:
    """The scales and zero points of a tensor: along an axis, or without one a single pair."""

    axis: int | None
    scales: Array
    zeros: Array

    @staticmethod
    def of(operands: Sequence[Value], dtype: DType) -> "Grid | None":
        """From the operands of `Quantize` or `Dequantize`, if they are known and usual."""
        scales, zeros = map(channels_of, operands[1:])
        if not scales or not zeros or dtype not in (DType.uint8, DType.int8):
            return None
        axes = {scales.axis, zeros.axis} - {None}
        points = zeros.values + (SIGNED_OFFSET if dtype is DType.int8 else 0)
        are_bytes = (points == np.rint(points).clip(0, LARGEST)).all()
        if (
            len(axes) > 1
            or not are_bytes
            or not ((scales.values > 0) & (scales.values < math.inf)).all()
        ):
            return None
        return Grid(next(iter(axes), None), *np.broadcast_arrays(scales.values, points))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Grid)
            and self.axis == other.axis
            and np.array_equal(self.scales, other.scales)
            and np.array_equal(self.zeros, other.zeros)
        )

    def __hash__(self) -> int:
        return hash(self.axis)

    def zero_points(self, builder: Builder, shape: Shape, dtype: DType = DType.float32) -> Value:
        return spread(builder, Channels(self.axis, self.zeros), shape, dtype)


@dataclass(frozen=True)
class ByteTensor:
    steps: Value
    grid: Grid
    is_floored: bool = False
    """Whether the lowest byte stands in for padding with -inf, which only a maximum may read."""

    def dequantized(self, builder: Builder) -> Value:
        shape, grid = self.steps.shape, self.grid
        scales = spread(builder, Channels(grid.axis, grid.scales), shape)
        return builder.apply(Dequantize(), self.steps, scales, grid.zero_points(builder, shape))

    def border(self, builder: Builder, axis: int, length: Size) -> Value:
        """The bytes that pad it with zeros."""
        shape = self.steps.shape
        sliced = (*shape[:axis], length, *shape[axis + 1 :])
        return self.grid.zero_points(builder, sliced, DType.uint8)


def quantized(builder: Builder, source: Value, grid: Grid) -> ByteTensor:
    factors = spread(builder, Channels(grid.axis, 1 / grid.scales), source.shape)
    op, zeros = Quantize(DType.uint8, 0, LARGEST), grid.zero_points(builder, source.shape)
    return ByteTensor(builder.apply(op, source, factors, zeros), grid)


def on_bytes(
    builder: Builder, op: Op, inputs: Sequence[Value], found: Sequence[ByteTensor | None]
) -> ByteTensor | None:
    """Applies `op` to bytes, if that commutes with dequantizing. `found` has each input's."""
    first = found[0]
    match op:
        case View() if first and (moved := through_view(op, first.grid.axis)):
            grid = Grid(moved.axis, first.grid.scales[moved.values], first.grid.zeros[moved.values])
            return replace(first, steps=builder.apply(op, first.steps), grid=grid)
        case Reduce(combiner, axes) if first and combiner.name == "max":
            if (axis := first.grid.axis) not in axes:
                kept = None if axis is None else axis - sum(other < axis for other in axes)
                return ByteTensor(builder.apply(op, first.steps), replace(first.grid, axis=kept))
        case Pointwise(function) if first and function.name == "max" and is_full(inputs[1], 0):
            zeros = first.grid.zero_points(builder, first.steps.shape, DType.uint8)
            return ByteTensor(builder.apply(op, first.steps, zeros), first.grid)
        case Concat(axis):
            return _joined(builder, axis, inputs, found)
    return None


def from_shifted(builder: Builder, shifted: Value, dtype: DType) -> Value:
    """The integers of which `shifted` is the sum with `ROUNDING_SHIFT`."""
    whole = builder.apply(Bitcast(DType.int32), shifted)
    is_wrapped = item_size(dtype) < item_size(DType.int32)
    return builder.cast(
        whole if is_wrapped else builder.pointwise("sub", whole, _SHIFT_BITS), dtype
    )


def is_full(value: Value, *numbers: float) -> bool:
    return isinstance(value.op, Full) and value.op.value in numbers


def _joined(
    builder: Builder, axis: int, pieces: Sequence[Value], found: Sequence[ByteTensor | None]
) -> ByteTensor | None:
    tensors = [x for x in found if x]
    others = [piece for piece, x in zip(pieces, found, strict=True) if not x]
    grid = tensors[0].grid
    if grid.axis == axis or any(x.grid != grid for x in tensors):
        lengths = [size for x in tensors if isinstance(size := x.steps.shape[axis], int)]
        if len(lengths) < len(pieces) or any(x.grid.axis not in (None, axis) for x in tensors):
            return None
        scales, zeros = (
            np.concatenate(list(map(np.broadcast_to, parts, lengths)))
            for parts in ([x.grid.scales for x in tensors], [x.grid.zeros for x in tensors])
        )
        grid = Grid(axis, scales, zeros)
    elif not all(is_full(x, 0, -math.inf) for x in others):
        return None

    def padding(piece: Value) -> Value:
        if is_full(piece, 0):
            return tensors[0].border(builder, axis, piece.shape[axis])
        return builder.full(piece.shape, 0, DType.uint8)

    steps = [x.steps if x else padding(piece) for piece, x in zip(pieces, found, strict=True)]
    is_floored = any(x.is_floored for x in tensors) or not all(is_full(x, 0) for x in others)
    return ByteTensor(builder.concat(steps, axis), grid, is_floored)
