"""The text form of Graphs and Programs. It reads like Python, and is the same on every run."""

import dataclasses
from collections.abc import Iterator

from ingot.ir.custom import Custom, Export
from ingot.ir.functions import Combiner, Function
from ingot.ir.graph import Graph, Node, Op, TensorType, Value, Weight
from ingot.ir.primitives import Pointwise
from ingot.ir.program import Program, Signature


class ValueNames:
    """Numbers values in the order in which they are first mentioned."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}

    def __call__(self, value: Value) -> str:
        return f"v{self._numbers.setdefault(value, len(self._numbers))}"

    def declare(self, value: Value) -> str:
        return f"{self(value)}: {value.type}"


def program_text(program: Program) -> str:
    lines: list[str] = []
    for entry in program.entries:
        lines += [*signature_lines(entry.signature), graph_text(entry.graph, entry.signature.name)]
    return "\n".join(lines)


def signature_lines(signature: Signature) -> Iterator[str]:
    yield f"# inputs {list(signature.inputs)}, outputs {list(signature.outputs)}"
    if signature.state or signature.updated:
        state = [weight.name for weight in signature.state]
        yield f"# state {state}, updated parameters {list(signature.updated)}"
    for binding in signature.bindings:
        yield f"# {binding.symbol.low} <= {binding.symbol} <= {binding.symbol.high}"
    for condition in signature.conditions:
        yield f"# {condition.margin} >= 0"


def graph_text(graph: Graph, name: str = "graph") -> str:
    return "".join(f"{line}\n" for line in graph_lines(graph, name, ValueNames()))


def graph_lines(graph: Graph, name: str, names: ValueNames) -> Iterator[str]:
    yield f"def {name}({', '.join(map(names.declare, graph.params))}):"
    for node in graph.nodes:
        for position, body in enumerate(node.op.bodies):
            yield from (f"    {x}" for x in graph_lines(body, f"body{position}", names))
        comment = f"  # {node.origin}" if node.origin.operator else ""
        yield f"    {_node_text(node, names)}{comment}"
    yield f"    return {', '.join(map(names, graph.results))}"


def op_name(op: Op) -> str:
    return op.function.name if isinstance(op, Pointwise | Custom) else type(op).__name__.lower()


def _node_text(node: Node, names: ValueNames) -> str:
    arguments = [names(value) for value in node.inputs]
    assert dataclasses.is_dataclass(node.op)
    for field in dataclasses.fields(node.op):
        attribute = getattr(node.op, field.name)
        shown_elsewhere = isinstance(attribute, Function | Export | Graph | TensorType)
        if (
            field.repr
            and field.name not in ("shape", "results")
            and attribute is not None
            and not (attribute is False and field.default is False)
            and not shown_elsewhere
        ):
            arguments.append(f"{field.name}={_attribute_text(attribute)}")
    results = ", ".join(map(names.declare, node.outputs))
    call = f"{op_name(node.op)}({', '.join(arguments)})"
    return f"{results} = {call}" if results else call


def _attribute_text(attribute: object) -> str:
    if isinstance(attribute, Combiner | Weight):
        attribute = attribute.name
    return repr(attribute) if isinstance(attribute, str) else str(attribute)
