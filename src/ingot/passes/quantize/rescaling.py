"""The result of an integer kernel, with the arithmetic after it folded into its scales."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import Array, DType
from ingot.ir.graph import Op, Origin, Value
from ingot.ir.primitives import Full, Pointwise, View
from ingot.ir.quantization import ROUNDING_SHIFT
from ingot.passes.quantize.byte_tensors import ByteTensor, Grid, from_shifted
from ingot.passes.quantize.channels import channels_of, positions, vector
from ingot.passes.quantize.integer_filters import KernelInput


@dataclass(frozen=True)
class Rescaling:
    """`clamp(view(sums * scales + biases) + residual * residual_scales, low, high)`.

    The arrays have an element for each of the kernel's columns.
    """

    kernel: KernelInput
    filters: Value
    totals: Value
    origin: Origin
    scales: Array
    biases: Array
    view: View
    residual: Value | None = None
    residual_scales: Array | None = None
    low: float = -math.inf
    high: float = math.inf

    def then(
        self, builder: Builder, op: Op, others: Sequence[Value], addend: ByteTensor | None
    ) -> "Rescaling | None":
        """Takes in an operation on it and `others`. `addend` is the first of those as bytes."""
        if isinstance(op, View):
            view = View(op.shape, indexing.compose(self.view.index, self.view.shape, op.index))
            return replace(
                self, view=view, residual=self.residual and builder.apply(op, self.residual)
            )
        if not isinstance(op, Pointwise) or len(others) != 1:
            return None
        name, (other,) = op.function.name, others
        if name in ("max", "min") and isinstance(other.op, Full) and not math.isnan(other.op.value):
            bound = max if name == "max" else min
            return replace(
                self, low=bound(self.low, other.op.value), high=bound(self.high, other.op.value)
            )
        if (self.low, self.high) != (-math.inf, math.inf):
            return None
        if name == "add" and addend and not addend.is_floored and not self.residual:
            return self._plus(addend)
        known = channels_of(other)
        numbers = self._by_column(*known) if known else None
        if numbers is None or not np.isfinite(numbers).all():
            return None
        if name in ("add", "sub"):
            return replace(self, biases=self.biases + (numbers if name == "add" else -numbers))
        if name == "mul" or (name == "div" and numbers.all()):
            return self._times(numbers if name == "mul" else 1 / numbers)
        return None

    def as_reals(self, builder: Builder) -> Value:
        origin, builder.origin = builder.origin, self.origin
        scales, biases = (
            vector(builder, np.pad(x, (0, self.kernel.op.spare_columns)))
            for x in (self.scales, self.biases)
        )
        operands = self.kernel.image, self.filters, scales, biases, self.totals, self.kernel.border
        result = builder.apply(self.view, builder.apply(self.kernel.op, *operands))
        builder.origin = origin
        if self.residual and self.residual_scales is not None:
            by_column = vector(builder, self.residual_scales)
            factors = builder.view(by_column, result.shape, self.view.index[-1:])
            term = builder.pointwise("mul", builder.cast(self.residual, DType.float32), factors)
            result = builder.pointwise("add", result, term)
        for name, bound in (("max", self.low), ("min", self.high)):
            result = builder.pointwise(name, result, bound) if math.isfinite(bound) else result
        return result

    def as_bytes(self, builder: Builder, factors: Grid, low: int, high: int) -> Value | None:
        """Quantizes it. The scales of `factors` are the reciprocals of the result's."""
        by, zeros = (self._by_column(factors.axis, x) for x in (factors.scales, factors.zeros))
        if by is None or zeros is None:
            return None
        lows, highs = (set(np.rint(x * by + zeros).clip(low, high)) for x in (self.low, self.high))
        if len(lows) > 1 or len(highs) > 1:
            return None
        scaled = self._times(by)
        moved = replace(scaled, biases=scaled.biases + zeros, low=lows.pop(), high=highs.pop())
        shifted = builder.pointwise("add", moved.as_reals(builder), ROUNDING_SHIFT)
        return from_shifted(builder, shifted, DType.uint8)

    def _plus(self, addend: ByteTensor) -> "Rescaling | None":
        grid = addend.grid
        scales, zeros = (self._by_column(grid.axis, x) for x in (grid.scales, grid.zeros))
        if scales is None or zeros is None:
            return None
        biases = self.biases - zeros * scales
        return replace(self, biases=biases, residual=addend.steps, residual_scales=scales)

    def _times(self, factors: Array) -> "Rescaling":
        others = None if self.residual_scales is None else self.residual_scales * factors
        scales, biases = self.scales * factors, self.biases * factors
        return replace(self, scales=scales, biases=biases, residual_scales=others)

    def _by_column(self, axis: int | None, values: Array) -> Array | None:
        """Numbers along an axis of the view, for each column; if that axis is the columns."""
        count = len(self.scales)
        if axis is None:
            return np.broadcast_to(values.astype(np.float64), count)
        columns = positions(self.view.index[-1], self.view.shape)
        is_same = columns and columns.axis == axis and np.array_equal(columns.values, range(count))
        return values.astype(np.float64) if is_same else None
