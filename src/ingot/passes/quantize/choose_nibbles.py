"""Rounds layers to 4 bits, except the few that would lose most for the room that they save."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from ingot.ir.dtypes import Array
from ingot.ir.graph import Value
from ingot.ir.hot import Rounding
from ingot.ir.program import Program
from ingot.passes.quantize.layers import Eligibility, Layer, tables_of
from ingot.passes.quantize.quantize_weights import suits_rounding
from ingot.passes.quantize.rounding import Nibbles, compensated, to_nibbles

_GROUP = Rounding.NIBBLES_BY_64.group
_WIDER_SHARE = 1 / 16
"""So much of the weights that could have 4 bits keeps 8."""


def choose_nibbles(program: Program, eligibility: Eligibility) -> dict[Hashable, Nibbles]:
    """The weights of the layers that get 4 bits, by their keys. Tables and filters never do."""
    tables = tables_of(program)
    uses = [
        x
        for x in eligibility.layers(program)
        if suits_rounding(x) and x.weight not in tables
        if x.geometry.taps == 1 and x.geometry.depth >= _GROUP
    ]
    layers, products = {x.key: x for x in uses}, _input_products(program, uses)
    rounded, errors = {}, {}
    for key, layer in layers.items():
        rounded[key], errors[key] = _round(layer.filters()[0, 0].T, products.get(key))
    sizes = {key: x.steps.size for key, x in rounded.items()}
    room = _WIDER_SHARE * sum(sizes.values())
    for key in sorted(layers, key=lambda key: -(errors[key] ** 2) / sizes[key]):
        if is_wider := sizes[key] <= room:
            room -= rounded.pop(key).steps.size
        program.precision.report(layers[key].choice("int8" if is_wider else "int4", errors[key]))
    return rounded


def _input_products(program: Program, uses: Sequence[Layer]) -> dict[Hashable, Array]:
    """The sum of x xᵀ over each layer's inputs in the samples, where that is finite."""
    if not (calibration := program.precision.calibration):
        return {}
    outer = {node for entry in program.entries for node in entry.graph.nodes}
    inputs: defaultdict[Hashable, dict[Value, None]] = defaultdict(dict)
    for layer in (x for x in uses if x.node in outer):
        inputs[layer.key][layer.node.inputs[0]] = None
    totals: dict[Value, Array] = {}
    for value, array in calibration.observe(program, {x for each in inputs.values() for x in each}):
        rows = array.reshape(-1, array.shape[-1])
        totals[value] = totals.get(value, 0) + rows.T @ rows
    seen = {key: [totals[x] for x in values if x in totals] for key, values in inputs.items()}
    summed = {key: sum(parts[1:], parts[0]) for key, parts in seen.items() if parts}
    return {key: x for key, x in summed.items() if np.isfinite(x).all() and x.any()}


def _round(rows: Array, products: Array | None) -> tuple[Nibbles, float]:
    """Also gives the relative error of the layer's result."""
    importance = np.ones(rows.shape[1]) if products is None else products.diagonal()
    nibbles = to_nibbles(rows, _GROUP, importance)
    if products is not None:
        nibbles = compensated(rows, nibbles, products)
    lost, whole = (
        np.vdot(x if products is None else x @ products, x)
        for x in (nibbles.widened()[:, : rows.shape[1]] - rows, rows)
    )
    return nibbles, float(np.sqrt(max(lost, 0) / whole)) if whole > 0 else 0.0
