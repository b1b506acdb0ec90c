"""Affine quantization, as ONNX's QuantizeLinear and DequantizeLinear state it.

These primitives mark where integers stand for reals. A pass moves the layers between them to
integer kernels, and expands the rest into arithmetic, so that no back end meets them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ingot.ir.dtypes import INTEGERS, Array, DType
from ingot.ir.graph import TensorType, require
from ingot.ir.primitives import Elementwise, Known, Types

ROUNDING_SHIFT = 1.5 * 2**23
"""Adding this to a float32 of up to `MOST_LEVELS` rounds it, and leaves it in the lowest bits."""
MOST_LEVELS = 1 << 21


def _require_parameters(source: TensorType, *parameters: TensorType) -> None:
    expected = TensorType(DType.float32, source.shape)
    require(parameters == (expected, expected), "scales and zero points are float32, broadcast")


@dataclass(frozen=True)
class Quantize(Elementwise):
    """Takes x, a factor and a zero point, and gives `round(x * factor) + zero`, clamped."""

    dtype: DType
    low: int
    high: int

    def result_type(self, *operands: TensorType) -> TensorType:
        _require_parameters(*operands)
        require(-MOST_LEVELS <= self.low <= self.high <= MOST_LEVELS, "the range is too wide")
        require(operands[0].dtype is DType.float32, "only float32 is quantized")
        return TensorType(self.dtype, operands[0].shape)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        source, factor, zero = arrays
        return np.asarray(np.fmin(np.fmax(np.rint(source * factor) + zero, self.low), self.high))


@dataclass(frozen=True)
class Dequantize(Elementwise):
    """Takes integers, a scale and a zero point, and gives `(integers - zero) * scale`."""

    def result_type(self, *operands: TensorType) -> TensorType:
        _require_parameters(*operands)
        require(operands[0].dtype in INTEGERS, "only integers are dequantized")
        return operands[1]

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        steps, scale, zero = arrays
        return np.asarray((steps.astype(np.float32) - zero) * scale)
