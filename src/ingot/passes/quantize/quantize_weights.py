"""Stores weights in a lower precision, for products that round their inputs on each call."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from functools import partial

import numpy as np

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import Array, DType, convert
from ingot.ir.graph import Node, Op, Value, Weight
from ingot.ir.hot import PANEL, Conv, Matmul, Quantized, Rounding
from ingot.ir.hot.quantized import BIAS, in_nibbles, in_words, word_index
from ingot.ir.primitives import Cast, Constant, Gather, View
from ingot.ir.program import Program
from ingot.passes.graph.constants import contents
from ingot.passes.graph.rewrite import rewrite
from ingot.passes.quantize.layers import Eligibility, Layer
from ingot.passes.quantize.rounding import Nibbles, to_bytes

_LEAST_DEPTH = 16
_LEAST_CHANNELS = 32
"""With fewer input or output channels, quantizing the input costs more than it saves."""
_LEAST_CHANNELS_OVER_WINOGRAD = 256
_SMALLEST_TABLE = 1 << 14


def suits_rounding(layer: Layer) -> bool:
    op, geometry = layer.node.op, layer.geometry
    if isinstance(op, Conv):
        least = _LEAST_CHANNELS_OVER_WINOGRAD if op.is_three_by_three else _LEAST_CHANNELS
        return geometry.groups == 1 and min(geometry.inputs, geometry.outputs) >= least
    return isinstance(op, Matmul) and geometry.depth >= _LEAST_DEPTH


def quantize_weights(
    program: Program,
    eligibility: Eligibility,
    in_float: Set[Hashable],
    nibbles: Mapping[Hashable, Nibbles],
) -> Program:
    """The last two arguments name layers by their keys. The others get bfloat16 or int8."""
    quantizer = _Quantizer(program.precision.name == "bfloat16", eligibility, in_float, nibbles)
    for rule in (quantizer.product, quantizer.lookup):
        program = program.transform(partial(rewrite, rule=rule))
    return program


def pair_halves(program: Program, eligibility: Eligibility) -> Program:
    """Gives a model's own linear layers of bfloat16 the CPU's dot products. Nothing is rounded."""
    layers = list(eligibility.layers(program))
    inexact = {layer.key for layer in layers if not _has_halves(layer)}
    if all(layer.key in inexact for layer in layers):
        return program
    quantizer = _Quantizer(True, eligibility, inexact, {})
    for rule in (quantizer.product, quantizer.tied_lookup):
        program = program.transform(partial(rewrite, rule=rule))
    return program


def _has_halves(layer: Layer) -> bool:
    left, right = layer.node.inputs
    while isinstance(left.op, View | Cast) and left.dtype is DType.float32:
        left = left.operands[0]
    return isinstance(layer.node.op, Matmul) and left.dtype is right.dtype is DType.bfloat16


def packed_nibbles(nibbles: Nibbles) -> Array:
    both = convert(np.concatenate(nibbles[1:], -1), DType.float32, DType.bfloat16)
    return in_nibbles(nibbles.steps, both.view(np.uint32))


def stored_bytes(
    like: Weight, steps: Array, scales: Array, arrange: Callable[[Array, int], Array] = in_words
) -> tuple[Weight, Weight]:
    """The operands for int8 with a scale for each row."""
    biased = steps.view(np.uint8) ^ np.uint8(BIAS)
    return (
        Weight(like.name, DType.uint8, arrange(biased, BIAS), like.role),
        Weight(like.name, DType.float32, np.pad(scales, (0, -len(scales) % PANEL))),
    )


class _Quantizer:
    def __init__(
        self,
        is_halves: bool,
        eligibility: Eligibility,
        in_float: Set[Hashable],
        nibbles: Mapping[Hashable, Nibbles],
    ) -> None:
        self._eligibility, self._in_float, self._nibbles = eligibility, in_float, nibbles
        self._is_halves = is_halves
        self._made: dict[Hashable, tuple[Weight, ...]] = {}
        """Each weight's values and int8 scales. A tied weight's key is its embedding table."""

    def product(
        self, builder: Builder, node: Node, op: Op, inputs: Sequence[Value]
    ) -> list[Value] | None:
        layer = self._eligibility.layer(node)
        if not layer or layer.key in self._in_float or not suits_rounding(layer):
            return None
        (left, right), geometry, like = inputs, layer.geometry, layer.weight
        if self._is_halves and isinstance(op, Conv) and op.may_suit_winograd(left.type, right.type):
            # Winograd's method gains more than any dot product, and widens the filter on its way.
            if (key := (layer.key, Conv)) not in self._made:
                halves = convert(contents(right), right.dtype, DType.bfloat16)
                self._made[key] = (Weight(like.name, DType.bfloat16, halves, like.role),)
            return [builder.apply(op, left, builder.constant(*self._made[key]))]
        rounding = Rounding.HALVES if self._is_halves else Rounding.BYTES_BY_64
        if nibbles := self._nibbles.get(layer.key):
            rounding = Rounding.NIBBLES_BY_64
        if layer.key not in self._made and nibbles:
            words = Weight(like.name, DType.uint32, packed_nibbles(nibbles), like.role)
            self._made[layer.key] = (words,)
        elif layer.key not in self._made:
            rows = layer.filters().reshape(geometry.depth, geometry.outputs).T
            self._made[layer.key] = self._convert(like, rows, in_words)
        product = Quantized(geometry.windows, geometry.outputs, rounding)
        return [builder.apply(product, left, *map(builder.constant, self._made[layer.key]))]

    def tied_lookup(
        self, builder: Builder, node: Node, op: Op, inputs: Sequence[Value]
    ) -> list[Value] | None:
        is_tied = any(isinstance(x.op, Constant) and x.op.weight in self._made for x in inputs[:1])
        return self.lookup(builder, node, op, inputs) if is_tied else None

    def lookup(
        self, builder: Builder, node: Node, op: Op, inputs: Sequence[Value]
    ) -> list[Value] | None:
        """Quantizes an embedding table. One with tied weights reads the panels of its GEMM."""
        if not isinstance(op, Gather) or not isinstance(source := inputs[0].op, Constant):
            return None
        table, *indices = inputs
        if source.weight not in self._made:
            is_large = table.rank == 2 and sizes.typical(table.type.numel) >= _SMALLEST_TABLE
            if not is_large or not self._eligibility.allows(node, table):
                return None
            rows = convert(source.weight.array, table.dtype, DType.float32)
            self._made[source.weight] = self._convert(source.weight, rows, lambda x, _: x)
        values, *scales = map(builder.constant, self._made[source.weight])
        row, column = indexing.axes(table.shape)
        if values.rank > 2:
            values = builder.view(values, table.shape, word_index(row, column, values.dtype))
        found = builder.cast(builder.apply(op, values, *indices), DType.float32)
        for scale in scales:
            factors = builder.apply(op, builder.view(scale, table.shape, (row,)), *indices)
            found = builder.pointwise("mul", builder.pointwise("sub", found, BIAS), factors)
        return [builder.cast(found, table.dtype)]

    def _convert(
        self, like: Weight, rows: Array, arrange: Callable[[Array, int], Array]
    ) -> tuple[Weight, ...]:
        if not self._is_halves:
            return stored_bytes(like, *to_bytes(rows), arrange)
        halves = convert(rows, DType.float32, DType.bfloat16)
        return (Weight(like.name, DType.bfloat16, arrange(halves, 0), like.role),)
