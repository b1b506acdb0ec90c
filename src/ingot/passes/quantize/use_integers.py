"""Moves each layer whose input is dequantized bytes to an integer kernel.

One walk follows two kinds of values. Dequantized bytes stay bytes through views, joins and
maxima. A kernel's result takes in the biases, norms, residuals and clamps after it, up to the
`Quantize` that makes it bytes again. Each step emits its whole result, and dead code elimination
keeps the last.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import Array, DType
from ingot.ir.graph import Graph, Node, Op, Value, Weight
from ingot.ir.hot import PANEL, Conv, Depthwise, Matmul
from ingot.ir.primitives import Bitcast, Pointwise, View
from ingot.ir.program import Program
from ingot.ir.quantization import Dequantize, Quantize
from ingot.passes.graph.rewrite import keep, rewrite
from ingot.passes.quantize import integer_filters
from ingot.passes.quantize.byte_tensors import SIGNED_OFFSET, ByteTensor, Grid, on_bytes
from ingot.passes.quantize.integer_filters import in_kernel_order
from ingot.passes.quantize.layers import Geometry, Layer, geometry_of
from ingot.passes.quantize.rescaling import Rescaling
from ingot.passes.quantize.rounding import to_bytes
from ingot.passes.quantize.stored_weights import StoredWeights, stored_weights

_COMMUTATIVE = ("add", "mul", "max", "min")


def use_integers(program: Program, means: Mapping[Hashable, Array]) -> Program:
    """`means` has the layers whose float weights to round, with the mean of each input channel."""
    filters: dict[Hashable, _Filter | None] = {}
    return program.transform(lambda graph: rewrite(graph, _Walk(graph, means, filters).rule))


@dataclass(frozen=True)
class _Filter:
    """A layer's weights for one grid of inputs. Its result is `sums * scales + biases`."""

    words: Weight
    totals: Weight
    is_full: bool
    scales: Array
    biases: Array


class _Walk:
    def __init__(
        self, graph: Graph, means: Mapping[Hashable, Array], filters: dict[Hashable, _Filter | None]
    ) -> None:
        self._means, self._filters = means, filters
        bodies = (body for node in graph.walk() for body in node.op.bodies)
        self._users = {k: x for each in (*bodies, graph) for k, x in each.users().items()}
        self._bytes: dict[Value, ByteTensor] = {}
        self._results: dict[Value, Rescaling] = {}
        self._unsigned: dict[Value, Value] = {}
        """For a new tensor of signed bytes, the same plus 128."""

    def rule(
        self, builder: Builder, node: Node, op: Op, inputs: Sequence[Value]
    ) -> Sequence[Value] | None:
        if isinstance(op, Quantize):
            return self._quantize(builder, node, op, inputs)
        found = [self._bytes.get(x) for x in inputs]
        result = self._product(builder, node, op, inputs) or self._extend(builder, node, op, inputs)
        if result:
            self._results[value := result.as_reals(builder)] = result
        elif isinstance(op, Dequantize) and (grid := Grid.of(inputs, inputs[0].dtype)):
            (value,) = keep(builder, op, inputs)
            self._bytes[value] = ByteTensor(self._as_unsigned(builder, inputs[0]), grid)
        elif any(found) and (moved := on_bytes(builder, op, inputs, found)):
            stays = moved.is_floored or isinstance(op, View)
            value = keep(builder, op, inputs)[0] if stays else moved.dequantized(builder)
            self._bytes[value] = moved
        else:
            return None
        return [value]

    def _as_unsigned(self, builder: Builder, steps: Value) -> Value:
        if steps.dtype is DType.uint8:
            return steps
        return self._unsigned.get(steps) or _offset(builder, steps, DType.uint8)

    def _open_result(self, node: Node, at: int, inputs: Sequence[Value]) -> Rescaling | None:
        """A kernel's result that only this node uses."""
        is_private = self._users.get(node.inputs[at]) == [node]
        return self._results.get(inputs[at]) if is_private else None

    def _quantize(
        self, builder: Builder, node: Node, op: Quantize, inputs: Sequence[Value]
    ) -> list[Value] | None:
        if not (factors := Grid.of(inputs, op.dtype)):
            return None
        offset = SIGNED_OFFSET if op.dtype is DType.int8 else 0
        low, high = op.low + offset, op.high + offset
        result, source = self._open_result(node, 0, inputs), self._bytes.get(inputs[0])
        steps = result.as_bytes(builder, factors, low, high) if result else None
        if source and _is_unchanged(source, factors):
            steps = _clamped(builder, source.steps, low, high)
        if steps is None:
            zeros = factors.zero_points(builder, node.output.shape)
            steps = builder.apply(Quantize(DType.uint8, low, high), *inputs[:2], zeros)
        if not offset:
            return [steps]
        self._unsigned[signed := _offset(builder, steps, DType.int8)] = steps
        return [signed]

    def _extend(
        self, builder: Builder, node: Node, op: Op, inputs: Sequence[Value]
    ) -> Rescaling | None:
        commutes = isinstance(op, Pointwise) and op.function.name in _COMMUTATIVE
        for at in range(min(len(inputs), 2 if commutes else 1)):
            if result := self._open_result(node, at, inputs):
                others = [*inputs[:at], *inputs[at + 1 :]]
                addend = self._bytes.get(others[0]) if others else None
                if extended := result.then(builder, op, others, addend):
                    return extended
        return None

    def _product(
        self, builder: Builder, node: Node, op: Op, inputs: Sequence[Value]
    ) -> Rescaling | None:
        if not isinstance(op, Matmul | Conv | Depthwise) or not (
            image := self._bytes.get(inputs[0])
        ):
            return None
        geometry, grid = geometry_of(op, inputs[1]), image.grid
        is_by_channel = grid.axis in (None, inputs[0].rank - 1) and not image.is_floored
        if not (geometry and is_by_channel and integer_filters.suits_integers(geometry)):
            return None
        layer, stored = Layer(node, geometry), stored_weights(inputs[1])
        if not stored and layer.key not in self._means:
            return None
        key = (stored or layer).key, geometry.windows[-1].taps, grid
        if key not in self._filters:
            made = _exact(stored, geometry, grid) if stored else self._rounded(layer, grid)
            self._filters[key] = made
        if not (filters := self._filters[key]):
            return None
        kernel = integer_filters.kernel_input(builder, geometry, image, filters.is_full)
        words, totals = builder.constant(filters.words), builder.constant(filters.totals)
        whole = View(node.output.shape, indexing.axes(node.output.shape))
        return Rescaling(kernel, words, totals, node.origin, filters.scales, filters.biases, whole)

    def _rounded(self, layer: Layer, grid: Grid) -> _Filter:
        """The inputs' scales go into the weights, and the mean error of rounding into the bias."""
        geometry = layer.geometry
        exact = in_kernel_order(geometry, layer.filters() * geometry.by_channel(grid.scales))
        rows, scales = to_bytes(exact, fits_pairs=True)
        means = in_kernel_order(geometry, geometry.by_channel(self._means[layer.key] / grid.scales))
        missed = np.einsum("ij,ij->i", exact - rows * scales[:, None], means)
        filters = _filter(geometry, rows, scales, grid, layer.weight)
        return replace(filters, biases=filters.biases + missed)


