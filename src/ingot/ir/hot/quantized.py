"""Products in a lower precision: how their weights are stored, and what they compute."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from ingot.ir import sizes
from ingot.ir.dtypes import Array, DType, convert, item_size, storage
from ingot.ir.graph import TensorType, require
from ingot.ir.hot.convolution import (
    ALL_TAPS,
    IMAGE,
    PIXELS,
    TAPS,
    convolved,
    image_fields,
    image_operand,
    patches,
)
from ingot.ir.hot.hot_op import FieldValue, HotOp, Window
from ingot.ir.hot.products import PANEL
from ingot.ir.hot.records import Field, KernelRecord, Option, Strided, Struct, integers
from ingot.ir.primitives import Known, Types
from ingot.ir.sizes import Shape, Size

BIAS = 128
"""An int8 weight is stored plus this, as uint8, since x86 multiplies unsigned by signed bytes."""
SCALE_GROUP = 64
"""So many inputs share a scale. With one scale for a whole row, outliers would drown the rest."""
_LARGEST = np.float32(127)


def to_int8(rows: Array) -> tuple[Array, Array]:
    """Quantizes symmetrically by rows. Gives the biased integers, and the scale of each row."""
    scales = np.maximum(rows.max(-1), -rows.min(-1)) / _LARGEST
    steps = rows / np.where(scales > 0, scales, 1)[..., None]
    np.rint(steps, out=steps)
    return (steps.clip(-127, 127, out=steps) + BIAS).astype(np.uint8), scales


def in_words(columns: Array) -> Array:
    """Turns [columns, depth] into [panels, words, PANEL, the elements in a 32-bit word]."""
    per_word, zero = 4 // columns.itemsize, BIAS if columns.dtype == np.uint8 else 0
    padding = [
        (0, -size % step) for size, step in zip(columns.shape, (PANEL, per_word), strict=True)
    ]
    words = np.ascontiguousarray(np.pad(columns, padding, constant_values=zero)).view(np.uint32)
    panels = words.reshape(-1, PANEL, words.shape[1]).swapaxes(1, 2)
    return np.ascontiguousarray(panels)[..., None].view(columns.dtype)


def word_index(column: Size, depth: Size, dtype: DType) -> tuple[Size, ...]:
    """Where `in_words` puts an element."""
    per_word = 4 // item_size(dtype)
    return column // PANEL, depth // per_word, column % PANEL, depth % per_word


@dataclass(frozen=True)
class Quantized(HotOp):
    """A `Conv` without groups, on weights `in_words`; if those are uint8, also on their scales.

    The input is rounded to bfloat16 or int8 too. A matmul is this with windows of one tap.
    """

    windows: tuple[Window, ...]
    columns: int

    record = KernelRecord(
        "quantized",
        Struct(
            "ig_quantized_shape",
            """The weights are [panels][words][IG_PANEL] 32-bit words, each with 2 bfloat16 or 4
            int8 of one column that are adjacent along K. An int8 is stored plus 128, and each int8
            column has a scale. Weights and scales are padded to whole words and panels.""",
            (*IMAGE, *integers("input_channels", "output_channels"), Field("dtype", DType)),
            requires=(
                "input_channels >= 1 && output_channels >= 1",
                "dtype == IG_INT8 || dtype == IG_BFLOAT16",
            ),
        ),
        operands=(
            image_operand("input_channels"),
            Strided(
                "weights",
                (
                    "ig_round_up(output_channels, IG_PANEL)",
                    f"ig_round_up({ALL_TAPS} * input_channels, dtype == IG_INT8 ? 4 : 2)",
                ),
                dtype="dtype == IG_INT8 ? IG_UINT8 : IG_BFLOAT16",
            ),
            Strided(
                "scales", ("ig_round_up(output_channels, IG_PANEL)",), present="dtype == IG_INT8"
            ),
        ),
        rows=PIXELS,
        columns=("output_channels",),
        terms=(*TAPS, "input_channels"),
        has_float64=False,
        weights=(DType.bfloat16, DType.int8),
        options={Option.INT8_WEIGHTS: (), Option.BFLOAT16_WEIGHTS: ()},
    )

    def depth(self, image: TensorType) -> Size:
        return sizes.product(window.taps for window in self.windows) * image.shape[-1]

    def result_type(self, *operands: TensorType) -> TensorType:
        image, words, *scales = operands
        panels, per_word = -(-self.columns // PANEL), 4 // item_size(words.dtype)
        shape = (panels, sizes.ceil_divide(self.depth(image), per_word), PANEL, per_word)
        require(words.dtype in (DType.uint8, DType.bfloat16), f"cannot multiply by {words}")
        require(words.shape == shape, "the weights do not fit the input")
        scale = TensorType(DType.float32, (panels * PANEL,))
        wanted = [scale] if words.dtype is DType.uint8 else []
        require(scales == wanted, "int8 weights, and only those, have scales")
        return convolved(image, self.windows, self.columns)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        image, words, *scales = arrays
        depth = sizes.typical(self.depth(types[0]))
        rows = patches(image, self.windows, known)
        rows = rows.reshape(*rows.shape[:-2], depth)
        stored = words.swapaxes(1, 2).reshape(len(words) * PANEL, -1)[: self.columns, :depth]
        weights = convert(stored, types[1].dtype, DType.float32)
        if scales:
            return np.asarray(_as_int8(rows) @ (weights - BIAS).T * scales[0][: self.columns])
        halves = convert(rows, DType.float32, DType.bfloat16)
        return np.asarray(convert(halves, DType.bfloat16, DType.float32) @ weights.T)

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        return image_fields(operands[0], strides[0], self.windows) | {
            "input_channels": operands[0].shape[-1],
            "output_channels": self.columns,
            "dtype": self.weights_dtype(*operands),
        }

    def multiply_adds(self, *operands: TensorType) -> Size:
        return self.result_type(*operands).numel * self.depth(operands[0])

    def weights_dtype(self, *operands: TensorType) -> DType:
        return DType.int8 if operands[1].dtype is DType.uint8 else DType.bfloat16

    def options(self, *operands: TensorType) -> Set[Option]:
        is_int8 = self.weights_dtype(*operands) is DType.int8
        return {Option.INT8_WEIGHTS if is_int8 else Option.BFLOAT16_WEIGHTS}


def _as_int8(rows: Array) -> Array:
    rounded = np.empty(rows.shape, storage(DType.float32))
    for start in range(0, rows.shape[-1], SCALE_GROUP):
        group = rows[..., start : start + SCALE_GROUP]
        largest = np.abs(group).max(-1, keepdims=True)
        steps = np.rint(group * np.where(largest > 2.0**-100, _LARGEST / largest, 0))
        rounded[..., start : start + SCALE_GROUP] = steps * (largest / _LARGEST)
    return rounded
