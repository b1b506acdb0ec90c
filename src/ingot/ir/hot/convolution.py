"""Convolutions: as a GEMM, of each channel alone, and with pixels in the lanes."""

import itertools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from ingot.ir import indexing, sizes
from ingot.ir.dtypes import FLOATS, Array, DType
from ingot.ir.graph import TensorType, require
from ingot.ir.hot.hot_op import FieldValue, HotOp, Lines, Window, tap_count
from ingot.ir.hot.products import MATRIX, PANEL, WEIGHT_DTYPES, Product, can_multiply
from ingot.ir.hot.records import (
    MICROKERNEL_OPTIONS,
    Field,
    Formula,
    KernelRecord,
    Matrices,
    Option,
    Strided,
    Struct,
    integers,
)
from ingot.ir.primitives import Known, Types, concrete
from ingot.ir.sizes import Shape, Size

NARROW_GROUPS = (1, 2, 4, 8)
"""The numbers of channels in a group that `Depthwise` takes."""
_WINOGRAD_PLANAR_DEPTH = 24
"""MIN_DEPTH of planar_winograd.c."""

_AXIS = Struct(
    "ig_conv_axis",
    """A spatial axis. `taps`, `step` and `dilation` are PyTorch's kernel size, stride and dilation.
    `padding` counts the zeros before the first element; `output` implies those after the last.""",
    integers("input", "output", "input_stride", "taps", "step", "dilation", "padding"),
    # The limits keep coordinates from overflowing.
    requires=(
        *(f"1 <= {name} && {name} <= 1 << 20" for name in ("taps", "step", "dilation")),
        "-IG_MAX_EXTENT <= padding && padding <= IG_MAX_EXTENT",
    ),
)
IMAGE = (*integers("batch", "batch_stride"), Field("axes", _AXIS, length=3))
"""The first fields of a convolution's shape. Axes that it does not use lead, with size 1."""
PIXELS = ("batch", "axes[0].output", "axes[1].output", "axes[2].output")
TAPS = ("axes[0].taps", "axes[1].taps", "axes[2].taps")
ALL_TAPS = " * ".join(TAPS)


def image_operand(channels: Formula, channel_stride: Formula = "1") -> Strided:
    extents = ("batch", *(f"axes[{axis}].input" for axis in range(3)), channels)
    strides = ("batch_stride", *(f"axes[{axis}].input_stride" for axis in range(3)), channel_stride)
    return Strided("input", extents, strides)


def image_fields(
    image: TensorType, strides: Shape, windows: Sequence[Window]
) -> dict[str, FieldValue]:
    spatial = list(zip(image.shape[1:], strides[1:], windows, strict=False))
    axes: list[FieldValue] = [
        {
            "input": size,
            "output": window.output_size(size),
            "input_stride": stride,
            "taps": window.taps,
            "step": window.step,
            "dilation": window.dilation,
            "padding": window.before,
        }
        for size, stride, window in [(1, 0, Window(1))] * (3 - len(windows)) + spatial
    ]
    return {"batch": image.shape[0], "batch_stride": strides[0], "axes": axes}


def convolved(image: TensorType, windows: Sequence[Window], channels: Size) -> TensorType:
    require(image.dtype in FLOATS, "a convolution's input is float32 or float64")
    require(len(image.shape) - 2 == len(windows) <= 3, "a convolution has up to 3 spatial axes")
    spatial = map(Window.output_size, windows, image.shape[1:-1])
    return TensorType(image.dtype, (image.shape[0], *spatial, channels))


def patches(image: Array, windows: Sequence[Window], known: Known) -> Array:
    """im2col: the pixels under each tap, as [batch, *output, taps, channels]."""
    padding = [concrete((window.before, window.after), known) for window in windows]
    padded = np.pad(image, [(0, 0), *padding, (0, 0)])
    cuts = [
        [
            slice(tap * w.dilation, size - (w.taps - 1 - tap) * w.dilation, w.step)
            for tap in range(w.taps)
        ]
        for w, size in zip(windows, padded.shape[1:-1], strict=True)
    ]
    return np.stack([padded[(slice(None), *cut)] for cut in itertools.product(*cuts)], axis=-2)


def by_groups(pixels: Array, filters: Array) -> Array:
    """Multiplies each group of the channels of `patches` by its matrix."""
    groups = np.split(pixels, len(filters), axis=-1)
    rows = (group.reshape(*group.shape[:-2], filters.shape[1]) for group in groups)
    return np.concatenate(list(map(np.matmul, rows, filters)), axis=-1)


def lines_of(image: TensorType, windows: Sequence[Window]) -> Lines:
    """A line is all the pixels at one place on the outermost spatial axis."""
    if all(window == Window(1) for window in windows):
        return Lines()
    height, *across = image.shape[1:-1]
    rows = sizes.product(map(Window.output_size, windows[1:], across))
    return Lines(windows[0], height, rows, sizes.product(across))


