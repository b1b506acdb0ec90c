"""Finds the integers beneath the weights of a model that is already quantized."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ingot.ir.dtypes import HALVES, Array, DType
from ingot.ir.graph import Value, Weight
from ingot.ir.primitives import Cast, Pointwise, View
from ingot.ir.quantization import Dequantize
from ingot.passes.graph.constants import contents, is_constant, is_static, structure, weights_in


class Affine(NamedTuple):
    """Weights that are `(steps - zeros) * scales + middles`. The arrays have one shape."""

    steps: Array
    scales: Array
    zeros: Array
    middles: Array


@dataclass(frozen=True)
class StoredWeights:
    """Constants that are dequantized, and the views through which a layer reads them."""

    operands: tuple[Value | None, ...]
    """For the fields of `Affine`. A missing one changes nothing."""
    views: tuple[View, ...]

    @property
    def key(self) -> Hashable:
        return (*(x and structure(x) for x in self.operands), *self.views)

    @property
    def weight(self) -> Weight:
        """The model's own tensor of integers."""
        weights = (weight for x in self.operands if x for weight in weights_in(x))
        return next(weights, Weight("", DType.int8, np.zeros(0)))

    def arrays(self) -> Affine:
        """In the shape that the layer reads."""
        pairs = zip(self.operands, (0, 1, 0, 0), strict=True)
        arrays = np.broadcast_arrays(*(contents(x) if x else np.float32(y) for x, y in pairs))
        for view in self.views:
            arrays = tuple(view.evaluate([], [array], {}) for array in arrays)
        return Affine(*arrays)


def stored_weights(value: Value) -> StoredWeights | None:
    """Looks past a rounding to 16 bits, which the integer kernels need not repeat."""
    views: list[View] = []
    while isinstance(value.op, View | Cast) and value.operands[0].dtype in {DType.float32, *HALVES}:
        if not is_static(value):
            return None
        views = [value.op, *views] if isinstance(value.op, View) else views
        value = value.operands[0]
    middles = None
    if isinstance(value.op, Pointwise) and value.op.function.name == "add":
        value, middles = value.operands
    operands: tuple[Value | None, ...]
    if isinstance(value.op, Dequantize):
        operands = (*value.operands, middles)
    elif isinstance(value.op, Cast) and value.operands[0].dtype is DType.int8:
        operands = (value.operands[0], None, None, middles)
    else:
        return None
    return (
        StoredWeights(operands, tuple(views))
        if all(is_constant(x) for x in operands if x)
        else None
    )
