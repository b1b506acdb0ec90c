"""Lays out a layer's filter and its input for the integer kernels."""

from dataclasses import dataclass, replace

import numpy as np

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import Array, DType
from ingot.ir.graph import Value
from ingot.ir.hot import PANEL, IntegerConv, IntegerDepthwise, IntegerProduct, Window
from ingot.ir.hot.integers import MOST_IN_A_PAIR, MOST_TERMS, WORD
from ingot.ir.hot.quantized import in_words
from ingot.passes.graph.choose_convolutions import is_cheap_to_pad
from ingot.passes.quantize.byte_tensors import ByteTensor
from ingot.passes.quantize.channels import vector
from ingot.passes.quantize.layers import Geometry

_MOST_DEPTHWISE_REACH = 64


def suits_integers(geometry: Geometry) -> bool:
    if geometry.is_depthwise:
        last = geometry.windows[-1]
        return last.reach <= _MOST_DEPTHWISE_REACH and last.step <= last.reach
    return geometry.depth <= MOST_TERMS and (geometry.groups == 1 or geometry.inputs % WORD == 0)


def _unfolds(geometry: Geometry) -> bool:
    """Whether the taps of the last axis become channels, since too few would leave words empty."""
    across, inputs = geometry.windows[-1].taps, geometry.inputs
    return not geometry.is_depthwise and 4 * -(-across * inputs // WORD) <= 3 * across * -(
        -inputs // WORD
    )


def in_kernel_order(geometry: Geometry, by_tap: Array) -> Array:
    """Gives a row for each output, with its terms as the kernel takes them, and zeros between."""
    groups, taps, inputs, outputs = shape = (
        geometry.groups,
        geometry.taps,
        geometry.inputs,
        geometry.outputs,
    )
    across, whole = geometry.windows[-1].taps, np.broadcast_to(by_tap, shape)
    if geometry.is_depthwise:
        padded = _in_whole_words(whole.reshape(groups, -1, across), 1)
        return padded.reshape(groups, -1, WORD, across).swapaxes(2, 3).reshape(groups, -1)
    if _unfolds(geometry):
        whole = whole.reshape(groups, taps // across, across * inputs, outputs)
    return np.moveaxis(_in_whole_words(whole, 2), 3, 1).reshape(groups * outputs, -1)


def _in_whole_words(array: Array, axis: int) -> Array:
    return np.pad(array, [(0, -size % WORD * (at == axis)) for at, size in enumerate(array.shape)])


def packed_filter(geometry: Geometry, rows: Array) -> Array:
    """Takes int8 `in_kernel_order`."""
    if not geometry.is_depthwise:
        return np.stack([in_words(x) for x in np.split(rows, geometry.groups)])
    padded = np.pad(rows, ((0, -len(rows) % PANEL), (0, 0)))
    return np.moveaxis(padded.reshape(len(padded), -1, geometry.windows[-1].taps, WORD), 0, 2)


def is_full_range(rows: Array) -> bool:
    return bool((np.abs(rows[:, ::2].astype(np.int16) + rows[:, 1::2]) > MOST_IN_A_PAIR).any())


@dataclass(frozen=True)
class KernelInput:
    op: IntegerProduct
    image: Value
    border: Value


def kernel_input(
    builder: Builder, geometry: Geometry, image: ByteTensor, is_full: bool
) -> KernelInput:
    windows, zeros = geometry.windows, geometry.by_channel(image.grid.zeros).reshape(-1)
    columns = geometry.groups * geometry.outputs
    if geometry.is_depthwise:
        border = vector(builder, zeros, DType.uint8)
        return KernelInput(IntegerDepthwise(windows, columns, is_full), image.steps, border)
    if _unfolds(geometry) or is_cheap_to_pad(image.steps, windows):
        for axis, window in enumerate(windows, 1):
            before, after = (image.border(builder, axis, x) for x in (window.before, window.after))
            image = replace(image, steps=builder.concat([before, image.steps, after], axis))
        windows = tuple(replace(window, before=0, after=0) for window in windows)
    steps = image.steps
    if _unfolds(geometry):
        steps, zeros = _unfolded(builder, steps, windows[-1]), np.tile(zeros, windows[-1].taps)
        windows = (*windows[:-1], Window(1))
    steps = builder.pad(steps, steps.rank - 1, 0, -len(zeros) % WORD, 0)
    border = vector(builder, _in_whole_words(zeros, 0), DType.uint8)
    return KernelInput(IntegerConv(windows, columns, is_full, geometry.groups), steps, border)


def _unfolded(builder: Builder, image: Value, window: Window) -> Value:
    *outer, width, channels = image.shape
    shape = (*outer, window.output_size(width), window.taps * channels)
    *leading, x, term = indexing.axes(shape)
    index = (*leading, x * window.step + term // channels * window.dilation, term % channels)
    return builder.view(image, shape, index)
