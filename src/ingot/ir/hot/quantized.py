"""Products of float32 by weights in a lower precision: their formats, and what they compute."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from enum import Enum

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
from ingot.ir.hot.hot_op import FieldValue, HotOp, Window, tap_count
from ingot.ir.hot.products import PANEL
from ingot.ir.hot.records import Field, KernelRecord, Option, Strided, Struct, integers
from ingot.ir.primitives import Known, Types
from ingot.ir.sizes import Shape, Size

BIAS = 128
"""An int8 weight is stored plus this, as uint8, since x86 multiplies unsigned by signed bytes."""
NIBBLE_BIAS = 8
_LARGEST = np.float32(127)


class Rounding(Enum):
    """The format of the weights, and how many inputs along the depth share a scale.

    With one scale for a whole row of inputs, outliers would drown the rest.
    """

    FULL_BYTES_BY_64 = 2
    """That of format version 1, whose pairs of inputs may not fit."""
    HALVES = 10
    BYTES_BY_64 = 11
    NIBBLES_BY_64 = 12
    FINE_BYTES = 13
    """In this and the next, what rounding leaves of an input is rounded and multiplied too."""
    FINE_NIBBLES = 14
    """In groups of 32, whose scale and middle are float32."""

    @property
    def group(self) -> int:
        return 32 if self is Rounding.FINE_NIBBLES else 64

    @property
    def stored(self) -> DType:
        """The dtype of the weights' tensor."""
        if self in (Rounding.NIBBLES_BY_64, Rounding.FINE_NIBBLES):
            return DType.uint32
        return DType.bfloat16 if self is Rounding.HALVES else DType.uint8

    @property
    def header_words(self) -> int:
        """Those that hold the scale and the middle of a group of nibbles."""
        return 2 if self is Rounding.FINE_NIBBLES else 1

    def rows(self, depth: Size) -> Size:
        """The rows of words in a panel."""
        if self.stored is DType.uint32:
            return sizes.ceil_divide(depth, self.group) * (self.header_words + self.group // 8)
        return sizes.ceil_divide(depth, 4 // item_size(self.stored))


def in_words(columns: Array, fill: int = 0) -> Array:
    """Turns [columns, depth] into [panels, words, PANEL, the elements in a 32-bit word]."""
    steps = zip(columns.shape, (PANEL, 4 // columns.itemsize), strict=True)
    padded = np.pad(columns, [(0, -size % step) for size, step in steps], constant_values=fill)
    words = np.ascontiguousarray(padded).view(np.uint32)
    panels = words.reshape(-1, PANEL, words.shape[1]).swapaxes(1, 2)
    return np.ascontiguousarray(panels)[..., None].view(columns.dtype)


def from_words(words: Array) -> Array:
    """The inverse of `in_words`, padding included."""
    return words.swapaxes(1, 2).reshape(len(words) * PANEL, -1)


def word_index(column: Size, depth: Size, dtype: DType) -> tuple[Size, ...]:
    """Where `in_words` puts an element."""
    per_word = 4 // item_size(dtype)
    return column // PANEL, depth // per_word, column % PANEL, depth % per_word


def in_nibbles(steps: Array, headers: Array) -> Array:
    """Packs [columns, groups, inputs] from 0 to 15, behind each group's words of `headers`."""
    fours = steps.astype(np.uint8).reshape(*steps.shape[:2], -1, 2, 4)
    words = np.ascontiguousarray(fours[..., 0, :] | fours[..., 1, :] << 4).view(np.uint32)[..., 0]
    return in_words(np.concatenate([headers, words], -1).reshape(len(steps), -1))


def _from_nibbles(columns: Array, rounding: Rounding) -> Array:
    groups = columns.reshape(len(columns), -1, rounding.header_words + rounding.group // 8)
    headers, words = map(np.ascontiguousarray, np.split(groups, [rounding.header_words], -1))
    dtype = DType.float32 if rounding is Rounding.FINE_NIBBLES else DType.bfloat16
    scales, middles = np.split(convert(headers.view(storage(dtype)), dtype, DType.float32), 2, -1)
    both = words[..., None].view(np.uint8)
    steps = np.stack([both & 15, both >> 4], -2).reshape(*groups.shape[:2], rounding.group)
    return np.reshape((steps - np.float32(NIBBLE_BIAS)) * scales + middles, (len(columns), -1))


def round_inputs(rows: Array, rounding: Rounding) -> Array:
    """Rounds along the last axis, as the kernel does."""
    if rounding is Rounding.HALVES:
        return convert(convert(rows, DType.float32, DType.bfloat16), DType.bfloat16, DType.float32)
    rounded = _round_to_bytes(rows, rounding)
    is_fine = rounding in (Rounding.FINE_BYTES, Rounding.FINE_NIBBLES)
    return rounded + _round_to_bytes(rows - rounded, rounding) if is_fine else rounded


def _round_to_bytes(rows: Array, rounding: Rounding) -> Array:
    *outer, depth = rows.shape
    padded = np.pad(rows, [*[(0, 0)] * len(outer), (0, -depth % rounding.group)])
    groups = padded.reshape(*outer, padded.shape[-1] // rounding.group, rounding.group)
    largest = np.abs(groups).max(-1, keepdims=True)
    if rounding in (Rounding.BYTES_BY_64, Rounding.FINE_BYTES):
        pairs = np.abs(groups[..., ::2] + groups[..., 1::2])
        largest = np.maximum(largest, pairs.max(-1, keepdims=True))
    factors = np.where(largest > 2.0**-100, _LARGEST / np.maximum(largest, 2.0**-100), 0)
    rounded: Array = np.rint(groups * factors) * (largest / _LARGEST)
    return rounded.reshape(padded.shape)[..., :depth]


_HAS_BYTES = "ig_has_bytes(rounding)"
ROUNDING_OPTIONS: Mapping[DType, Set[Option]] = {
    DType.bfloat16: {Option.BFLOAT16_WEIGHTS, Option.MANY_ROWS, Option.EDGE_TILES},
    DType.int8: {Option.INT8_WEIGHTS, Option.FULL_RANGE},
    DType.uint8: {Option.INT8_WEIGHTS},
    DType.uint32: {Option.INT4_WEIGHTS},
}
"""By the dtype in the name of a runtime's entry. Widened bfloat16 takes the tiles of float32."""


@dataclass(frozen=True)
class Quantized(HotOp):
    """A `Conv` without groups, on weights `in_words`; if those are bytes, also on their scales.

    The input is rounded to bfloat16 or int8 too. A matmul is this with windows of one tap.
    """

    windows: tuple[Window, ...]
    columns: int
    rounding: Rounding

    record = KernelRecord(
        "quantized",
        Struct(
            "ig_quantized_shape",
            """The weights are [panels][rows][IG_PANEL] 32-bit words, in one of formats.h. They and
            the scales are padded to whole words and panels, and nibbles to whole groups.""",
            (*IMAGE, *integers("input_channels", "output_channels"), Field("rounding", Rounding)),
            requires=(
                "input_channels >= 1 && output_channels >= 1",
                f"{_HAS_BYTES} || ig_has_nibbles(rounding) || ig_has_halves(rounding)",
            ),
        ),
        operands=(
            image_operand("input_channels"),
            Strided(
                "weights",
                (
                    "ig_round_up(output_channels, IG_PANEL)",
                    f"ig_quantized_rows(rounding, {ALL_TAPS} * input_channels)",
                    f"{_HAS_BYTES} ? 4 : rounding == IG_HALVES ? 2 : 1",
                ),
                dtype=f"{_HAS_BYTES} ? IG_UINT8 : rounding == IG_HALVES ? IG_BFLOAT16 : IG_UINT32",
            ),
            Strided("scales", ("ig_round_up(output_channels, IG_PANEL)",), present=_HAS_BYTES),
        ),
        rows=PIXELS,
        columns=("output_channels",),
        terms=(*TAPS, "input_channels"),
        has_float64=False,
        weights=ROUNDING_OPTIONS,
        calls=("microkernel", "gemm"),
        options={Option.SIMPLE_EPILOGUES: ("simple_epilogue",)},
    )

    def depth(self, image: TensorType) -> Size:
        return tap_count(self.windows) * image.shape[-1]

    def result_type(self, *operands: TensorType) -> TensorType:
        image, words, *scales = operands
        panels, stored = -(-self.columns // PANEL), self.rounding.stored
        shape = (panels, self.rounding.rows(self.depth(image)), PANEL, 4 // item_size(stored))
        require(words == TensorType(stored, shape), "the weights do not fit the input")
        wanted = [TensorType(DType.float32, (panels * PANEL,))] if stored is DType.uint8 else []
        require(scales == wanted, "bytes, and only those, have a scale for each column")
        return convolved(image, self.windows, self.columns)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        image, words, *scales = arrays
        depth = sizes.typical(self.depth(types[0]))
        rows = patches(image, self.windows, known)
        rows = round_inputs(rows.reshape(*rows.shape[:-2], depth), self.rounding)
        if self.rounding.stored is DType.uint32:
            weights = _from_nibbles(from_words(words), self.rounding)
        else:
            weights = convert(from_words(words), types[1].dtype, DType.float32)
            weights = (weights - BIAS) * scales[0][:, None] if scales else weights
        return np.asarray(rows @ weights[: self.columns, :depth].T)

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        return image_fields(operands[0], strides[0], self.windows) | {
            "input_channels": operands[0].shape[-1],
            "output_channels": self.columns,
            "rounding": self.rounding,
        }

    def multiply_adds(self, *operands: TensorType) -> Size:
        return self.result_type(*operands).numel * self.depth(operands[0])

    def weights_dtype(self, *operands: TensorType) -> DType:
        return DType.int8 if self.rounding is Rounding.FULL_BYTES_BY_64 else self.rounding.stored

    def options(self, *operands: TensorType) -> Set[Option]:
        return {*ROUNDING_OPTIONS[self.weights_dtype(*operands)], Option.SIMPLE_EPILOGUES}
