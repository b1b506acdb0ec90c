"""Tells whether two entry points compute the same, by global value numbering."""

import hashlib
from collections import Counter
from collections.abc import Hashable

import numpy as np

from ingot.ir.graph import Graph, Node, Value, Weight
from ingot.ir.primitives import Constant
from ingot.ir.program import Entry


def are_equivalent(left: Entry, right: Entry) -> bool:
    """Whether they apply the same primitives to the same inputs and state, in whatever order."""
    numbering = _Numbering()
    return numbering.entry(left) == numbering.entry(right)


class _Numbering:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._values: dict[Value, int] = {}

    def entry(self, entry: Entry) -> Hashable:
        signature, graph = entry.signature, entry.graph
        names = dict(zip(graph.params, (*signature.inputs, *signature.state), strict=True))
        self._values.update({param: self._number(name) for param, name in names.items()})
        results, effects = self._graph(graph, 0)
        updates = frozenset((names[x], self._values[new]) for x, new in entry.updates.items())
        return results[: len(signature.outputs)], updates, effects

    def _graph(self, graph: Graph, depth: int) -> tuple[tuple[int, ...], Hashable]:
        for position, param in enumerate(graph.params if depth else ()):
            self._values[param] = self._number((depth, position, param.type))
        effects = Counter[int]()
        for node in graph.nodes:
            number = self._node(node, depth)
            effects[number] += node.has_effect
            self._values.update(
                (x, self._number((number, at))) for at, x in enumerate(node.outputs)
            )
        return tuple(self._values[x] for x in graph.results), frozenset((+effects).items())

    def _node(self, node: Node, depth: int) -> int:
        op = node.op
        operands = tuple(self._values[x] for x in node.inputs)
        if isinstance(op, Constant):
            return self._number(_identity(op.weight))
        if op.bodies:
            bodies = tuple(self._graph(body, depth + 1) for body in op.bodies)
            return self._number((type(op), getattr(op, "counter", None), bodies, operands))
        return self._number((op, repr(op), operands))  # As text, 0.0 and -0.0 differ.

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _identity(weight: Weight) -> Hashable:
    """Parameters compare by identity, and other constants by content: each trace copies those."""
    if weight.role == "parameter":
        return weight
    return weight.type, hashlib.sha256(np.ascontiguousarray(weight.array).tobytes()).digest()
