"""Gives each scatter memory to write over: its base, if that is no longer needed, or else a copy.

The fuser then orders all readers of the base before the scatter.
"""

from collections.abc import Mapping, Sequence

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.control import Branch, bodies_with_updates
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.primitives import COPY, Scatter, View
from ingot.ir.program import Entry, Program
from ingot.passes.graph.choose_layouts import insert_copies
from ingot.passes.graph.rewrite import rewrite


def overwrite_bases(program: Program) -> Program:
    return program.transform_entries(_copy_into_arms).transform_entries(_overwrite)


def _copy_into_arms(entry: Entry) -> Graph:
    """Has an arm work on its own copy of each outer base, which `coalesce` can then remove."""
    branches = (node.op for node in entry.graph.walk() if isinstance(node.op, Branch))
    outer_bases: dict[Node, tuple[Graph, set[Value]]] = {}
    for arm in (body for branch in branches for body in branch.bodies):
        bases = {node.inputs[0] for node in arm.nodes if isinstance(node.op, Scatter)}
        if outer := bases.difference(x for node in arm.nodes for x in node.outputs):
            outer_bases.update(dict.fromkeys(arm.nodes, (arm, outer)))
    copies: dict[tuple[Graph, Value], Value] = {}

    def rule(builder: Builder, node: Node, op: Op, old: Sequence[Value]) -> Sequence[Value] | None:
        if node not in outer_bases:
            return None
        (arm, outer), inputs = outer_bases[node], list(zip(node.inputs, old, strict=True))
        for value, new in inputs:
            if value in outer and (arm, value) not in copies:
                (copies[arm, value],) = builder.emit(COPY, new)
        return builder.emit(op, *(copies.get((arm, value), new) for value, new in inputs))

    return rewrite(entry.graph, rule) if outer_bases else entry.graph


def _overwrite(entry: Entry) -> Graph:
    if not any(isinstance(node.op, Scatter) for node in entry.graph.walk()):
        return entry.graph
    chosen = _choose(entry.graph, {} if entry.has_unbounded_size else entry.updates)
    for body, updates in bodies_with_updates(entry.graph):
        chosen |= _choose(body, updates)
    saved: dict[Value, Value] = {}

    def rule(builder: Builder, node: Node, op: Op, old: Sequence[Value]) -> Sequence[Value] | None:
        inputs = [saved.get(value, new) for value, new in zip(node.inputs, old, strict=True)]
        if node in chosen:
            base = inputs[0]
            for view in chosen[node]:
                assert view.op is not None
                saved[view] = builder.apply(COPY, builder.apply(view.op, base))
            inputs = [base, *map(saved.get, node.inputs[1:], old[1:])]
        elif isinstance(op, Scatter):
            (inputs[0],) = builder.emit(COPY, inputs[0])
        return builder.emit(op, *inputs)

    graph = rewrite(entry.graph, rule)
    # A saved view is row-major, so what is computed from it may lie in another order than before.
    return insert_copies(graph) if saved else graph


def _choose(graph: Graph, updates: Mapping[Value, Value]) -> dict[Node, list[Value]]:
    """The scatters that need no copy, each with the views of its base to save beforehand."""
    users = graph.users()
    places: dict[Node | None, int] = {node: place for place, node in enumerate(graph.nodes)}
    places[None] = len(graph.nodes)
    scatters = [node for node in graph.nodes if isinstance(node.op, Scatter)]
    chosen = {}
    for node in scatters:
        base = node.inputs[0]
        views = _needed_later(base, node, users, places)
        is_own = base.node in scatters or (base.op == COPY and base.node in places)
        if views is not None and (is_own or base in updates):
            chosen[node] = views
    # A result cannot lie in a parameter's memory, unless it is that parameter's new value.
    following = {node.inputs[0]: node for node in chosen}
    for param, new in updates.items():
        last = param
        while last in following:
            last = following[last].output
        if param in following and last is not new and last in graph.results:
            del chosen[following[param]]
    return chosen


def _needed_later(
    base: Value,
    scatter: Node,
    users: Mapping[Value, Sequence[Node | None]],
    places: Mapping[Node | None, int],
) -> list[Value] | None:
    """The views of `base` that the scatter or later nodes read; None if a full copy is better."""
    views: list[Value] = []
    others = list(users[base])
    others.remove(scatter)
    for user in others:
        if user and isinstance(user.op, View):
            if any(places[reader] >= places[scatter] for reader in users[user.output]):
                views.append(user.output)
        elif places[user] >= places[scatter]:
            return None
    size = sum(sizes.typical(view.type.numel) for view in views)
    return views if 2 * size <= sizes.typical(base.type.numel) else None
