"""Folds a constant scale for each channel, as batch norm leaves it, into the filter before it.

`(conv(x, w) + bias) * scale + shift` becomes `conv(x, w * scale) + (bias * scale + shift)`. This
pass only rearranges; constant folding does the arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.hot import Conv, Depthwise
from ingot.ir.layout import beneath
from ingot.ir.primitives import Full, Pointwise, View
from ingot.ir.program import Program
from ingot.passes.graph.constants import is_known
from ingot.passes.graph.repeats import varying_axes
from ingot.passes.graph.rewrite import rewrite


@dataclass(frozen=True)
class _Affine:
    """A convolution times `scale`, plus `shift`. Both are vectors over its channels."""

    conv: Node
    scale: Value | None = None
    shift: Value | None = None
    view: View | None = None
    """The view through which the chain reads the result, if there is one."""


def fold_batch_norm(program: Program) -> Program:
    return program.transform(_fold)


def _fold(graph: Graph) -> Graph:
    users = graph.users()
    open_chains: dict[Value, _Affine] = {}

    def extend(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
        if isinstance(op, Conv | Depthwise):
            result = builder.apply(op, *inputs)
            if result.node and is_known(inputs[1]) and inputs[1].dtype in FLOATS:
                open_chains[node.output] = _Affine(result.node)
            return [result]
        chained = [x for x in node.inputs if x in open_chains and users[x] == [node]]
        if not chained:
            return None
        chain = open_chains[chained[0]]
        if isinstance(op, View) and chain.view is None:
            open_chains[node.output] = _Affine(chain.conv, chain.scale, chain.shift, op)
        elif isinstance(op, Pointwise) and op.function.name in ("add", "mul"):
            other = inputs[1 - node.inputs.index(chained[0])]
            if (vector := _per_channel(builder, other, chain)) is not None:
                chain = open_chains[node.output] = _absorb(builder, chain, op, vector)
                return [_build(builder, chain)] if chain.scale else None
        return None

    return rewrite(graph, extend)


def _per_channel(builder: Builder, value: Value, chain: _Affine) -> Value | None:
    """`value` as a vector over the channels, if it is constant and varies only along them."""
    channels = chain.conv.output.shape[-1]
    counters = indexing.axes(value.shape)
    channel = (chain.view.index if chain.view else counters)[-1]
    if not is_known(beneath(value)[0]) or isinstance(value.op, Full) or channel not in counters:
        return None
    axis = counters.index(channel)
    if value.shape[axis] != channels or not varying_axes(value) <= {axis}:
        return None
    (position,) = indexing.axes((channels,))
    index = tuple(position if other == axis else 0 for other in range(value.rank))
    vector = builder.view(value, (channels,), index)
    return vector if is_known(vector) else None


def _absorb(builder: Builder, chain: _Affine, op: Pointwise, vector: Value) -> _Affine:
    def combined(old: Value | None) -> Value:
        return builder.apply(op, old, vector) if old else vector

    if op.function.name == "add":
        return _Affine(chain.conv, chain.scale, combined(chain.shift), chain.view)
    shift = chain.shift and combined(chain.shift)
    return _Affine(chain.conv, combined(chain.scale), shift, chain.view)


def _build(builder: Builder, chain: _Affine) -> Value:
    assert chain.scale is not None
    image, filters = chain.conv.inputs
    scale = chain.scale
    if isinstance(chain.conv.op, Conv):
        scale = builder.reshape(scale, (filters.shape[0], 1, filters.shape[2]))
    filters = builder.pointwise("mul", filters, scale)
    origin, builder.origin = builder.origin, chain.conv.origin
    result = builder.apply(chain.conv.op, image, filters)
    builder.origin = origin
    if chain.shift:
        result = builder.pointwise("add", result, chain.shift)
    return builder.apply(chain.view, result) if chain.view else result
