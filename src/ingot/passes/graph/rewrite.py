"""Rebuilds a Graph node by node. Every pass over Graphs is a rule for this one walk."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ingot.ir.builder import Builder
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.primitives import Constant, Full, Iota, View

Rule: TypeAlias = Callable[[Builder, Node, Op, Sequence[Value]], Sequence[Value] | None]
"""Takes the old node, with its new primitive and inputs. Gives new outputs, or None to keep it."""
Ending: TypeAlias = Callable[[Builder, Sequence[Value]], Sequence[Value]]


def rewrite(
    graph: Graph,
    rule: Rule,
    ending: Ending = lambda builder, results: results,
    outer: Mapping[Value, Value] = {},
) -> Graph:
    """Applies `rule` to each node. `ending` may replace the results of the Graph and its bodies."""
    builder = Builder()
    new = {old: _rebuilt_locally(builder, value) for old, value in outer.items()}
    new.update((param, builder.param(param.type)) for param in graph.params)
    for node in graph.nodes:
        builder.origin = node.origin
        captured = {value: new[value] for value in node.captures}
        op = node.op.with_bodies([rewrite(x, rule, ending, captured) for x in node.op.bodies])
        inputs = [new[value] for value in node.inputs]
        outputs = rule(builder, node, op, inputs)
        outputs = keep(builder, op, inputs) if outputs is None else outputs
        new.update(zip(node.outputs, outputs, strict=True))
    result = builder.finish(ending(builder, [new[value] for value in graph.results]))
    assert not builder.conditions, "a pass may not add conditions"
    return result


def keep(builder: Builder, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
    """Adds a node as it is, except that a view still merges with the view beneath it."""
    if isinstance(op, View) and isinstance(inputs[0].op, View | Full | Iota):
        return [builder.apply(op, *inputs)]
    return builder.emit(op, *inputs)


def _rebuilt_locally(builder: Builder, value: Value) -> Value:
    """Rematerializes views and constants in a body, so that it captures only stored tensors."""
    if isinstance(value.op, Constant | Full | Iota | View):
        return builder.emit(value.op, *(_rebuilt_locally(builder, x) for x in value.operands))[0]
    return value
