"""Makes each node of a flat trace use only values that exist on its own path.

The tracer knows nothing of regions. It computes a size or a view where that is first needed, and
then uses it everywhere. Such a node is computed again where it is out of reach.
"""

import functools
import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from ingot import torch_compat
from ingot.capture.flow import markers
from ingot.errors import UnsupportedError
from ingot.lower.arithmetic import ARITHMETIC
from ingot.lower.origins import origin_of
from ingot.torch_compat.facts import SYMPY_OPERATORS, Facts

aten = torch.ops.aten

_SIZE_QUERIES = (
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
)
_COPIES = (aten.clone.default, aten.lift_fresh_copy.default, operator.getitem)


class RegionTree:
    """The region of each node. Region 0 is the whole graph."""

    def __init__(self, graph: Graph) -> None:
        self.region_of: dict[Node, int] = {}
        self.owners: dict[int, Node] = {}
        """The marker of the branch or the loop that runs each region."""
        self._parents: dict[int, int] = {}
        stack: list[Any] = [0]
        for node in graph.nodes:
            if node.target is markers.ENTER:
                if node.args[1] != stack[-1]:
                    self._parents[node.args[1]] = stack[-1]
                stack.append(node.args[1])
            self.region_of[node] = 0 if node.op in ("placeholder", "get_attr") else stack[-1]
            if node.target is markers.LEAVE:
                stack.pop()
            elif node.target in (markers.BRANCH, markers.LOOP):
                named = node.args[1 : 3 if node.target is markers.BRANCH else 2]
                self.owners.update(dict.fromkeys(named, node))

    def _lineage(self, region: int) -> list[int]:
        return [region, *self._lineage(self._parents[region])] if region else [0]

    def runs(self, node: Node) -> bool:
        """False for a node of a region that was traced only to learn from it."""
        return all(x in self.owners for x in self._lineage(self.region_of[node])[:-1])

    def is_visible(self, node: Node, region: int) -> bool:
        return self.region_of[node] in self._lineage(region)


def keep_values_in_scope(graph: Graph, tree: RegionTree, facts: Facts) -> None:
    """Also adds the checks of what each scope has assumed."""
    scoping, nodes = _Scoping(graph, tree), list(graph.nodes)
    for node in nodes:
        if node.target is aten.copy.default and _overwrites_all(*node.args[:2]):
            node.target, node.args = aten.clone.default, node.args[1:2]
    for node in filter(tree.runs, nodes):
        scoping.user = node
        with graph.inserting_before(node):
            if node.target is markers.ENTER:
                for claim in facts.scopes[node.args[2]].claims:
                    scoping.check(facts.current(claim))
            elif node.target not in (markers.JOIN, markers.PARAMETER, markers.TAG):
                for source in node.all_input_nodes:
                    if not tree.is_visible(source, tree.region_of[node]):
                        node.replace_input_with(source, scoping.local(source))


def _overwrites_all(target: Any, source: Any) -> bool:
    if not isinstance(source, Node):
        return False
    old, new = (x.meta["val"] for x in (target, source))
    shapes = [list(map(torch_compat.expression, x.shape)) for x in (old, new)]
    return bool(old.dtype is new.dtype and shapes[0] == shapes[1])


class _Scoping:
    user: Node
    """New nodes go before this one, in its region."""

    def __init__(self, graph: Graph, tree: RegionTree) -> None:
        self._graph, self._tree = graph, tree
        self._givers: defaultdict[Any, list[tuple[Node, int | None]]] = defaultdict(list)
        """For each sympy expression, the numbers that equal it and the axes that have that size."""
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        for node in graph.nodes:
            example = node.meta.get("val")
            if isinstance(example, torch_compat.Symbolic):
                self._givers[torch_compat.expression(example)].append((node, None))
            for axis, size in enumerate(example.shape if torch.is_tensor(example) else ()):
                if isinstance(size, torch.SymInt):
                    self._givers[torch_compat.expression(size)].append((node, axis))

    def local(self, node: Node) -> Any:
        """A node with the same value that `user` can read; the node itself if there is none."""
        if self._tree.is_visible(node, self._tree.region_of[self.user]):
            return node
        if node.target in _SIZE_QUERIES:
            formula = self._formula(torch_compat.expression(node.meta["val"]))
            return node if formula is None else formula
        is_arithmetic = node.target in ARITHMETIC
        if not (is_arithmetic or node.target in _COPIES or torch_compat.returns_view(node.target)):
            return node
        return self._added(self._graph.node_copy(node, self.local), node.meta.get("val"))

    def check(self, claim: Any) -> None:
        if not claim.free_symbols and claim:
            return
        if (holds := self._formula(claim)) is None:
            raise UnsupportedError(
                f"a branch or loop on data assumes {claim}, which Ingot cannot check, at "
                f"{origin_of(self.user).line}; compute its sizes with integer arithmetic"
            )
        self._call(
            aten._assert_scalar.default, holds, f"the sizes must satisfy {claim}", example=None
        )

    def _formula(self, formula: Any) -> Any:
        """A number, or a node that computes a sympy expression; None if there is no way to."""
        if not formula.free_symbols:
            return (
                bool(formula)
                if formula.is_Boolean
                else int(formula)
                if formula.is_Integer
                else float(formula)
            )
        region = self._tree.region_of[self.user]
        for node, axis in self._givers.get(formula, ()):
            if self._tree.is_visible(node, region) and self._places[node] < self._places[self.user]:
                if axis is None:
                    return node
                return self._call(
                    aten.sym_size.int, node, axis, example=node.meta["val"].shape[axis]
                )
        function = SYMPY_OPERATORS.get(type(formula).__name__)
        operands = list(map(self._formula, formula.args))
        if function is None or any(x is None for x in operands):
            return None
        apply = functools.partial(self._apply, function)
        return apply(*operands) if len(operands) == 1 else functools.reduce(apply, operands)

    def _apply(self, function: Any, *operands: Any) -> Node:
        examples = (x.meta["val"] if isinstance(x, Node) else x for x in operands)
        return self._call(function, *operands, example=function(*examples))

    def _call(self, function: Any, *arguments: Any, example: Any) -> Node:
        node = self._graph.call_function(function, arguments)
        node.meta = dict(self.user.meta)
        return self._added(node, example)

    def _added(self, node: Node, example: Any) -> Node:
        node.meta["val"] = example
        self._tree.region_of[node] = self._tree.region_of[self.user]
        return node
