"""If-conversion: a branch whose arms cost next to nothing becomes a select, which can be fused."""

from collections.abc import Sequence

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.control import Branch
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.plan import can_fail
from ingot.ir.primitives import Constant, Elementwise, Full, Iota, View
from ingot.ir.program import Program
from ingot.passes.graph.rewrite import keep, rewrite

_MOST_NODES = 24
_MOST_ELEMENTS = 16


def select_branches(program: Program) -> Program:
    def select(graph: Graph) -> Graph:
        has_branch = any(isinstance(node.op, Branch) for node in graph.walk())
        return rewrite(graph, _select) if has_branch else graph

    return program.transform(select)


def _select(builder: Builder, _: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
    if not isinstance(op, Branch) or not all(map(_is_cheap, op.bodies)):
        return None
    options = zip(*(_inlined(builder, arm) for arm in op.bodies), strict=True)
    return [x if x is y else builder.pointwise("where", inputs[0], x, y) for x, y in options]


def _is_cheap(arm: Graph) -> bool:
    def is_small(value: Value) -> bool:
        return sizes.at_most(value.type.numel, _MOST_ELEMENTS)

    def is_free(node: Node) -> bool:
        if isinstance(node.op, Constant | Full | Iota | View):
            return True
        return isinstance(node.op, Elementwise) and is_small(node.output) and not can_fail(node)

    is_short = len(arm.nodes) <= _MOST_NODES
    return is_short and all(map(is_small, arm.results)) and all(map(is_free, arm.nodes))


def _inlined(builder: Builder, arm: Graph) -> list[Value]:
    new: dict[Value, Value] = {}
    for node in arm.nodes:
        (new[node.output],) = keep(builder, node.op, [new.get(x, x) for x in node.inputs])
    return [new.get(x, x) for x in arm.results]
