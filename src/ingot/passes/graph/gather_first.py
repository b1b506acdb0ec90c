"""Gathers before pointwise work, so that a few elements do not need all to be computed and stored.

A loss, for one, takes a single log-probability from each row.
"""

from collections.abc import Sequence
from functools import cache

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS, HALVES
from ingot.ir.graph import Node, Op, Value
from ingot.ir.primitives import Cast, Full, Gather, Pointwise
from ingot.ir.program import Program
from ingot.passes.graph.rewrite import rewrite

_LEAST_REDUCTION = 16
"""A gather must keep this many times fewer elements, since each costs as much as a vector."""
_MOST_LEVELS = 3


def gather_first(program: Program) -> Program:
    return program.transform(lambda graph: rewrite(graph, _rule))


def _rule(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
    if not isinstance(op, Gather) or not _is_arithmetic(source := inputs[0]):
        return None
    kept, offered = (sizes.typical(x.type.numel) for x in (node.output, source))
    if kept * _LEAST_REDUCTION > offered:
        return None

    @cache
    def gathered(value: Value, levels: int) -> Value:
        if isinstance(value.op, Full):
            return builder.full(node.output.shape, value.op.value, value.dtype)
        if levels and _is_arithmetic(value):
            assert value.op is not None
            return builder.apply(value.op, *(gathered(x, levels - 1) for x in value.operands))
        return builder.apply(op, value, *inputs[1:])

    return [gathered(source, _MOST_LEVELS)]


def _is_arithmetic(value: Value) -> bool:
    """Arithmetic on floats cannot fail. Some operand must be left to check the indices."""
    is_pointwise = isinstance(value.op, Pointwise | Cast) and value.dtype in FLOATS | HALVES
    return is_pointwise and not all(isinstance(x.op, Full) for x in value.operands)
