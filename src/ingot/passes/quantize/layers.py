"""The layers that a lower precision can apply to: products by a matrix that is known."""

import fnmatch
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ingot.errors import IngotError, did_you_mean
from ingot.ir.dtypes import HALVES, Array, DType, convert
from ingot.ir.graph import Node, Op, Value, Weight
from ingot.ir.hot import Conv, Depthwise, Matmul, Window, tap_count
from ingot.ir.primitives import Gather
from ingot.ir.program import LayerChoice, Program
from ingot.passes.graph.constants import contents, is_known, transposed_table, weight_beneath

_LAYERS = re.compile(r"aten\.(linear|addmm|_?conv|gru|lstm|rnn|mkldnn_rnn|_?embedding)")
"""These operators' constants count as weights even if they are not parameters. Another product's
constant may be exact arithmetic, such as a Fourier basis."""


@dataclass(frozen=True)
class Geometry:
    """A product as a convolution, in which a depthwise one has a group for each channel."""

    windows: tuple[Window, ...]
    groups: int
    inputs: int
    outputs: int
    """Both count the channels of one group."""
    is_depthwise: bool = False

    @property
    def taps(self) -> int:
        return tap_count(self.windows)

    @property
    def depth(self) -> int:
        return self.taps * self.inputs

    def by_tap(self, filters: Array) -> Array:
        """Reshapes what is like the product's second operand to [groups, taps, inputs, outputs]."""
        ordered = filters.T if self.is_depthwise else filters
        return ordered.reshape(self.groups, self.taps, self.inputs, self.outputs)

    def by_channel(self, vector: Array) -> Array:
        """Reshapes a number for each input channel, to broadcast against `by_tap`."""
        every = np.broadcast_to(vector, self.groups * self.inputs)
        return every.reshape(self.groups, 1, self.inputs, 1)


def geometry_of(op: Op, right: Value) -> Geometry | None:
    """None unless it is a product by one matrix or filter of a static shape."""
    shape = [size for size in right.shape if isinstance(size, int) and size > 0]
    if len(shape) < right.rank:
        return None
    if isinstance(op, Matmul) and shape[:2] == [1, 1]:
        return Geometry((Window(1),) * 2, 1, shape[2], shape[3])
    if isinstance(op, Conv):
        return Geometry(op.windows, shape[0], shape[1] // tap_count(op.windows), shape[2])
    if isinstance(op, Depthwise) and op.group == 1:
        return Geometry(op.windows, shape[1], 1, 1, is_depthwise=True)
    return None


@dataclass(frozen=True)
class Layer:
    node: Node
    geometry: Geometry

    @property
    def key(self) -> Hashable:
        """The same for all layers that can share their stored weights, also across passes."""
        right = self.node.inputs[1]
        return transposed_table(right) or (right.op, weight_beneath(right))

    @property
    def weight(self) -> Weight:
        found = weight_beneath(self.node.inputs[1])
        assert found is not None
        return found

    def filters(self) -> Array:
        """In float32, as `Geometry.by_tap` has them."""
        right = self.node.inputs[1]
        return self.geometry.by_tap(convert(contents(right), right.dtype, DType.float32))

    def choice(self, arithmetic: str, error: float) -> LayerChoice:
        origin = self.node.origin
        return LayerChoice(origin.module or origin.line, origin.operator, arithmetic, error)


class Eligibility:
    """Tells which of a Program's weights its precision applies to."""

    def __init__(self, program: Program) -> None:
        self._kept = _kept_weights(program)
        self._is_finite = cache(_is_finite)

    def allows(self, node: Node, operand: Value) -> bool:
        weight = weight_beneath(operand) if is_known(operand) else None
        if weight is None or weight in self._kept or weight.dtype not in {DType.float32, *HALVES}:
            return False
        in_layer = bool(weight.role and _LAYERS.match(node.origin.operator))
        is_learned = weight.role == "parameter" and not isinstance(node.op, Gather)
        return (in_layer or is_learned) and self._is_finite(weight)

    def layer(self, node: Node) -> Layer | None:
        if not isinstance(node.op, Matmul | Conv | Depthwise):
            return None
        left, right = node.inputs
        geometry = left.dtype is DType.float32 and geometry_of(node.op, right)
        return Layer(node, geometry) if geometry and self.allows(node, right) else None

    def layers(self, program: Program) -> Iterator[Layer]:
        return filter(None, map(self.layer, nodes_of(program)))


def nodes_of(program: Program) -> Iterator[Node]:
    return (node for entry in program.entries for node in entry.graph.walk())


def tables_of(program: Program) -> set[Weight]:
    """The weights that indices look up."""
    gathers = (node for node in nodes_of(program) if isinstance(node.op, Gather))
    return {weight for node in gathers if (weight := weight_beneath(node.inputs[0]))}


def _kept_weights(program: Program) -> set[Weight]:
    """The weights that stay float32. A shared one stays for all its layers, to be stored once."""
    paths = [
        (path, weight)
        for node in (nodes_of(program) if program.precision.kept else ())
        if isinstance(node.op, Matmul | Conv | Depthwise | Gather)
        if (weight := weight_beneath(node.inputs[0 if isinstance(node.op, Gather) else 1]))
        for path in (node.origin.module, weight.name)
    ]
    kept: set[Weight] = set()
    for pattern in program.precision.kept:
        forms = (pattern, f"{pattern}.*")
        found = {w for path, w in paths if any(fnmatch.fnmatchcase(path, x) for x in forms)}
        if not found:
            raise IngotError(
                f"keep_float32 names '{pattern}', which is no layer with a matrix of weights"
                + did_you_mean(pattern, (path for path, _ in paths), cutoff=0.4)
            )
        kept |= found
    return kept


def _is_finite(weight: Weight) -> bool:
    """An infinity would make its row's scale infinite."""
    return bool(np.isfinite(convert(weight.array, weight.dtype, DType.float32)).all())