def _exact(stored: StoredWeights, geometry: Geometry, grid: Grid) -> _Filter | None:
    """None unless all the terms of a sum share a scale, and the weights are int8 about zero."""
    steps, scales, zeros, middles = map(geometry.by_tap, stored.arrays())
    centred, both = steps - zeros, scales * geometry.by_channel(grid.scales)
    if (
        middles.any()
        or (both != both[:, :1, :1]).any()
        or (centred != np.rint(centred).clip(-128, 127)).any()
    ):
        return None
    rows = in_kernel_order(geometry, centred.astype(np.int8))
    return _filter(geometry, rows, both[:, 0, 0].reshape(-1), grid, stored.weight)


def _filter(geometry: Geometry, rows: Array, scales: Array, grid: Grid, like: Weight) -> _Filter:
    zeros = in_kernel_order(geometry, geometry.by_channel(grid.zeros.astype(np.uint8)))
    spare = -(len(rows) if geometry.is_depthwise else geometry.outputs) % PANEL
    offsets = np.einsum("ij,ij->i", rows, zeros, dtype=np.int64)
    return _Filter(
        Weight(like.name, DType.int8, integer_filters.packed_filter(geometry, rows), like.role),
        Weight(like.name, DType.int32, np.pad(rows.sum(1, dtype=np.int32), (0, spare))),
        integer_filters.is_full_range(rows),
        scales.astype(np.float64),
        -offsets * scales.astype(np.float64),
    )


def _is_unchanged(source: ByteTensor, factors: Grid) -> bool:
    """Whether quantizing again gives the same bytes."""
    grid = source.grid
    is_alike = not source.is_floored and replace(factors, scales=grid.scales) == grid
    return is_alike and np.allclose(grid.scales * factors.scales, 1, rtol=1e-6, atol=0)


def _clamped(builder: Builder, steps: Value, low: int, high: int) -> Value:
    steps = builder.pointwise("max", steps, low) if low > 0 else steps
    return builder.pointwise("min", steps, high) if high < 2 * SIGNED_OFFSET - 1 else steps


def _offset(builder: Builder, steps: Value, dtype: DType) -> Value:
    """Turns unsigned bytes into signed ones that are 128 less, or back."""
    return builder.pointwise("xor", builder.apply(Bitcast(dtype), steps), SIGNED_OFFSET)