@dataclass(frozen=True)
class Conv(Product):
    """Takes [batch, *spatial, channels] and a filter [groups, taps * inputs, outputs]."""

    windows: tuple[Window, ...]

    record = KernelRecord(
        "conv",
        Struct(
            "ig_conv_shape",
            """The input has adjacent channels. The filter is one matrix for each group, with a row
            for each tap and input channel (channels vary fastest) and a column for each output
            channel. Channels are counted per group.""",
            (
                *IMAGE,
                *integers("groups", "input_channels", "output_channels"),
                Field("filter", MATRIX),
            ),
            requires=("groups >= 1",),
        ),
        operands=(
            image_operand("groups * input_channels"),
            Matrices("filter", ("groups", "1", f"{ALL_TAPS} * input_channels", "output_channels")),
        ),
        rows=PIXELS,
        columns=("groups", "output_channels"),
        terms=(*TAPS, "input_channels"),
        weights=WEIGHT_DTYPES,
        has_bands=True,
        calls=("microkernel", "gemm"),
        options={
            Option.MANY_ROWS: (),
            Option.EDGE_TILES: (),
            Option.PLAIN_WEIGHTS: ("gemm_pack",),
            Option.SIMPLE_EPILOGUES: ("simple_epilogue",),
            Option.WINOGRAD_SQUARES: ("winograd", "winograd_transforms"),
            Option.WINOGRAD_LINES: ("winograd", "winograd_transforms"),
        },
    )

    @property
    def is_three_by_three(self) -> bool:
        """Whether it is 3x3 with unit stride and dilation, as Winograd's method needs."""
        return [(x.taps, x.step, x.dilation) for x in self.windows] == [(3, 1, 1)] * 2

    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        return operand == 1 or super().accepts(operand, shape, strides)

    def result_type(self, *operands: TensorType) -> TensorType:
        groups, depth, outputs = self.matrix_shape(operands[1])
        require(
            can_multiply(operands[0].dtype, operands[1].dtype), "the filter's dtype does not fit"
        )
        taps = tap_count(self.windows)
        require(depth * groups == taps * operands[0].shape[-1], "the filter does not fit the input")
        return convolved(operands[0], self.windows, groups * outputs)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        pixels = patches(arrays[0], self.windows, known)
        return by_groups(pixels, self._matrices(types[1], arrays[1]))

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        image, filters = operands
        groups, _, outputs = self.matrix_shape(filters)
        return image_fields(image, strides[0], self.windows) | {
            "groups": groups,
            "input_channels": image.shape[-1] // groups,
            "output_channels": outputs,
            "filter": self._weights_field(filters, strides[1]),
        }

    def options(self, *operands: TensorType) -> Set[Option]:
        needs = super().options(*operands)
        is_square = len(self.windows) > 1 and self.windows[-2].taps > 1
        scheme = Option.WINOGRAD_SQUARES if is_square else Option.WINOGRAD_LINES
        return {*needs, scheme} if self.may_suit_winograd(*operands) else needs

    def lines(self, *operands: TensorType) -> Lines | None:
        if self.packed_columns is None or self.may_suit_winograd(*operands):
            return None
        return lines_of(operands[0], self.windows)

    def may_suit_winograd(self, image: TensorType, filters: TensorType) -> bool:
        """Whether the kernel may choose Winograd's method. It decides by the image's size."""
        groups, _, outputs = self.matrix_shape(filters)
        if len(self.windows) == 3 and self.windows[0].taps > 1:
            return False
        *outer, last = ((x.taps, x.step, x.dilation) for x in self.windows[-2:])
        has_scheme = last in ((3, 1, 1), (3, 2, 1)) and outer in ([], [last], [(1, 1, 1)])
        fewest = PANEL * last[1] * (1 if outer == [last] else 2)
        is_wide = sizes.at_most(fewest, image.shape[-1]) and sizes.at_most(fewest, outputs)
        return has_scheme and is_wide and groups == 1 and image.dtype is DType.float32


