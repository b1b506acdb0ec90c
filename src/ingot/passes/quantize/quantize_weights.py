"""Stores the weights of layers in bfloat16 or int8, if the Program asks for that."""

import fnmatch
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from ingot.errors import IngotError, did_you_mean
from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import HALVES, Array, DType, convert
from ingot.ir.graph import Node, Op, Value, Weight
from ingot.ir.hot import PANEL, Conv, Matmul, Window
from ingot.ir.hot.quantized import BIAS, Quantized, in_words, to_int8, word_index
from ingot.ir.primitives import Constant, Gather
from ingot.ir.program import Program
from ingot.passes.graph.constants import contents, is_known, transposed_table, weight_beneath
from ingot.passes.graph.rewrite import rewrite

_LAYERS = re.compile(r"aten\.(linear|addmm|_?conv|gru|lstm|rnn|mkldnn_rnn|_?embedding)")
"""These operators' constants count as weights even if they are not parameters. Another product's
constant may be exact arithmetic, such as a Fourier basis."""
_LEAST_DEPTH = 16
_LEAST_CHANNELS = 32
"""With fewer input or output channels, quantizing the input costs more than it saves."""
_LEAST_CHANNELS_OVER_WINOGRAD = 256
_SMALLEST_TABLE = 1 << 14


def quantize_weights(program: Program) -> Program:
    kept = _kept_weights(program)
    if program.precision.dtype is DType.float32:
        return program
    quantizer = _Quantizer(program.precision.dtype, kept)
    for rule in (quantizer.product, quantizer.lookup):
        program = program.transform(partial(rewrite, rule=rule))
    if not quantizer.made:
        warnings.warn(
            f"precision='{program.precision.dtype}' changes nothing: no linear, recurrent, "
            "embedding or convolution layer here is large enough and has constant weights",
            stacklevel=2,
        )
    return program


def _uses(program: Program) -> Iterator[tuple[Node, Weight]]:
    for node in (node for entry in program.entries for node in entry.graph.walk()):
        if isinstance(node.op, Matmul | Conv | Gather):
            operand = node.inputs[0 if isinstance(node.op, Gather) else 1]
            if weight := weight_beneath(operand):
                yield node, weight


def _kept_weights(program: Program) -> set[Weight]:
    """The weights that stay float32. A shared one stays for all its layers, to be stored once."""
    paths = [
        (x, weight) for node, weight in _uses(program) for x in (node.origin.module, weight.name)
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


class _Quantizer:
    def __init__(self, dtype: DType, kept: set[Weight]) -> None:
        self.made: dict[Hashable, tuple[Weight, ...]] = {}
        """Each weight's values and int8 scales. A tied weight's key is its embedding table."""
        self._dtype, self._kept = dtype, kept
        self._is_finite = cache(_is_finite)

    def _suits(self, node: Node, operand: Value) -> bool:
        weight = weight_beneath(operand) if is_known(operand) else None
        if weight is None or weight in self._kept or weight.dtype not in {DType.float32, *HALVES}:
            return False
        in_layer = bool(weight.role and _LAYERS.match(node.origin.operator))
        is_learned = weight.role == "parameter" and not isinstance(node.op, Gather)
        return (in_layer or is_learned) and self._is_finite(weight)

    def product(
        self, builder: Builder, node: Node, op: Op, inputs: Sequence[Value]
    ) -> list[Value] | None:
        if not isinstance(op, Matmul | Conv) or not self._suits(node, inputs[1]):
            return None
        left, right = inputs
        if left.dtype is not DType.float32:
            return None
        *stack, depth, columns = map(sizes.typical, right.shape)
        if set(stack) != {1} or depth < _LEAST_DEPTH:
            return None
        if isinstance(op, Conv):
            least = _LEAST_CHANNELS_OVER_WINOGRAD if op.is_three_by_three else _LEAST_CHANNELS
            if min(sizes.typical(left.shape[-1]), columns) < least:
                return None
        key = transposed_table(right) or (right.op, weight_beneath(right))
        if key not in self.made:
            self.made[key] = self._convert(
                right, contents(right).reshape(depth, columns).T, in_words
            )
        windows = op.windows if isinstance(op, Conv) else (Window(1),) * 2
        operands = map(builder.constant, self.made[key])
        return [builder.apply(Quantized(windows, columns), left, *operands)]

    def lookup(
        self, builder: Builder, node: Node, op: Op, inputs: Sequence[Value]
    ) -> list[Value] | None:
        """Quantizes an embedding table. One with tied weights reads the panels of its GEMM."""
        if not isinstance(op, Gather) or not isinstance(source := inputs[0].op, Constant):
            return None
        table, *indices = inputs
        if source.weight not in self.made:
            is_large = table.rank == 2 and sizes.typical(table.type.numel) >= _SMALLEST_TABLE
            if not is_large or not self._suits(node, table):
                return None
            self.made[source.weight] = self._convert(table, source.weight.array, np.asarray)
        values, *scales = map(builder.constant, self.made[source.weight])
        row, column = indexing.axes(table.shape)
        if values.rank > 2:
            values = builder.view(values, table.shape, word_index(row, column, values.dtype))
        found = builder.cast(builder.apply(op, values, *indices), DType.float32)
        for scale in scales:
            factors = builder.apply(op, builder.view(scale, table.shape, (row,)), *indices)
            found = builder.pointwise("mul", builder.pointwise("sub", found, BIAS), factors)
        return [builder.cast(found, table.dtype)]

    def _convert(
        self, source: Value, rows: Array, arrange: Callable[[Array], Array]
    ) -> tuple[Weight, ...]:
        weight = weight_beneath(source)
        assert weight is not None
        if self._dtype is DType.bfloat16:
            halves = convert(rows, source.dtype, DType.bfloat16)
            return (Weight(weight.name, DType.bfloat16, arrange(halves), weight.role),)
        values, scales = to_int8(convert(rows, source.dtype, DType.float32))
        return (
            Weight(weight.name, DType.uint8, arrange(values), weight.role),
            Weight(weight.name, DType.float32, np.pad(scales, (0, -len(scales) % PANEL))),
        )


def _is_finite(weight: Weight) -> bool:
    """An infinity would make its row's scale infinite."""
    return bool(np.isfinite(convert(weight.array, weight.dtype, DType.float32)).all())
