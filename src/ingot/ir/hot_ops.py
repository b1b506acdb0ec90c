"""The primitives that the hand-written hot kernels compute. Their results are float32.

The last axis of a result holds the columns, and the others the rows, of the matrix that the
kernel hands to its epilogue.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ingot.ir import sizes
from ingot.ir.dtypes import HALVES, Array, DType, convert
from ingot.ir.graph import TensorType, require
from ingot.ir.primitives import Known, Primitive, Types, concrete
from ingot.ir.sizes import Shape, Size

PANEL = 16
"""The columns in a prepacked panel: one vector of AVX-512, two of AVX2, four of NEON."""
NARROW_GROUPS = (1, 2, 4, 8)
"""The numbers of channels in a group that `Depthwise` takes."""


def to_panels(matrices: Array) -> Array:
    """Turns [..., rows, columns] into [..., panels, rows, PANEL], padded with zeros."""
    *batch, rows, columns = matrices.shape
    if columns % PANEL == 0:
        # A view, so that the only copy is the one in the model's file.
        return matrices.reshape(*batch, rows, columns // PANEL, PANEL).swapaxes(-2, -3)
    packed = np.zeros((*batch, -(-columns // PANEL), rows, PANEL), matrices.dtype)
    for panel, start in enumerate(range(0, columns, PANEL)):
        packed[..., panel, :, : columns - start] = matrices[..., start : start + PANEL]
    return packed


class HotOp(Primitive):
    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        """Whether the kernel can read that operand with these strides. Row-major always works."""
        return shape[-1] == 1 or strides[-1] == 1

    def band(self, *operands: TensorType) -> Size:
        """The width of a group of result columns. Within a group, tiles start at whole panels."""
        return self.result_type(*operands).shape[-1]


@dataclass(frozen=True, kw_only=True)
class Product(HotOp):
    """Multiplies by a stack of matrices, its second operand, which may be 16-bit and packed."""

    packed_columns: int | None = None
    """If that operand is packed, the number of its columns before padding."""

    def matrix_shape(self, operand: TensorType) -> Shape:
        require(operand.dtype in {DType.float32, *HALVES}, f"cannot multiply by {operand}")
        if self.packed_columns is None:
            return operand.shape
        return (*operand.shape[:-3], operand.shape[-2], self.packed_columns)

    def band(self, *operands: TensorType) -> Size:
        return self.matrix_shape(operands[1])[-1]

    def _matrices(self, operand: TensorType, array: Array) -> Array:
        if self.packed_columns is not None:
            rows = np.moveaxis(array, -3, -2)
            array = rows.reshape(*rows.shape[:-2], -1)[..., : self.packed_columns]
        return convert(array, operand.dtype, DType.float32)


@dataclass(frozen=True)
class Matmul(Product):
    """[a, b, rows, depth] times [a, b, depth, columns]; a right batch axis of size 1 is shared."""

    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        return True

    def result_type(self, *operands: TensorType) -> TensorType:
        left, right = operands[0], self.matrix_shape(operands[1])
        require(left.dtype is DType.float32, "the left operand of a matmul is float32")
        require(len(left.shape) == len(right) == 4, "a matmul has two batch axes")
        batches_fit = all(right[axis] in (1, left.shape[axis]) for axis in (0, 1))
        require(batches_fit and left.shape[3] == right[2], f"cannot multiply {left} by {right}")
        return TensorType(DType.float32, (*left.shape[:3], right[3]))

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        return np.asarray(arrays[0] @ self._matrices(types[1], arrays[1]))


@dataclass(frozen=True)
class Window:
    """How a filter moves along one spatial axis."""

    taps: int
    step: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    def output_size(self, size: Size) -> Size:
        reach = self.dilation * (self.taps - 1)
        return (size + self.before + self.after - reach - 1) // self.step + 1


def convolved(image: TensorType, windows: Sequence[Window], channels: Size) -> TensorType:
    require(image.dtype is DType.float32, "a convolution's input is float32")
    require(len(image.shape) - 2 == len(windows) <= 3, "a convolution has up to 3 spatial axes")
    spatial = map(Window.output_size, windows, image.shape[1:-1])
    return TensorType(DType.float32, (image.shape[0], *spatial, channels))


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


@dataclass(frozen=True)
class Conv(Product):
    """Takes [batch, *spatial, channels] and a filter [groups, taps * inputs, outputs]."""

    windows: tuple[Window, ...]

    @property
    def is_three_by_three(self) -> bool:
        """Whether it is 3x3 with unit stride and dilation, as Winograd's method needs."""
        return [(x.taps, x.step, x.dilation) for x in self.windows] == [(3, 1, 1)] * 2

    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        return operand == 1 or super().accepts(operand, shape, strides)

    def result_type(self, *operands: TensorType) -> TensorType:
        groups, depth, outputs = self.matrix_shape(operands[1])
        taps = sizes.product(window.taps for window in self.windows)
        require(depth * groups == taps * operands[0].shape[-1], "the filter does not fit the input")
        return convolved(operands[0], self.windows, groups * outputs)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        pixels = patches(arrays[0], self.windows, known)
        filters = self._matrices(types[1], arrays[1])
        groups = np.split(pixels, len(filters), axis=-1)
        rows = (group.reshape(*group.shape[:-2], filters.shape[1]) for group in groups)
        return np.concatenate(list(map(np.matmul, rows, filters)), axis=-1)


