"""Expresses the `Quantize` and `Dequantize` that no kernel took in as plain arithmetic."""

from collections.abc import Sequence

from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import Node, Op, Value
from ingot.ir.program import Program
from ingot.ir.quantization import ROUNDING_SHIFT, Dequantize, Quantize
from ingot.passes.graph.fold_constants import fold_constants
from ingot.passes.graph.gather_first import gather_first
from ingot.passes.graph.rewrite import rewrite
from ingot.passes.graph.simplify import simplify
from ingot.passes.quantize.byte_tensors import from_shifted, is_full
from ingot.passes.quantize.layers import nodes_of


def has_quantization(program: Program) -> bool:
    return any(isinstance(node.op, Quantize | Dequantize) for node in nodes_of(program))


def expand_quantization(program: Program) -> Program:
    if not has_quantization(program):
        return program
    expanded = program.transform(lambda graph: rewrite(graph, _expand))
    return gather_first(simplify(fold_constants(expanded)))


def _expand(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
    if not isinstance(op, Quantize | Dequantize):
        return None
    source, scale, zero = inputs

    def moved(name: str, value: Value) -> Value:
        return value if is_full(zero, 0) else builder.pointwise(name, value, zero)

    if isinstance(op, Dequantize):
        return [builder.pointwise("mul", moved("sub", builder.cast(source, DType.float32)), scale)]
    scaled = builder.pointwise("mul", source, scale)
    level = moved("add", builder.pointwise("add", scaled, ROUNDING_SHIFT))
    low, high = op.low + ROUNDING_SHIFT, op.high + ROUNDING_SHIFT
    # Unlike `max`, a comparison gives NaN the lowest level, as PyTorch does.
    raised = builder.pointwise("where", builder.pointwise("le", low, level), level, low)
    return [from_shifted(builder, builder.pointwise("min", raised, high), op.dtype)]
