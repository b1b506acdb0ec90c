"""Chooses what the lanes of each convolution hold: channels, or if those are too few, pixels."""

from collections.abc import Sequence
from dataclasses import replace

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS
from ingot.ir.graph import Node, Op, Value
from ingot.ir.hot import PANEL, Conv, Depthwise, Planar, Window, panel_of
from ingot.ir.program import Program
from ingot.passes.graph.rewrite import rewrite

_SHORTEST_LINE = 2 * PANEL
_FEW_INPUTS = 4
"""With up to this many channels, padding a copy is cheaper than reading borders tap by tap."""
_MOST_PLANAR_DEPTH = 1 << 12
"""The planar kernel's scratch memory grows with the terms of a sum."""


def choose_convolutions(program: Program) -> Program:
    return program.transform(lambda graph: rewrite(graph, _choose))


def _choose(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> list[Value] | None:
    if not isinstance(op, Conv | Depthwise):
        return None
    image, filters = inputs
    if suits_planar(op, node):
        planes = builder.apply(Planar(op.windows), image, _planar_filter(builder, op, filters))
        *outer, channels, width = range(planes.rank)
        return [builder.permute(planes, (*outer, width, channels))]
    if isinstance(op, Conv) and filters.shape[0] == 1 and is_cheap_to_pad(image, op.windows):
        for axis, window in enumerate(op.windows, 1):
            image = builder.pad(image, axis, window.before, window.after, 0)
        unpadded = tuple(replace(window, before=0, after=0) for window in op.windows)
        return [builder.apply(replace(op, windows=unpadded), image, filters)]
    return None


def is_cheap_to_pad(image: Value, windows: Sequence[Window]) -> bool:
    spatial = zip(image.shape[1:-1], windows, strict=True)
    is_thin = all(sizes.typical(x.before + x.after) <= sizes.typical(size) for size, x in spatial)
    return is_thin and sizes.at_most(image.shape[-1], _FEW_INPUTS)


def suits_planar(op: Conv | Depthwise, node: Node) -> bool:
    *_, width, channels = map(sizes.typical, node.output.shape)
    filters = node.inputs[1]
    fits = len(op.windows) <= 2 and filters.dtype in FLOATS
    is_shallow = sizes.at_most(filters.shape[-2], _MOST_PLANAR_DEPTH)
    is_narrow = channels < panel_of(node.output.dtype) and (isinstance(op, Conv) or op.group == 1)
    return fits and is_shallow and is_narrow and width >= _SHORTEST_LINE


def _planar_filter(builder: Builder, op: Conv | Depthwise, filters: Value) -> Value:
    if isinstance(op, Depthwise):
        filters = builder.reshape(builder.permute(filters, (1, 0)), (*filters.shape[::-1], 1))
    groups, depth, outputs = filters.shape
    taps = [window.taps for window in op.windows]
    by_tap = builder.reshape(filters, (groups, *taps, depth // sizes.product(taps), outputs))
    order = (0, by_tap.rank - 1, *range(len(taps), 0, -1), by_tap.rank - 2)
    return builder.reshape(builder.permute(by_tap, order), (groups, outputs, depth))
