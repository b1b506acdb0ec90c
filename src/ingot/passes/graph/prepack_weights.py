"""Prepacks the constant operands of GEMMs into the panels that the microkernels stream."""

from collections.abc import Sequence
from dataclasses import replace

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.graph import Node, Op, Value, Weight
from ingot.ir.hot import Depthwise, Planar, Product, panel_of, to_panels
from ingot.ir.primitives import Constant, Gather
from ingot.ir.program import Program
from ingot.passes.graph.constants import Derivations, contents, is_known, transposed_table
from ingot.passes.graph.rewrite import rewrite


def prepack_weights(program: Program) -> Program:
    derivations = Derivations()
    panels_of: dict[Weight, Weight] = {}

    def product(builder: Builder, _: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        if not isinstance(op, Product | Depthwise | Planar) or not is_known(inputs[1]):
            return None
        left, right = inputs
        if not isinstance(op, Product):
            dense = derivations.derive(contents, [right], right.dtype, lambda: contents(right))
            return [builder.apply(op, left, builder.constant(dense))]
        panels = derivations.derive(
            to_panels, [right], right.dtype, lambda: to_panels(contents(right))
        )
        if table := transposed_table(right):
            panels_of[table] = panels
        packed = replace(op, packed_columns=sizes.typical(right.shape[-1]))
        return [builder.apply(packed, left, builder.constant(panels))]

    def lookup(builder: Builder, _: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        """Has an embedding read the panels of a GEMM with tied weights, to store them once."""
        source = inputs[0].op if isinstance(op, Gather) else None
        if not isinstance(source, Constant) or source.weight not in panels_of:
            return None
        panels = builder.constant(panels_of[source.weight])
        row, column = indexing.axes(inputs[0].shape)
        width = panel_of(panels.dtype)
        index = (*[0] * (panels.rank - 3), row // width, column, row % width)
        return [builder.apply(op, builder.view(panels, inputs[0].shape, index), *inputs[1:])]

    program = program.transform(lambda graph: rewrite(graph, product))
    ops = (node.op for entry in program.entries for node in entry.graph.walk())
    if not any(isinstance(op, Constant) and op.weight in panels_of for op in ops):
        return program
    return program.transform(lambda graph: rewrite(graph, lookup))
