"""Multiplies float inputs by weights that the model has quantized itself, as they are stored."""

from collections.abc import Hashable, Sequence

import numpy as np

from ingot.ir.builder import Builder
from ingot.ir.dtypes import Array, DType
from ingot.ir.graph import Node, Op, Value, Weight
from ingot.ir.hot import Conv, Matmul, Quantized, Rounding
from ingot.ir.hot.quantized import NIBBLE_BIAS, in_nibbles
from ingot.ir.program import Program
from ingot.passes.graph.rewrite import rewrite
from ingot.passes.quantize.layers import Geometry, Layer, geometry_of
from ingot.passes.quantize.quantize_weights import stored_bytes, suits_rounding
from ingot.passes.quantize.rounding import LARGEST_NIBBLE
from ingot.passes.quantize.stored_weights import Affine, StoredWeights, stored_weights

_Stored = tuple[Rounding, tuple[Weight, ...]]


def use_stored_weights(program: Program) -> Program:
    """Inputs are rounded in two parts, and so lose next to nothing, unless int8 was asked for."""
    made: dict[Hashable, _Stored | None] = {}
    for_bytes = Rounding.FINE_BYTES if program.precision.name == "float32" else Rounding.BYTES_BY_64

    def rule(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        if not isinstance(op, Matmul | Conv) or inputs[0].dtype is not DType.float32:
            return None
        geometry, stored = geometry_of(op, inputs[1]), stored_weights(inputs[1])
        if not (
            geometry and stored and geometry.taps == 1 and suits_rounding(Layer(node, geometry))
        ):
            return None
        if stored.key not in made:
            made[stored.key] = _converted(stored, geometry, for_bytes)
        if not (found := made[stored.key]):
            return None
        product = Quantized(geometry.windows, geometry.outputs, found[0])
        return [builder.apply(product, inputs[0], *map(builder.constant, found[1]))]

    return program.transform(lambda graph: rewrite(graph, rule))


def _converted(stored: StoredWeights, geometry: Geometry, for_bytes: Rounding) -> _Stored | None:
    rows, like = Affine(*(geometry.by_tap(x)[0, 0].T for x in stored.arrays())), stored.weight
    if not np.isfinite(rows.scales).all():
        return None
    if (words := _as_nibbles(rows)) is not None:
        return Rounding.FINE_NIBBLES, (Weight(like.name, DType.uint32, words, like.role),)
    centred = rows.steps - rows.zeros
    is_whole = (centred == np.rint(centred).clip(-128, 127)).all() and not rows.middles.any()
    if is_whole and (rows.scales == rows.scales[:, :1]).all():
        return for_bytes, stored_bytes(like, centred.astype(np.int8), rows.scales[:, 0])
    return None


def _as_nibbles(rows: Affine) -> Array | None:
    lowest, group = int(rows.steps.min()), Rounding.FINE_NIBBLES.group
    if int(rows.steps.max()) - lowest > LARGEST_NIBBLE:
        return None
    padding = ((0, 0), (0, -rows.steps.shape[1] % group))
    steps, *grid = (np.pad(x, padding, mode="edge").reshape(len(x), -1, group) for x in rows)
    if any((x != x[..., :1]).any() for x in grid):
        return None
    scales, zeros, middles = (x[..., 0] for x in grid)
    middles = (lowest + NIBBLE_BIAS - zeros) * scales + middles
    return in_nibbles(
        steps.astype(np.int16) - lowest, np.stack([scales, middles], -1).view(np.uint32)
    )
