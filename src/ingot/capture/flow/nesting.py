"""Turns the marked regions of a flat, functional graph into nested graphs."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch.fx import Graph, GraphModule, Node

from ingot import torch_compat
from ingot.capture.flow import markers
from ingot.capture.flow.backward_markers import BackwardMarkers
from ingot.capture.flow.regions import Regions
from ingot.capture.flow.scoping import RegionTree, keep_values_in_scope
from ingot.errors import UnsupportedError
from ingot.lower.origins import origin_of
from ingot.lower.staged import python_branch, python_loop

aten = torch.ops.aten

_OWNERS = (markers.BRANCH, markers.LOOP)
_CHECK = aten._linalg_check_errors.default


def nest_regions(module: GraphModule, regions: Regions) -> None:
    """Rewrites the module in place."""
    _unchain_checks(module.graph)
    tree = RegionTree(module.graph)
    keep_values_in_scope(module.graph, tree, regions.facts)
    nesting = _Nesting(module, tree, {regions.facts.current(x) for x in regions.trusted})
    nesting.run()
    module.recompile()


def _unchain_checks(graph: Graph) -> None:
    """Takes the checks of `solve` and its like off the token of effects, which no region passes."""
    for node in list(graph.nodes):
        if getattr(node.target, "__name__", "") != "with_effects" or node.args[1] is not _CHECK:
            continue
        token, _, *arguments = node.args
        for user in list(node.users):  # These take the new token, and the result, which is None.
            user.replace_all_uses_with(token if user.args[1] == 0 else None)
            graph.erase_node(user)
        node.target, node.args, node.meta["val"] = _CHECK, tuple(arguments), None


def drop_unused_regions(module: GraphModule) -> None:
    """Erases what was traced only to learn from it, which would be costly to functionalize."""
    graph, bodies = module.graph, (x for x in module.children() if isinstance(x, GraphModule))
    if any(x.target is markers.ENTER for body in bodies for x in body.graph.nodes):
        return
    tree = RegionTree(graph)
    for node in reversed(graph.nodes):
        if tree.runs(node) or node.target in (markers.ENTER, markers.LEAVE):
            continue
        # The tracer names a tensor by its last write, although the region's writes are undone.
        written = torch_compat.written_arguments(node.target, node.args, node.kwargs)
        if len(written) == 1 and torch.is_tensor(node.meta.get("val")):
            node.replace_all_uses_with(written[0])
        if not node.users:
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=markers.LEAVE):
        if node.prev.target is markers.ENTER and not tree.runs(node):
            graph.erase_node(node.prev)
            graph.erase_node(node)
    module.recompile()


class _Nesting:
    def __init__(self, module: GraphModule, tree: RegionTree, trusted: set[Any]) -> None:
        self._module, self._graph, self._tree, self._trusted = module, module.graph, tree, trusted
        self._joins: defaultdict[int, list[Node]] = defaultdict(list)
        self._params: defaultdict[int, list[Node]] = defaultdict(list)
        self._backward = BackwardMarkers(module, tree)
        for node in self._graph.nodes:
            if node.target in (markers.JOIN, markers.PARAMETER):
                table = self._joins if node.target is markers.JOIN else self._params
                table[_region_named(node)].append(node)

    def run(self) -> None:
        live = self._live_nodes()
        nodes = [x for x in self._graph.nodes if x in live]
        self._require_no_leak(nodes)
        for owner in (x for x in nodes if x.target in (*_OWNERS, markers.PULLBACK)):
            if owner.target is markers.PULLBACK:
                self._backward.expand(owner, live)
                continue
            every = self._joins[_region_named(owner)]
            joins = [x for x in every if x in live]
            nest = self._branch if owner.target is markers.BRANCH else self._loop
            call = self._replace(owner, joins, live, *nest(owner, joins, live))
            self._backward.note_call(_region_named(owner), call, list(map(every.index, joins)))
        kept = set(self._members(0, live))
        dropped = [x for x in self._graph.nodes if x not in kept]
        for node in dropped:
            node.args, node.kwargs = (), {}
        for node in dropped:
            self._graph.erase_node(node)

    def _live_nodes(self) -> set[Node]:
        tree, live = self._tree, set[Node]()
        pending = [x for x in self._graph.nodes if tree.runs(x) and self._is_root(x)]
        for node in pending:
            if node not in live:
                live.add(node)
                pending += self._needs(node)
                pending += filter(None, [tree.owners.get(tree.region_of[node])])
        return live

    def _is_root(self, node: Node) -> bool:
        if node.op in ("placeholder", "output"):
            return True
        if getattr(node.target, "namespace", None) == markers.NAMESPACE:
            return False
        if node.target is aten._assert_scalar.default:
            return not self._is_evident(node.args[0])
        target: Any = node.target
        is_operator = isinstance(target, torch_compat.OpOverload)
        has_effect = is_operator and (
            torch_compat.mutates(target) or torch_compat.returns_nothing(target)
        )
        return has_effect and node.target is not aten._assert_tensor_metadata.default

    def _is_evident(self, claim: Any) -> bool:
        """Whether a claim only states the range of a truth, or of a size that staging has made."""
        if not isinstance(claim, Node) or claim.target not in (operator.ge, operator.le):
            return False
        subject, end = cast(tuple[Any, int], claim.args)
        if not isinstance(subject, Node) or (claim.target, end) not in (
            (operator.ge, 0),
            (operator.le, 1),
        ):
            return False
        is_truth = subject.target is torch.sym_ite and subject.args[1:] == (1, 0)
        return is_truth or (
            end == 0 and torch_compat.expression(subject.meta["val"]) in self._trusted
        )

    def _needs(self, node: Node) -> Iterator[Node]:
        if node.target is markers.PARAMETER:
            region = _region_named(node)
            if position := self._params[region].index(node):
                yield self._joins[region][position - 1]
        elif node.target is markers.JOIN:
            yield from (self._tree.owners[_region_named(node)], *_operands(node))
        elif node.target in (markers.PULLBACK, markers.GRADIENT):
            yield from self._backward.needs(node, self._joins)
        elif node.target in _OWNERS:
            yield from (x for x in node.args[1:] if isinstance(x, Node))
            if node.target is markers.LOOP and node.args[3]:
                yield self._joins[_region_named(node)][0]
        else:
            yield from node.all_input_nodes

    def _require_no_leak(self, nodes: Iterable[Node]) -> None:
        for node in (x for x in nodes if getattr(x.target, "namespace", "") != markers.NAMESPACE):
            for source in node.all_input_nodes:
                if not self._tree.is_visible(source, self._tree.region_of[node]):
                    raise UnsupportedError(
                        f"a branch or loop on data has an effect that Ingot cannot follow: "
                        f"{origin_of(source)}; do that before or after it"
                    )

    def _members(self, region: int, live: set[Node]) -> list[Node]:
        nodes = (x for x in self._graph.nodes if x in live and self._tree.region_of[x] == region)
        return [x for x in nodes if x.target is not markers.PARAMETER]

    def _branch(self, owner: Node, joins: Sequence[Node], live: set[Node]) -> tuple[Any, list[Any]]:
        _, *arms, condition, by_size = owner.args
        members = [self._members(arm, live) for arm in arms]  # type: ignore[arg-type]
        results = [[_operands(x)[arm] for x in joins] for arm in range(2)]
        free = _free_nodes([*members[0], *members[1]], [*results[0], *results[1]], ())
        graphs = [self._subgraph(free, *x) for x in zip(members, results, strict=True)]
        return python_branch, [condition, *graphs, free, by_size]

    def _loop(self, owner: Node, joins: Sequence[Node], live: set[Node]) -> tuple[Any, list[Any]]:
        region, (count, stops) = _region_named(owner), owner.args[2:]
        number, *carried = self._params[region]
        params = [number, *(carried[self._joins[region].index(x)] for x in joins)]
        members, results = self._members(region, live), [_operands(x)[1] for x in joins]
        free = _free_nodes(members, results, params)
        body = self._subgraph([*params, *free], members, results)
        appended = [at for at, x in enumerate(joins) if x.args[5]]
        return python_loop, [body, [_operands(x)[0] for x in joins], free, count, stops, appended]

    def _subgraph(
        self, params: Sequence[Node], members: Sequence[Node], results: Sequence[Node]
    ) -> GraphModule:
        graph, copies = Graph(), {}
        for node in params:
            copies[node] = graph.placeholder(f"{node.name}_")
            copies[node].meta["val"] = node.meta.get("val")
        for node in members:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[x] for x in results])
        return GraphModule(self._module, graph)

    def _replace(
        self, owner: Node, joins: Sequence[Node], live: set[Node], target: Any, arguments: list[Any]
    ) -> Node:
        """Puts a node that holds the regions in the place of their markers."""
        graph, added = self._graph, []
        with graph.inserting_before(owner):
            for at, body in enumerate(arguments):
                if isinstance(body, GraphModule):
                    self._module.add_module(name := f"{owner.name}_body{at}", body)
                    added.append(arguments.__setitem__(at, graph.get_attr(name)) or arguments[at])
            added.append(call := graph.call_function(target, tuple(arguments)))
            source = arguments[0] if target is python_branch else owner
            call.meta = {**source.meta, "val": [x.meta["val"] for x in joins]}
            for position, join in enumerate(joins):
                added.append(item := graph.call_function(operator.getitem, (call, position)))
                item.meta = {**call.meta, "val": join.meta["val"]}
                join.replace_all_uses_with(item)
        live.difference_update((owner, *joins))
        live.update(added)
        self._tree.region_of.update(dict.fromkeys(added, self._tree.region_of[owner]))
        return call


def _region_named(marker: Node) -> int:
    region = marker.args[1]
    assert isinstance(region, int)
    return region


def _operands(join: Node) -> Any:
    return join.args[2:4]


def _free_nodes(
    members: Sequence[Node], results: Sequence[Node], params: Sequence[Node]
) -> list[Node]:
    own = {*members, *params}
    used = (*(x for node in members for x in node.all_input_nodes), *results)
    return [x for x in dict.fromkeys(used) if x not in own]