@dataclass(frozen=True)
class Depthwise(HotOp):
    """Takes [batch, *spatial, channels] and a float32 filter [taps * group, channels]."""

    windows: tuple[Window, ...]
    group: int = 1
    """How many neighbouring channels mix with each other: one of `NARROW_GROUPS`."""

    def accepts(self, operand: int, shape: Shape, strides: Shape) -> bool:
        rows_adjoin = operand == 0 or shape[0] == 1 or strides[0] == shape[1]
        return rows_adjoin and super().accepts(operand, shape, strides)

    def result_type(self, *operands: TensorType) -> TensorType:
        image, filters = operands
        require(self.group in NARROW_GROUPS, "the groups are too wide")
        shape = (self.group * sizes.product(x.taps for x in self.windows), image.shape[-1])
        require(filters == TensorType(DType.float32, shape), "the filter does not fit the input")
        return convolved(image, self.windows, image.shape[-1])

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        pixels, channels = patches(arrays[0], self.windows, known), arrays[0].shape[-1]
        members = np.arange(self.group)[:, None] + np.arange(channels) // self.group * self.group
        terms = pixels[..., members] * arrays[1].reshape(-1, self.group, channels)
        return np.asarray(terms.sum((-3, -2)))


@dataclass(frozen=True)
class Attention(HotOp):
    """Takes a query, key and value, each [batch, heads, length, depth], and perhaps a mask.

    The key and value may have fewer heads. The mask, [batch, heads, queries, keys], is bool or is
    added to the scores. The result is [batch, queries, heads * depth of the value].
    """

    scale: float
    causal: bool = False

    def band(self, *operands: TensorType) -> Size:
        return operands[2].shape[-1]

    def result_type(self, *operands: TensorType) -> TensorType:
        query, key, value, *masks = operands
        require({t.dtype for t in operands[:3]} == {DType.float32}, "attention takes float32")
        batch, heads, queries, depth = query.shape
        fits = key.shape == (batch, *value.shape[1:3], depth) and value.shape[0] == batch
        require(fits and heads % key.shape[1] == 0, f"cannot attend with {query}, {key}, {value}")
        for mask in masks:
            require(mask.dtype in (DType.bool, DType.float32), "a mask is bool or float32")
            require(mask.shape == (batch, heads, queries, key.shape[2]), "the mask does not fit")
        return TensorType(DType.float32, (batch, queries, heads * value.shape[3]))

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        query, key, value, *masks = arrays
        batch, heads, queries, _ = query.shape
        key, value = (np.repeat(x, heads // x.shape[1], axis=1) for x in (key, value))
        scores = query @ key.swapaxes(-1, -2) * np.float32(self.scale)
        if self.causal:
            masks.append(np.tri(queries, key.shape[2], dtype=bool))
        for mask in masks:
            scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        mixed = weights @ value / np.where(peak == -np.inf, 1, weights.sum(-1, keepdims=True))
        return np.asarray(mixed.swapaxes(1, 2).reshape(batch, queries, heads * value.shape[3]))
