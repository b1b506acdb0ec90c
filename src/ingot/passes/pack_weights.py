"""Rearranges the constant matrices of products into the layouts that the kernels stream."""

from collections.abc import Sequence
from dataclasses import replace

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.graph import Node, Op, Value
from ingot.ir.library import Depthwise, Product, pack
from ingot.ir.program import Program
from ingot.passes.constants import Derivations, contents, is_known
from ingot.passes.rewrite import rewrite


def pack_weights(program: Program) -> Program:
    derivations = Derivations()

    def rule(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        if not isinstance(op, Product | Depthwise) or not is_known(inputs[1]):
            return None
        left, right = inputs
        if isinstance(op, Depthwise):
            dense = derivations.derive(Depthwise, [right], right.dtype, lambda: contents(right))
            return [builder.apply(op, left, builder.constant(dense))]
        panels = derivations.derive(pack, [right], right.dtype, lambda: pack(contents(right)))
        packed = replace(op, packed_columns=sizes.typical(right.shape[-1]))
        return [builder.apply(packed, left, builder.constant(panels))]

    return program.transform(lambda graph: rewrite(graph, rule))
