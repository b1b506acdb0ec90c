"""Convolutions of unsigned bytes by signed ones, whose exact sums are scaled to float32."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np

from ingot.ir import sizes
from ingot.ir.dtypes import Array, DType
from ingot.ir.graph import TensorType, require
from ingot.ir.hot.convolution import (
    IMAGE,
    PIXELS,
    TAPS,
    by_groups,
    convolved,
    image_fields,
    image_operand,
    lines_of,
    patches,
)
from ingot.ir.hot.hot_op import FieldValue, HotOp, Lines, Window, tap_count
from ingot.ir.hot.products import PANEL, STRIP
from ingot.ir.hot.quantized import from_words
from ingot.ir.hot.records import Formula, KernelRecord, Option, Strided, Struct, integers
from ingot.ir.primitives import Known, Types
from ingot.ir.sizes import Shape, Size

WORD = 4
"""The bytes that a dot product takes in each lane."""
MOST_TERMS = 1 << 16
"""With no more terms than this, a sum fits an int32."""
MOST_IN_A_PAIR = 128
"""A pair of weights *fits* if their sum is no larger: times 255 it then fits an int16."""

_OPTIONS: Mapping[Option, tuple[str, ...]] = {
    Option.BYTE_INPUTS: ("scalar_integers",),
    Option.FULL_RANGE: (),
    Option.SIMPLE_EPILOGUES: ("simple_epilogue",),
    Option.BYTE_EPILOGUES: ("byte_epilogue",),
}
_ABOUT_OPERANDS = """The result is `sums * scales + biases`, by column. `totals` has the sum of each
    column's weights, and those three go on to the end of the last panel. A tap outside the input
    reads the pixel `border`. `is_full` says that a pair of weights may not fit."""


def _operands(channels: Formula, columns: Formula, *filters: Formula) -> tuple[Strided, ...]:
    padded = (columns,)
    return (
        replace(image_operand(channels), dtype=DType.uint8),
        Strided("filter", filters, dtype=DType.int8),
        Strided("scales", padded),
        Strided("biases", padded),
        Strided("totals", padded, dtype=DType.int32),
        Strided("border", (channels,), dtype=DType.uint8),
    )


@dataclass(frozen=True)
class IntegerProduct(HotOp):
    """Takes [batch, *spatial, channels], a filter, scales, biases, totals and a border."""

    windows: tuple[Window, ...]
    columns: int
    is_full: bool

    @abstractmethod
    def _filter_shape(self, channels: Size, columns: Size) -> Shape: ...

    @abstractmethod
    def _sums(self, pixels: Array, filters: Array, columns: int) -> Array: ...

    @property
    def taps(self) -> int:
        return tap_count(self.windows)

    @property
    def spare_columns(self) -> int:
        return sizes.typical(-self.group_width() % PANEL)

    def group_width(self, *operands: TensorType) -> Size:
        return self.columns

    def result_type(self, *operands: TensorType) -> TensorType:
        image, filters, scales, biases, totals, border = operands
        channels, columns = image.shape[-1], self.columns
        expected = TensorType(DType.int8, self._filter_shape(channels, columns))
        require(image.dtype is DType.uint8 and filters == expected, "the filter does not fit")
        by_column = TensorType(DType.float32, (columns + self.spare_columns,))
        fit = scales == biases == by_column and totals == replace(by_column, dtype=DType.int32)
        require(fit, "there is not a number for each column")
        require(border == TensorType(DType.uint8, (channels,)), "the border is not a pixel")
        return convolved(replace(image, dtype=DType.float32), self.windows, columns)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        image, filters, scales, biases, _, border = arrays
        pixels = patches(image - border.astype(np.float64), self.windows, known) + border
        sums = self._sums(pixels, filters, self.columns)
        return np.asarray(sums * scales[: self.columns] + biases[: self.columns])

    def options(self, *operands: TensorType) -> Set[Option]:
        always = {Option.BYTE_INPUTS, Option.SIMPLE_EPILOGUES, Option.BYTE_EPILOGUES}
        return always | ({Option.FULL_RANGE} if self.is_full else set())

    def lines(self, *operands: TensorType) -> Lines:
        return lines_of(operands[0], self.windows)


@dataclass(frozen=True)
class IntegerConv(IntegerProduct):
    """The filter has a matrix `in_words` for each group, whose channels fill whole words."""

    groups: int = 1

    record = KernelRecord(
        "integer_conv",
        Struct(
            "ig_integer_conv_shape",
            f"Like `ig_conv_shape`, with a filter of prepacked words. {_ABOUT_OPERANDS}",
            (*IMAGE, *integers("groups", "input_channels", "output_channels", "is_full")),
            requires=(
                "groups >= 1 && input_channels >= 1 && output_channels >= 1",
                "(input_channels | batch_stride) % 4 == 0",
                *(f"axes[{axis}].input_stride % 4 == 0" for axis in range(3)),
            ),
        ),
        operands=_operands(
            "groups * input_channels",
            "(groups - 1) * output_channels + ig_round_up(output_channels, IG_PANEL)",
            *("groups", "ig_round_up(output_channels, IG_PANEL)", *TAPS, "input_channels"),
        ),
        rows=PIXELS,
        columns=("groups", "output_channels"),
        terms=(*TAPS, "input_channels"),
        has_float64=False,
        has_bands=True,
        calls=("conv", "gemm", "microkernel"),
        options={**_OPTIONS, Option.EDGE_TILES: ()},
    )

    def _filter_shape(self, channels: Size, columns: Size) -> Shape:
        require(channels % (WORD * self.groups) == 0, "the channels do not fill whole words")
        panels = sizes.ceil_divide(columns // self.groups, PANEL)
        return self.groups, panels, self.taps * channels // (WORD * self.groups), PANEL, WORD

    def _sums(self, pixels: Array, filters: Array, columns: int) -> Array:
        matrices = np.stack([from_words(x)[: columns // self.groups].T for x in filters])
        return by_groups(pixels, matrices.astype(np.float64))

    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        outer = zip(shape[:-1], strides[:-1], strict=True)
        is_aligned = all(size == 1 or stride % WORD == 0 for size, stride in outer)
        return (operand > 0 or is_aligned) and super().accepts(operand, shape, strides)

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        image = operands[0]
        used = tuple(x * (size != 1) for size, x in zip(image.shape, strides[0], strict=True))
        return image_fields(image, used, self.windows) | {
            "groups": self.groups,
            "input_channels": image.shape[-1] // self.groups,
            "output_channels": self.group_width(*operands),
            "is_full": int(self.is_full),
        }

    def multiply_adds(self, *operands: TensorType) -> Size:
        return self.result_type(*operands).numel * operands[1].shape[2] * WORD

    def group_width(self, *operands: TensorType) -> Size:
        return self.columns // self.groups

    def options(self, *operands: TensorType) -> Set[Option]:
        edges = {Option.EDGE_TILES} if self.group_width(*operands) % STRIP else set()
        return super().options(*operands) | edges


@dataclass(frozen=True)
class IntegerDepthwise(IntegerProduct):
    """A word of the filter holds four taps of the outer axes, for one tap of the last axis."""

    record = KernelRecord(
        "integer_depthwise",
        Struct(
            "ig_integer_depthwise_shape",
            "The filter is [fours of outer taps][taps across][channels, in whole panels][4]. "
            + _ABOUT_OPERANDS,
            (*IMAGE, *integers("channels", "is_full")),
            requires=("channels >= 1", "axes[2].taps * axes[2].dilation * axes[2].step <= 1 << 16"),
        ),
        operands=_operands(
            "channels",
            "ig_round_up(channels, IG_PANEL)",
            "ig_round_up(axes[0].taps * axes[1].taps, 4)",
            *("axes[2].taps", "ig_round_up(channels, IG_PANEL)"),
        ),
        rows=PIXELS,
        columns=("channels",),
        terms=TAPS,
        has_float64=False,
        has_bands=True,
        options=_OPTIONS,
    )

    def _filter_shape(self, channels: Size, columns: Size) -> Shape:
        require(channels == columns, "a depthwise convolution keeps its channels")
        across = self.windows[-1].taps
        padded = sizes.ceil_divide(channels, PANEL) * PANEL
        return sizes.ceil_divide(self.taps // across, WORD), across, padded, WORD

    def _sums(self, pixels: Array, filters: Array, columns: int) -> Array:
        by_tap = np.moveaxis(filters, 3, 1).reshape(-1, filters.shape[2])
        return np.asarray((pixels * by_tap[: self.taps, :columns]).sum(-2))

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        fields = image_fields(operands[0], strides[0], self.windows)
        return fields | {"channels": operands[0].shape[-1], "is_full": int(self.is_full)}

    def multiply_adds(self, *operands: TensorType) -> Size:
        return self.result_type(*operands).numel * self.taps
