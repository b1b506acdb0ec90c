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
from ingot.ir.hot import Conv, Depthwise, Matmul
from ingot.ir.primitives import Concat, Elementwise, Pointwise, Reduce, View
from ingot.ir.program import Calibration, Program
from ingot.passes.graph.choose_convolutions import suits_planar
from ingot.passes.graph.rewrite import keep, rewrite
from ingot.passes.quantize.byte_tensors import Grid, quantized
from ingot.passes.quantize.channels import positions
from ingot.passes.quantize.integer_filters import in_kernel_order, suits_integers
from ingot.passes.quantize.layers import Eligibility, Layer, tables_of
from ingot.passes.quantize.quantize_weights import suits_rounding
from ingot.passes.quantize.rounding import LARGEST_BYTE
from ingot.passes.quantize.routes import Route, route_to
from ingot.passes.quantize.statistics import Smoothing, Statistics

_SMOOTHINGS = tuple(map(Smoothing, (0, 0.3, 0.6, 1)))
"""Each is more likely to clip an input that the samples lack, which no estimate shows."""
_LAST_SMOOTHINGS = (Smoothing(0.5, shared=0), Smoothing(1, shared=0))
"""These would clip sparse features, so they are only for a layer that would stay in float32."""
_LEAST_SMOOTHING_GAIN = 1.1
_SMALL_ERROR = 0.035
"""Relative to a layer's result. Up to this, sparse features get no more smoothing, and a linear
layer does not round on each call instead."""
_LARGEST_ERROR = 0.08
_LEAST_GAIN = 1.5
"""Rounding on each call is slower, so it must divide the error by this."""
_LONGEST_EPILOGUE = 12
_POOLING = re.compile(r"aten\.(_?adaptive_)?(avg_pool|mean)")


@dataclass
class Calibrated:
    program: Program
    """With `Quantize` and `Dequantize` before the layers in `means`."""
    means: dict[Hashable, Array] = field(default_factory=dict)
    """For each layer that takes bytes, by its key, the mean of each input channel."""
    in_float: set[Hashable] = field(default_factory=set)


@dataclass(eq=False)
class _Tensor:
    """What may become bytes. The entry points that share layers each have a value for it."""

    statistics: Statistics
    readers: list["_Reader"] = field(default_factory=list)
    smoothing: Smoothing = _SMOOTHINGS[0]

    @property
    def grid(self) -> Grid:
        return self.statistics.grid(0, self.smoothing)


class _Reader:
    """A layer that could take bytes, and estimates of what it would lose."""

    def __init__(self, layer: Layer, route: Route, tensors: Sequence[_Tensor]) -> None:
        self.layer, self.tensors, self._route = layer, tensors, route

    def by_channel(self, name: str) -> Array:
        return self._route.gather(getattr(x.statistics, name) for x in self.tensors)

    def static_error(self) -> float:
        steps = self._route.gather(x.grid.scales for x in self.tensors)
        noise = self.by_channel("density") * steps.astype(np.float64) ** 2 / 12
        return self._error(noise, steps, fits_pairs=True)

    def has_alternative(self, static_error: float) -> bool:
        return min(static_error, self.dynamic_error()) <= _LARGEST_ERROR

    def dynamic_error(self) -> float:
        if not suits_rounding(self.layer):
            return np.inf
        noise = self.by_channel("dynamic_noise")
        return self._error(noise, np.ones(len(noise), np.float32), fits_pairs=False)

    def _error(self, noise: Array, factors: Array, fits_pairs: bool) -> float:
        """Takes the channels to be independent. `factors` are folded into the weights."""
        geometry, filters = self.layer.geometry, self.layer.filters()
        gains = np.einsum("gtio,gtio->gi", filters, filters).reshape(-1)
        variance = self.by_channel("variance")
        rows = in_kernel_order(geometry, filters * geometry.by_channel(factors))
        peaks = np.abs(rows).max(1)
        if fits_pairs:
            peaks = np.maximum(peaks, np.abs(rows[:, ::2] + rows[:, 1::2]).max(1))
        steps = (peaks.astype(np.float64) / LARGEST_BYTE).reshape(geometry.groups, -1)
        met = geometry.by_channel(variance / factors.astype(np.float64) ** 2).sum((1, 2, 3))
        lost = gains @ noise + geometry.taps * met @ (steps**2 / 12).sum(1)
        return float(np.sqrt(lost / max(gains @ variance, 1e-300)))


def calibrate(program: Program, eligibility: Eligibility, calibration: Calibration) -> Calibrated:
    return _Calibrator(program, eligibility).run(calibration)