@dataclass(frozen=True)
class Depthwise(HotOp):
    """Takes [batch, *spatial, channels] and a filter [taps * group, channels]."""

    windows: tuple[Window, ...]
    group: int = 1
    """How many neighbouring channels mix with each other: one of `NARROW_GROUPS`."""

    record = KernelRecord(
        "depthwise",
        Struct(
            "ig_depthwise_shape",
            """The input has adjacent channels. The filter is dense, with a column for each channel
            and a row for each tap and member of a group (members vary fastest).""",
            (*IMAGE, *integers("channels", "group")),
            requires=("1 <= group && 8 % group == 0", "channels % group == 0"),
        ),
        operands=(image_operand("channels"), Strided("filter", (*TAPS, "group", "channels"))),
        rows=PIXELS,
        columns=("channels",),
        terms=(*TAPS, "group"),
        has_bands=True,
        options={
            Option.NARROW_GROUPS: (),
            Option.LONG_TAPS: (),
            Option.DOUBLE_STEPS: (),
            Option.SIMPLE_EPILOGUES: ("simple_epilogue",),
        },
    )

    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        rows_adjoin = operand == 0 or shape[0] == 1 or strides[0] == shape[1]
        return rows_adjoin and super().accepts(operand, shape, strides)

    def result_type(self, *operands: TensorType) -> TensorType:
        image, filters = operands
        require(self.group in NARROW_GROUPS, "the groups are too wide")
        shape = (self.group * tap_count(self.windows), image.shape[-1])
        require(filters == TensorType(image.dtype, shape), "the filter does not fit the input")
        return convolved(image, self.windows, image.shape[-1])

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        pixels, channels = patches(arrays[0], self.windows, known), arrays[0].shape[-1]
        members = np.arange(self.group)[:, None] + np.arange(channels) // self.group * self.group
        terms = pixels[..., members] * arrays[1].reshape(-1, self.group, channels)
        return np.asarray(terms.sum((-3, -2)))

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        fields = image_fields(operands[0], strides[0], self.windows)
        return fields | {"channels": operands[0].shape[-1], "group": self.group}

    def multiply_adds(self, *operands: TensorType) -> Size:
        return self.result_type(*operands).numel * operands[1].shape[0]

    def options(self, *operands: TensorType) -> Set[Option]:
        last = self.windows[-1]
        needs = {
            Option.NARROW_GROUPS: self.group > 1,
            Option.LONG_TAPS: last.taps % 5 == 0 or last.taps % 7 == 0,
            Option.DOUBLE_STEPS: last.step == 2 * last.dilation,
            Option.SIMPLE_EPILOGUES: True,
        }
        return {option for option, is_needed in needs.items() if is_needed}

    def lines(self, *operands: TensorType) -> Lines:
        return lines_of(operands[0], self.windows)


@dataclass(frozen=True)
class Planar(HotOp):
    """A convolution to few channels, along one or two axes, whose lanes are neighbouring pixels.

    It takes [batch, *spatial, channels] with any strides, and a filter [groups, outputs,
    taps * inputs] with its taps in column-major order. In the result, channels come just before the
    last spatial axis.
    """

    windows: tuple[Window, ...]

    record = KernelRecord(
        "planar",
        Struct(
            "ig_planar_shape",
            """The filter is dense: [groups][outputs][taps across][taps down][inputs]. The result
            has a row for each line and output channel, and a column for each pixel of a line.""",
            (*IMAGE, *integers("channel_stride", "groups", "input_channels", "output_channels")),
            requires=(
                "axes[0].input == 1 && axes[0].output == 1",
                "axes[0].taps == 1 && axes[0].padding == 0",
                "groups >= 1 && input_channels >= 1",
            ),
        ),
        operands=(
            image_operand("groups * input_channels", "channel_stride"),
            Strided("filter", ("groups", "output_channels", *TAPS, "input_channels")),
        ),
        rows=("batch", "axes[1].output", "groups", "output_channels"),
        columns=("axes[2].output",),
        terms=(*TAPS, "input_channels"),
        calls=("microkernel", "gemm_pack"),
        options={**MICROKERNEL_OPTIONS, Option.WINOGRAD_PLANES: ("planar_winograd",)},
    )

    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        dense = zip(shape, strides, indexing.dense_strides(shape), strict=True)
        return operand == 0 or all(size == 1 or given == wanted for size, given, wanted in dense)

    def result_type(self, *operands: TensorType) -> TensorType:
        image, filters = operands
        groups, outputs, depth = filters.shape
        taps = tap_count(self.windows)
        require(len(self.windows) <= 2, "a planar convolution has up to 2 spatial axes")
        require(filters.dtype is image.dtype, "a planar convolution's filter has the input's dtype")
        require(depth * groups == taps * image.shape[-1], "the filter does not fit the input")
        *outer, width, channels = convolved(image, self.windows, groups * outputs).shape
        return TensorType(image.dtype, (*outer, channels, width))

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        image, filters = arrays
        taps = [window.taps for window in reversed(self.windows)]
        by_tap = filters.reshape(*filters.shape[:2], *taps, -1).swapaxes(2, -2)
        matrices = by_tap.reshape(filters.shape).swapaxes(1, 2)
        return by_groups(patches(image, self.windows, known), matrices).swapaxes(-1, -2)

    def shape(
        self, operands: Sequence[TensorType], strides: Sequence[Shape]
    ) -> Mapping[str, FieldValue]:
        image, filters = operands
        groups, outputs, _ = filters.shape
        return image_fields(image, strides[0], self.windows) | {
            "channel_stride": strides[0][-1],
            "groups": groups,
            "input_channels": image.shape[-1] // groups,
            "output_channels": outputs,
        }

    def multiply_adds(self, *operands: TensorType) -> Size:
        return self.result_type(*operands).numel * operands[1].shape[-1]

    def options(self, *operands: TensorType) -> Set[Option]:
        down = [(x.taps, x.step, x.dilation) for x in self.windows[:-1]]
        is_deep = sizes.at_most(3 * _WINOGRAD_PLANAR_DEPTH, operands[1].shape[-1])
        may_suit = down == [(3, 1, 1)] and is_deep and operands[0].dtype is DType.float32
        planes = {Option.WINOGRAD_PLANES} if may_suit else set()
        return {Option.MANY_ROWS, Option.EDGE_TILES, *planes}
