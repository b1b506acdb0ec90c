"""Joins the rounded products of one input, as for queries, keys and values, into a wider one.

The input is then rounded once, and threads meet once. No result changes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import Array
from ingot.ir.graph import Graph, Node, Op, Value, Weight
from ingot.ir.hot import PANEL, Quantized
from ingot.ir.layout import beneath
from ingot.ir.primitives import Constant, Elementwise, Pointwise, View
from ingot.ir.program import Program
from ingot.passes.graph.rewrite import rewrite
from ingot.passes.quantize.layers import nodes_of

_Users: TypeAlias = Mapping[Value, Sequence[Node | None]]


@dataclass(frozen=True)
class _Member:
    """A product whose only epilogue, if it has one, adds a bias."""

    node: Node
    op: Quantized
    weights: tuple[Weight, ...]
    addition: Node | None
    bias: Weight | None


_Group: TypeAlias = tuple[_Member, ...]


def join_products(program: Program) -> Program:
    bodies = [body for node in nodes_of(program) for body in node.op.bodies]
    graphs = [entry.graph for entry in program.entries] + bodies
    groups = _without_copies(program, [group for x in graphs for group in _groups(x)])
    return program.transform(partial(rewrite, rule=_Joiner(groups))) if groups else program


def _groups(graph: Graph) -> Iterator[_Group]:
    users = graph.users()
    siblings: defaultdict[Hashable, list[_Member]] = defaultdict(list)
    for node in graph.nodes:
        if member := _member(node, users):
            siblings[node.inputs[0], member.op.windows, member.op.rounding].append(member)
    return (tuple(members) for members in siblings.values() if len(members) > 1)


def _member(node: Node, users: _Users) -> _Member | None:
    if not isinstance(op := node.op, Quantized) or op.columns % PANEL:
        return None
    weights = tuple(x.op.weight for x in node.inputs[1:] if isinstance(x.op, Constant))
    reader, read = _only_reader(node.output, users)
    bias = _bias(reader, read, node.output) if reader else None
    after = _only_reader(reader.output, users)[0] if reader and bias else reader
    if len(weights) < len(node.inputs) - 1 or (after and isinstance(after.op, Elementwise)):
        return None
    return _Member(node, op, weights, reader if bias else None, bias)


def _only_reader(value: Value, users: _Users) -> tuple[Node | None, Value]:
    """Looks past a view. Returns the reader, if there is just one, and what it reads."""
    reader = users[value][0] if len(users[value]) == 1 else None
    if reader and isinstance(reader.op, View):
        return _only_reader(reader.output, users)
    return reader, value


def _bias(node: Node, read: Value, product: Value) -> Weight | None:
    """The weight whose elements `node` adds to the columns of the product, if it does."""
    if not isinstance(node.op, Pointwise) or node.op.function.name != "add":
        return None
    vector, index = beneath(node.inputs[1 - node.inputs.index(read)])
    column = read.op.index[-1] if isinstance(read.op, View) else indexing.axes(read.shape)[-1]
    fits = vector.shape == product.shape[-1:] and index == (column,)
    return vector.op.weight if fits and isinstance(vector.op, Constant) else None


def _weights_of(group: _Group) -> Hashable:
    return tuple((member.weights, member.bias) for member in group)


def _without_copies(program: Program, groups: Sequence[_Group]) -> list[_Group]:
    """Leaves out the groups with a weight that is also used in another way."""
    joined = {member.node: _weights_of(group) for group in groups for member in group}
    uses: defaultdict[Weight, set[Hashable]] = defaultdict(set)
    for node in nodes_of(program):
        for value in node.inputs:
            if isinstance(value.op, Constant):
                uses[value.op.weight].add(joined.get(node))
    return [x for x in groups if all(len(uses[member.weights[0]]) == 1 for member in x)]


class _Joiner:
    def __init__(self, groups: Sequence[_Group]) -> None:
        self._groups = {member.node: group for group in groups for member in group}
        self._additions = {x.addition for group in groups for x in group if x.addition}
        self._made: dict[Hashable, tuple[list[Weight], Weight | None]] = {}
        self._results: dict[Node, Value] = {}

    def __call__(
        self, builder: Builder, node: Node, op: Op, inputs: Sequence[Value]
    ) -> list[Value] | None:
        if node in self._additions:
            return [x for x in inputs if not isinstance(beneath(x)[0].op, Constant)]
        if (group := self._groups.get(node)) is None:
            return None
        at = [member.node for member in group].index(node)
        if at == 0:
            self._results[node] = self._joined(builder, group, inputs[0])
        joined, widths = self._results[group[0].node], [member.op.columns for member in group]
        return [builder.slice(joined, joined.rank - 1, sum(widths[:at]), widths[at])]

    def _joined(self, builder: Builder, group: _Group, source: Value) -> Value:
        if (key := _weights_of(group)) not in self._made:
            self._made[key] = _joined_weights(group)
        weights, bias = self._made[key]
        wide = replace(group[0].op, columns=sum(member.op.columns for member in group))
        product = builder.apply(wide, source, *map(builder.constant, weights))
        return builder.pointwise("add", product, builder.constant(bias)) if bias else product


def _joined_weights(group: _Group) -> tuple[list[Weight], Weight | None]:
    def bias_of(member: _Member) -> Array:
        """Adding -0 changes no number."""
        return member.bias.array if member.bias else np.full(member.op.columns, -0.0, np.float32)

    operands = zip(*(member.weights for member in group), strict=True)
    weights = [replace(x[0], array=np.concatenate([each.array for each in x])) for x in operands]
    like = next((member.bias for member in group if member.bias), None)
    return weights, like and replace(like, array=np.concatenate([bias_of(x) for x in group]))