class _Calibrator:
    def __init__(self, program: Program, eligibility: Eligibility) -> None:
        self._program = program
        self._layers = {x.node: x for x in eligibility.layers(program)}
        self._axes: dict[Value, int] = {}
        self._routes = dict(self._find_routes())
        self._tensors: dict[Value, _Tensor] = {}
        self._readers = self._find_readers()
        self._static: dict[Node, Route] = {}

    def run(self, calibration: Calibration) -> Calibrated:
        addends = self._find_addends() | self._find_pooled()
        for value, array in calibration.observe(self._program, self._tensors.keys()):
            self._tensors[value].statistics.add(array, self._axes[value])
        readers = [x for x in self._readers.values() if all(map(_is_usable, x.tensors))]
        for tensor in dict.fromkeys(tensor for reader in readers for tensor in reader.tensors):
            _choose_smoothing(tensor, [x for x in tensor.readers if x in readers])
        result = Calibrated(self._program)
        for reader in readers:
            self._choose_arithmetic(reader, result)
        layers = self._layers
        self._static = {k: x for k, x in self._routes.items() if layers[k].key in result.means}
        whole = {x for x in self._wholly_bytes(addends) if _is_usable(self._tensors[x])}
        result.program = self._program.transform(lambda graph: self._insert(graph, whole))
        return result

    def _find_routes(self) -> Iterator[tuple[Node, Route]]:
        tables = tables_of(self._program)
        for node in (x for entry in self._program.entries for x in entry.graph.nodes):
            layer = self._layers.get(node)
            if not layer or layer.weight in tables or not suits_integers(layer.geometry):
                continue
            if isinstance(node.op, Conv | Depthwise) and suits_planar(node.op, node):
                continue
            image = node.inputs[0]
            if isinstance(image.shape[-1], int):
                route = route_to(image, image.rank - 1)
                if all(self._axes.get(x.value, x.axis) == x.axis for x in route.walk()):
                    self._axes |= {x.value: x.axis for x in route.walk()}
                    yield node, route

    def _find_readers(self) -> dict[Hashable, _Reader]:
        """Weights are stored for one grid, so all their uses must read the same tensors."""
        read_by: defaultdict[Value, set[Hashable]] = defaultdict(set)
        for node, route in self._routes.items():
            for at, source in enumerate(route.sources):
                read_by[source.value].add((self._layers[node].key, at))
        shared: dict[Hashable, _Tensor] = {}
        for value, keys in read_by.items():
            count = value.shape[self._axes[value]]
            assert isinstance(count, int)
            key = frozenset(keys), count
            self._tensors[value] = shared.setdefault(key, _Tensor(Statistics(count)))
        uses: defaultdict[Hashable, dict[Hashable, _Reader | None]] = defaultdict(dict)
        for node, layer in self._layers.items():
            route = self._routes.get(node)
            tensors = tuple(self._tensors[x.value] for x in route.sources) if route else ()
            order = (
                route and route.gather(np.arange(len(x.statistics.low)) for x in tensors).tobytes()
            )
            uses[layer.key].setdefault((tensors, order), route and _Reader(layer, route, tensors))
        readers = {
            key: x
            for key, (x, *others) in ((k, [*v.values()]) for k, v in uses.items())
            if x and not others
        }
        for reader in readers.values():
            for tensor in dict.fromkeys(reader.tensors):
                tensor.readers.append(reader)
        return readers

    def _find_addends(self) -> dict[Value, Node]:
        """Where two convolutions are added, the earlier result waits as bytes for the later."""
        found, places = {}, {node: at for at, node in enumerate(self._routes)}
        for node in (x for entry in self._program.entries for x in entry.graph.nodes):
            if not isinstance(node.op, Pointwise) or node.op.function.name != "add":
                continue
            pairs = [(x, value) for value in node.inputs if (x := _convolution_of(value)) in places]
            if (
                len(pairs) < 2
                or pairs[0][0] is pairs[1][0]
                or not self._axes.keys().isdisjoint(node.inputs)
            ):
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
        self._axes[value], self._tensors[value] = axis, _Tensor(Statistics(count))
        return True

    def _choose_arithmetic(self, reader: _Reader, result: Calibrated) -> None:
        layer, report = reader.layer, self._program.precision.report
        static = reader.static_error()
        # A convolution's noise averages out over pixels, and its neighbours would need float32.
        tolerated = _SMALL_ERROR if isinstance(layer.node.op, Matmul) else _LARGEST_ERROR
        dynamic = reader.dynamic_error() if static > tolerated else np.inf
        if static <= min(_LARGEST_ERROR, _LEAST_GAIN * dynamic):
            result.means[layer.key] = reader.by_channel("mean")
            report(layer.choice("int8, calibrated", static))
        elif dynamic <= _LARGEST_ERROR:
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
        products = (x for entry in self._program.entries for x in entry.graph.walk())
        exact = [
            x.inputs[0]
            for x in products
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


def _is_usable(tensor: _Tensor) -> bool:
    return tensor.statistics.rows > 0 and tensor.statistics.is_finite


def _choose_smoothing(tensor: _Tensor, readers: Sequence[_Reader]) -> None:
    """Takes the mildest, unless a stronger one gains enough."""
    best, least = _SMOOTHINGS[0], np.inf
    for smoothing in (*_SMOOTHINGS, *_LAST_SMOOTHINGS):
        if smoothing in _LAST_SMOOTHINGS and all(x.has_alternative(least) for x in readers):
            break
        tensor.smoothing = smoothing
        error = max(reader.static_error() for reader in readers)
        if error * _LEAST_SMOOTHING_GAIN < least:
            best, least = smoothing, error
        if least <= _SMALL_ERROR and tensor.statistics.is_sparse:
            break
    tensor.smoothing = best


def _origins(value: Value) -> Iterator[Value]:
    """The value, and all that its elements are only moved from."""
    yield value
    if isinstance(value.op, View | Concat):
        for operand in value.operands:
            yield from _origins(operand)


def _convolution_of(value: Value, steps: int = _LONGEST_EPILOGUE) -> Node | None:
    """The nearest convolution in whose epilogue the value could be computed."""
    frontier = [value]
    for _ in range(steps):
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
