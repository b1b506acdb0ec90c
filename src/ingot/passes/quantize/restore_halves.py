"""Keeps weights in 16 bits where they fit exactly and memory bounds the speed, as in decoding.

The values tell, not the checkpoint's dtype: many models were trained in 16 bits and saved in 32.
The kernels widen them in registers, so the arithmetic is that of float32, and no digit is lost.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType, convert
from ingot.ir.graph import Node, Op, Value, Weight
from ingot.ir.hot import Matmul
from ingot.ir.primitives import Constant, Gather, View
from ingot.ir.program import Program
from ingot.passes.graph.constants import weight_beneath
from ingot.passes.graph.rewrite import rewrite
from ingot.passes.quantize.layers import Eligibility, Layer, nodes_of, tables_of

_FEW_ROWS = 12


def restore_halves(program: Program, eligibility: Eligibility) -> Program:
    layers = list(eligibility.layers(program))
    wanted = {layer.weight for layer in layers if _may_have_few_rows(layer)}
    tables = tables_of(program) - {layer.weight for layer in layers}
    wanted |= {x for x in tables if x.role == "parameter" and x.dtype is DType.float32}
    for node in nodes_of(program):
        others = (x for at, x in enumerate(node.inputs) if at != _narrow_operand(node.op))
        wanted.difference_update(() if isinstance(node.op, View) else map(weight_beneath, others))
    choices = (
        {weight: half for weight in wanted if (half := _without_loss(weight, dtype))}
        for dtype in (DType.bfloat16, DType.float16)
    )
    # Each dtype brings kernels of its own, so all take the same.
    halves = max(choices, key=lambda choice: sum(x.array.size for x in choice))

    def narrowed(builder: Builder, value: Value) -> Value:
        if isinstance(value.op, Constant):
            return builder.constant(halves[value.op.weight])
        assert isinstance(value.op, View)
        return builder.apply(value.op, narrowed(builder, value.operands[0]))

    def rule(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        if (at := _narrow_operand(op)) is None or weight_beneath(inputs[at]) not in halves:
            return None
        result = builder.apply(op, *inputs[:at], narrowed(builder, inputs[at]), *inputs[at + 1 :])
        return [builder.cast(result, node.output.dtype)]

    return program.transform(partial(rewrite, rule=rule))


def _narrow_operand(op: Op) -> int | None:
    """Which operand may be 16-bit."""
    return 1 if isinstance(op, Matmul) else 0 if isinstance(op, Gather) else None


def _may_have_few_rows(layer: Layer) -> bool:
    rows = sizes.product(layer.node.output.shape[:-1])
    is_few = sizes.from_data(rows) or sizes.typical(rows) <= _FEW_ROWS
    return isinstance(layer.node.op, Matmul) and layer.weight.dtype is DType.float32 and is_few


def _without_loss(weight: Weight, dtype: DType) -> Weight | None:
    half = convert(weight.array, DType.float32, dtype)
    is_exact = np.array_equal(convert(half, dtype, DType.float32), weight.array)
    return replace(weight, dtype=dtype, array=half) if is_exact else None
