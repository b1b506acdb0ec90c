"""Chooses, from samples, which tensors become bytes, and on which grids.

A layer gets calibrated bytes if an estimate of the error that this adds to its result is small.
Otherwise it rounds its input by groups on each call, and if that loses too much as well, it stays
in float32.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ingot.ir.builder import Builder
from ingot.ir.dtypes import Array
from ingot.ir.graph import Graph, Node, Op, Value
from ingot.ir.hot import PANEL, Conv, Depthwise, Matmul
from ingot.ir.primitives import Concat, Elementwise, Pointwise, Reduce, View
from ingot.ir.program import Calibration, Program
from ingot.passes.graph.choose_convolutions import suits_planar
from ingot.passes.graph.rewrite import keep, rewrite
from ingot.passes.quantize.byte_tensors import quantized
from ingot.passes.quantize.channels import positions
from ingot.passes.quantize.estimates import (
    LARGEST_ERROR,
    SMALL_ERROR,
    Observed,
    Reader,
    choose_smoothing,
    is_usable,
)
from ingot.passes.quantize.integer_filters import suits_integers
from ingot.passes.quantize.layers import Eligibility, Layer, nodes_of, tables_of
from ingot.passes.quantize.routes import Route, route_to
from ingot.passes.quantize.statistics import Statistics

_LEAST_GAIN = 1.5
"""Rounding on each call is slower, so it must divide the error by this."""
_LONGEST_EPILOGUE = 12
_FEWEST_COLUMNS = PANEL // 4
"""With fewer, a whole panel of bytes is larger than their floats."""
_POOLING = re.compile(r"aten\.(_?adaptive_)?(avg_pool|mean)")


@dataclass
class Calibrated:
    program: Program
    """With `Quantize` and `Dequantize` before the layers in `means`."""
    means: dict[Hashable, Array] = field(default_factory=dict)
    """For each layer that takes bytes, by its key, the mean of each input channel."""
    in_float: set[Hashable] = field(default_factory=set)


def calibrate(program: Program, eligibility: Eligibility, calibration: Calibration) -> Calibrated:
    return _Calibrator(program, eligibility).run(calibration)


class _Calibrator:
    def __init__(self, program: Program, eligibility: Eligibility) -> None:
        self._program = program
        self._layers = {x.node: x for x in eligibility.layers(program)}
        self._axes: dict[Value, int] = {}
        self._routes = dict(self._find_routes())
        self._tensors: dict[Value, Observed] = {}
        self._add_sources()
        self._readers = self._find_readers()
        self._static: dict[Node, Route] = {}

    def run(self, calibration: Calibration) -> Calibrated:
        addends = self._find_addends() | self._find_pooled()
        for value, array in calibration.observe(self._program, self._tensors.keys()):
            self._tensors[value].statistics.add(array, self._axes[value])
        readers = [x for x in self._readers.values() if all(map(is_usable, x.tensors))]
        for tensor in dict.fromkeys(tensor for reader in readers for tensor in reader.tensors):
            choose_smoothing(tensor, [x for x in tensor.readers if x in readers])
        result = Calibrated(self._program)
        for reader in readers:
            self._choose_arithmetic(reader, result)
        layers = self._layers
        self._static = {k: x for k, x in self._routes.items() if layers[k].key in result.means}
        whole = {x for x in self._wholly_bytes(addends) if is_usable(self._tensors[x])}
        result.program = self._program.transform(lambda graph: self._insert(graph, whole))
        return result

    def _find_routes(self) -> Iterator[tuple[Node, Route]]:
        tables = tables_of(self._program)
        for node in (x for entry in self._program.entries for x in entry.graph.nodes):
            layer = self._layers.get(node)
            if not layer or layer.weight in tables or not suits_integers(layer.geometry):
                continue
            if self._is_too_narrow(layer):
                continue
            image = node.inputs[0]
            if isinstance(image.shape[-1], int):
                route = route_to(image, image.rank - 1)
                if all(self._axes.get(x.value, x.axis) == x.axis for x in route.walk()):
                    self._axes |= {x.value: x.axis for x in route.walk()}
                    yield node, route

    def _is_too_narrow(self, layer: Layer) -> bool:
        """Few channels are faster in float32, with pixels in the lanes, but larger."""
        node, geometry = layer.node, layer.geometry
        if not (isinstance(node.op, Conv | Depthwise) and suits_planar(node.op, node)):
            return False
        columns = geometry.groups if geometry.is_depthwise else geometry.outputs
        return not self._program.precision.saves_memory or columns < _FEWEST_COLUMNS

    def _add_sources(self) -> None:
        """Values that the same layers read share a tensor."""
        read_by: defaultdict[Value, set[Hashable]] = defaultdict(set)
        for node, route in self._routes.items():
            for at, source in enumerate(route.sources):
                read_by[source.value].add((self._layers[node].key, at))
        shared: dict[Hashable, Observed] = {}
        for value, keys in read_by.items():
            count = value.shape[self._axes[value]]
            assert isinstance(count, int)
            key = frozenset(keys), count
            self._tensors[value] = shared.setdefault(key, Observed(Statistics(count)))

    def _find_readers(self) -> dict[Hashable, Reader]:
        """Weights are stored for one grid, so all their uses must read the same tensors."""
        uses: defaultdict[Hashable, list[Reader | None]] = defaultdict(list)
        for node, layer in self._layers.items():
            route = self._routes.get(node)
            tensors = [self._tensors[x.value] for x in route.sources] if route else []
            uses[layer.key].append(Reader(layer, route, tensors) if route else None)
        readers = {}
        for key, (first, *others) in uses.items():
            if first and all(x and first.reads_like(x) for x in others):
                readers[key] = first
                for tensor in dict.fromkeys(first.tensors):
                    tensor.readers.append(first)
        return readers

    def _find_addends(self) -> dict[Value, Node]:
        """Where two convolutions are added, the earlier result waits as bytes for the later."""
        found, places = {}, {node: at for at, node in enumerate(self._routes)}
        for node in (x for entry in self._program.entries for x in entry.graph.nodes):
            if not isinstance(node.op, Pointwise) or node.op.function.name != "add":
                continue
            pairs = [(x, value) for value in node.inputs if (x := _convolution_of(value)) in places]
            if len(dict(pairs)) < 2 or any(x in self._axes for x in node.inputs):
                continue
            (_, value), (later, _) = sorted(pairs, key=lambda pair: places[pair[0]])
            if later and self._watch(value):
                found[value] = later
        return found

    def _find_pooled(self) -> dict[Value, Node]:
        """The results of convolutions that are averaged, each with its convolution."""
        found = {}
        for node in (x for entry in self._program.entries for x in entry.graph.nodes):
            if isinstance(node.op, Reduce) and _POOLING.match(node.origin.operator):
                for value in _origins(node.inputs[0]):
                    convolution = not isinstance(value.op, View) and _convolution_of(value)
                    if convolution and self._watch(value):
                        found[value] = convolution
        return found

    def _watch(self, value: Value) -> bool:
        """Adds a convolution's result that no layer reads."""
        if value in self._axes or (axis := _channel_axis(value)) is None:
            return False
        count = value.shape[axis]
        assert isinstance(count, int)
        self._axes[value], self._tensors[value] = axis, Observed(Statistics(count))
        return True

    def _choose_arithmetic(self, reader: Reader, result: Calibrated) -> None:
        layer, report = reader.layer, self._program.precision.report
        static = reader.static_error()
        # A convolution's noise averages out over pixels, and its neighbours would need float32.
        tolerated = SMALL_ERROR if isinstance(layer.node.op, Matmul) else LARGEST_ERROR
        dynamic = reader.dynamic_error() if static > tolerated else np.inf
        if static <= min(LARGEST_ERROR, _LEAST_GAIN * dynamic):
            result.means[layer.key] = reader.by_channel("mean")
            report(layer.choice("int8, calibrated", static))
        elif dynamic <= LARGEST_ERROR:
            report(layer.choice("int8, scaled on each call", dynamic))
        else:
            result.in_float.add(layer.key)
            report(layer.choice("float32", min(static, dynamic)))

    def _wholly_bytes(self, addends: Mapping[Value, Node]) -> set[Value]:
        """The tensors that all their users read as bytes, so that no float32 is ever stored.

        They are those of convolutional networks. The residual stream of a transformer stays exact.
        """
        sources = {x.value for route in self._static.values() for x in route.sources}
        sources |= {value for value, later in addends.items() if later in self._static}
        results = [x for entry in self._program.entries for x in entry.graph.results]
        exact = [
            x.inputs[0]
            for x in nodes_of(self._program)
            if isinstance(x.op, Matmul | Conv | Depthwise) and x not in self._static
        ]
        moved_from = {x for value in (*results, *exact) for x in _origins(value)}
        return {x for x in sources - moved_from if _convolution_of(x) in self._static}

    def _insert(self, graph: Graph, whole: set[Value]) -> Graph:
        routes = {x.value: x for route in self._static.values() for x in route.walk()}
        rounded: dict[Value, Value] = {}

        def through_bytes(builder: Builder, old: Value, new: Value) -> Value:
            if old not in rounded:
                grid = self._tensors[old].statistics.grid(
                    self._axes[old], self._tensors[old].smoothing
                )
                rounded[old] = quantized(builder, new, grid).dequantized(builder)
            return rounded[old]

        def rule(builder: Builder, node: Node, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
            if node in self._static:
                return keep(
                    builder, op, [through_bytes(builder, node.inputs[0], inputs[0]), inputs[1]]
                )
            outputs = keep(builder, op, inputs)
            for old in node.outputs:
                if old in routes and routes[old].operands:
                    moved = {x.value for x in routes[old].operands}
                    pairs = zip(node.inputs, inputs, strict=True)
                    operands = [
                        through_bytes(builder, x, new) if x in moved else new for x, new in pairs
                    ]
                    (rounded[old],) = keep(builder, op, operands)
                elif old in whole:
                    return [through_bytes(builder, old, outputs[0])]
            return outputs

        return rewrite(graph, rule)


def _origins(value: Value) -> Iterator[Value]:
    """The value, and all that its elements are only moved from."""
    yield value
    if isinstance(value.op, View | Concat):
        for operand in value.operands:
            yield from _origins(operand)


def _convolution_of(value: Value) -> Node | None:
    """The nearest convolution in whose epilogue the value could be computed."""
    frontier = [value]
    for _ in range(_LONGEST_EPILOGUE):
        for each in frontier:
            if isinstance(each.op, Conv | Depthwise):
                return each.node
        open_values = (x for x in frontier if isinstance(x.op, Elementwise | View))
        frontier = list(dict.fromkeys(x for each in open_values for x in each.operands))
    return None


def _channel_axis(value: Value) -> int | None:
    """Where the columns of its convolution lie in a value."""
    if isinstance(value.op, Conv | Depthwise):
        return value.rank - 1
    for operand in value.operands if isinstance(value.op, Elementwise | View) else ():
        if _convolution_of(operand) and (axis := _channel_axis(operand)) is not None:
            found = (
                positions(value.op.index[axis], value.shape) if isinstance(value.op, View) else None
            )
            return axis if isinstance(value.op, Elementwise) else found and found.axis
    return None
