"""What it costs to compute a value where it is needed, rather than to store it.

Costs are in additions. A value's cost includes its operands', except for those that are sure to be
stored or hoisted.
"""

from collections.abc import Sequence, Set
from itertools import islice

from ingot.ir import layout, sizes
from ingot.ir.graph import Graph, Node, Value
from ingot.ir.hot import HotOp
from ingot.ir.primitives import (
    Constant,
    Full,
    Pointwise,
    Primitive,
    Reduce,
    Sequential,
    View,
)
from ingot.passes.graph.repeats import varying_axes

COST_TO_REREAD = 4
"""A value this cheap is computed again, not staged, when a kernel passes over its row twice."""
COST_TO_REPEAT = 12
"""A value this cheap may be computed any number of times in one kernel."""
_COST_TO_DUPLICATE = 3
"""A value this cheap is computed again by each kernel that needs it."""
_LOAD_COST = 2
_COSTLY = 1000
_SOURCES_TRACKED = 16


class Estimates:
    def __init__(self, graph: Graph, stored: Set[Value], traffic_cost: int) -> None:
        self.sources: dict[Value, Sequence[Value]] = {}
        """Some of the tensors that computing a value would load."""
        self._costs: dict[Value, int] = {}
        self._staged_anyway: set[Value] = set()
        self._traffic_cost = traffic_cost
        for node in graph.nodes:
            in_memory = isinstance(node.op, Constant | Sequential | HotOp)
            if isinstance(node.op, Primitive) and not in_memory and node.output not in stored:
                self._estimate(node)

    def cost(self, value: Value) -> int:
        return self._costs.get(value, _COSTLY)

    def worth_duplicating(self, value: Value, kernels: int) -> bool:
        """Whether recomputing the value in each kernel is trivial, or cheap and saves traffic."""
        cost, size = self.cost(value), sizes.typical(value.type.numel)
        if cost <= _COST_TO_DUPLICATE:
            return True
        if cost > self._traffic_cost:
            return False
        loads = sum(min(size, sizes.typical(x.type.numel)) for x in self.sources[value])
        return kernels * loads < loads + (1 + kernels) * size

    def _estimate(self, node: Node) -> None:
        value = node.output
        found = (x for operand in node.inputs for x in self.sources.get(operand, [operand]))
        self.sources[value] = list(islice(dict.fromkeys(found), _SOURCES_TRACKED))
        if isinstance(node.op, Reduce):
            # Whatever else needs a costly operand will find it staged.
            if self._costs.get(node.inputs[0], 0) > COST_TO_REREAD:
                self._staged_anyway.add(node.inputs[0])
            return
        own = node.op.function.cost if isinstance(node.op, Pointwise) else 1
        operands = sum(
            _LOAD_COST if x in self._staged_anyway else self._costs.get(x, _LOAD_COST)
            for x in set(node.inputs)
        )
        self._costs[value] = min(operands + (0 if isinstance(node.op, Full) else own), _COSTLY)
        if isinstance(node.op, View):
            repeats = len(varying_axes(value)) < len(layout.row_major(value.shape))
            self._costs[value] = min(operands, 1) if repeats else operands
