"""Finds the integers beneath the weights of a model that is already quantized."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ingot.ir.dtypes import HALVES, Array, DType
from ingot.ir.graph import Node, Value, Weight
from ingot.ir.layout import beneath
from ingot.ir.primitives import Cast, View
from ingot.ir.quantization import Dequantize
from ingot.passes.graph.constants import contents, is_known, is_static, weight_beneath


@dataclass(frozen=True)
class StoredWeights:
    """A `Dequantize` of constants, and the views through which a layer reads it."""

    source: Node
    views: tuple[Node, ...]

    @property
    def key(self) -> Hashable:
        operands = ((x.op, beneath(x)[0].op) for x in self.source.inputs)
        return (*operands, *(view.op for view in self.views))

    @property
    def weight(self) -> Weight:
        steps = self.source.inputs[0]
        return weight_beneath(steps) or Weight("", steps.dtype, contents(steps))

    def arrays(self) -> list[Array]:
        """The integers, scales and zero points, each in the shape that the layer reads."""
        arrays = list(map(contents, self.source.inputs))
        for view in self.views:
            found = (view.op.evaluate([], [array], {}) for array in arrays)
            arrays = [np.asarray(array) for array in found]
        return arrays


def stored_weights(value: Value) -> StoredWeights | None:
    """Looks past a rounding to 16 bits, which the integer kernels need not repeat."""
    views: list[Node] = []
    while value.node and isinstance(value.op, View | Cast):
        if isinstance(value.op, View):
            views.insert(0, value.node)
        elif value.dtype not in {DType.float32, *HALVES}:
            return None
        value = value.operands[0]
    if not value.node or not isinstance(value.op, Dequantize):
        return None
    is_fixed = all(map(is_known, value.operands)) and all(is_static(x.output) for x in views)
    return StoredWeights(value.node, tuple(views)) if is_fixed else None
