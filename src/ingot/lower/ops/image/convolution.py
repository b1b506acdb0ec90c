"""Convolutions, plain and transposed, `im2col` and `col2im`. The hot kernels are channels-last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS
from ingot.ir.graph import Value
from ingot.ir.hot import NARROW_GROUPS, Conv, Depthwise, Window
from ingot.ir.primitives import Concat, Full
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, RefusedError, Table
from ingot.lower.ops.common import demand_at_most, finish, operand, per_axis
from ingot.lower.ops.image.windows import WindowAxis, sliding, windows
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.movement.views import flip, move, repeat_each, swap
from ingot.lower.ops.rule_helpers import aten, in_float32, reshape_copy, statically
from ingot.lower.ops.terms import Term, where
from ingot.lower.policy.registry import Category

_MOST_SEPARATE_PHASES = 2


@dataclass(frozen=True)
class _Axis:
    """The settings of one spatial axis: like `Window`, but all of them may be dynamic."""

    taps: Size
    step: Size
    dilation: Size
    before: Size
    after: Size

    @property
    def span(self) -> Size:
        """The distance from the first tap to the last."""
        return self.dilation * (self.taps - 1)

    def window(self) -> Window | None:
        match self:
            case _Axis(int(taps), int(step), int(dilation)):
                return Window(taps, step, dilation, self.before, self.after)
        return None


def _window_axes(builder: Builder, spatial: Shape, axes: Sequence[_Axis]) -> list[WindowAxis]:
    return [
        sliding(builder, size, axis.taps, axis.step, axis.dilation, (axis.before, axis.after))
        for size, axis in zip(spatial, axes, strict=True)
    ]


def _convolve(image: Term, filters: Value, axes: Sequence[_Axis]) -> Term:
    """Convolves [batch, channels, *spatial] with filters [groups, outputs, inputs, *taps]."""
    builder = image.builder
    window_axes = _window_axes(builder, image.shape[2:], axes)
    groups, outputs, inputs, *taps = filters.shape
    builder.demand_equal(image.shape[1], groups * inputs)
    fixed = tuple(filter(None, (axis.window() for axis in axes)))
    depth = sizes.product(taps) * inputs
    is_static = len(fixed) == len(axes) and isinstance(filters.type.numel, int)
    if image.dtype not in FLOATS or not is_static or depth == 1 or 0 in image.shape:
        return _convolve_generic(image, filters, window_axes)
    pixels = builder.broadcast(image.value, (image.shape[0], groups * inputs, *image.shape[2:]))
    pixels, fixed = _absorb_padding(pixels, fixed)
    pixels = move(builder, pixels, 1, -1)
    if inputs == 1 and groups != 1:
        rows = builder.reshape(builder.cast(filters, image.dtype), (groups * outputs, depth))
        pixels = repeat_each(builder, pixels, pixels.rank - 1, outputs)
        result = builder.apply(Depthwise(fixed), pixels, swap(builder, rows, 0, 1))
    elif inputs == outputs and inputs in NARROW_GROUPS and groups != 1:
        ordered = builder.permute(
            builder.cast(filters, image.dtype), (*range(3, filters.rank), 2, 0, 1)
        )
        rows = builder.reshape(ordered, (depth, groups * outputs))
        result = builder.apply(Depthwise(fixed, sizes.typical(inputs)), pixels, rows)
    else:
        ordered = builder.permute(filters, (0, *range(3, filters.rank), 2, 1))
        matrices = builder.reshape(ordered, (groups, depth, outputs))
        result = builder.apply(Conv(fixed), pixels, matrices)
    return Term(builder, move(builder, result, -1, 1))


def _absorb_padding(image: Value, given: Sequence[Window]) -> tuple[Value, tuple[Window, ...]]:
    """Strips zeros that were concatenated around an image, and adds them to the padding."""
    moved = list(given)
    while isinstance(image.op, Concat) and image.op.axis >= 2:
        axis, pieces = image.op.axis, image.operands
        kept = [at for at, x in enumerate(pieces) if not isinstance(x.op, Full) or x.op.value != 0]
        if len(kept) != 1:
            break
        before = sizes.total(x.shape[axis] for x in pieces[: kept[0]])
        after = sizes.total(x.shape[axis] for x in pieces[kept[0] + 1 :])
        window, image = moved[axis - 2], pieces[kept[0]]
        moved[axis - 2] = replace(window, before=window.before + before, after=window.after + after)
    return image, tuple(moved)


def _convolve_generic(image: Term, filters: Value, window_axes: Sequence[WindowAxis]) -> Term:
    """Convolves by a product and a reduction, for the cases that no hot kernel takes."""
    builder, batch = image.builder, image.shape[0]
    groups, outputs, inputs, *taps = filters.shape
    counts = [axis.count for axis in window_axes]
    patches = Term(builder, windows(builder, image.value, window_axes, 0))
    patches = patches.reshape((batch, groups, 1, inputs, *counts, *taps))
    weights = Term(builder, filters).cast(image.dtype)
    pairs = patches * weights.reshape((groups, outputs, inputs, *(1 for _ in counts), *taps))
    summed = (3, *range(4 + len(counts), pairs.value.rank))
    return pairs.reduce("add", summed).reshape((batch, groups * outputs, *counts))


def _convolve_transposed(image: Term, filters: Value, axes: Sequence[_Axis]) -> Term:
    """Transposed convolution with filters [groups, inputs, outputs, *taps]. Padding crops it."""
    builder, (batch, _, *spatial) = image.builder, image.shape
    for size in spatial:
        demand_at_most(builder, 1, size, "a transposed convolution needs an element")
    mirrored = [replace(a, before=a.span - a.before, after=a.span - a.after) for a in axes]
    if all(a.step == 1 and sizes.at_most(0, sizes.minimum(a.before, a.after)) for a in mirrored):
        flipped = flip(builder, swap(builder, filters, 1, 2), range(3, filters.rank))
        return _convolve(image, flipped, mirrored)

    settings = [(a.taps, a.step, a.before, a.after) for a in axes if a.dilation == 1]
    is_static = len(settings) == len(axes) and all(isinstance(x, int) for y in settings for x in y)
    if (
        is_static
        and isinstance(filters.type.numel, int)
        and 0 not in (*image.shape, *filters.shape)
    ):
        return _convolve_by_phases(image, filters, axes)

    # Multiply each pixel by the whole filter, and then add up the products that overlap.
    groups, inputs, outputs, *taps = filters.shape
    pixels = move(builder, image.value, 1, -1)
    pixels = builder.reshape(pixels, (batch * sizes.product(spatial), groups, inputs))
    matrices = move(builder, filters, 2, -1)
    matrices = builder.reshape(matrices, (groups, inputs, sizes.product(taps) * outputs))
    products = matmul(Term(builder, swap(builder, pixels, 0, 1)), matrices)
    products = products.reshape((groups, batch, *spatial, *taps, outputs))
    return _overlap_add(products, spatial, axes)


def _convolve_by_phases(image: Term, filters: Value, axes: Sequence[_Axis]) -> Term:
    """A transposed convolution as plain ones, with a channel for each position within a step.

    Each such phase meets every `step`th tap. Where the step does not divide the taps, the first
    phases meet one more than the others, and get a convolution of their own. So does each phase of
    an outer axis: a line of its result is then a line of the whole.
    """
    builder, rank, (batch, _, *spatial) = image.builder, len(axes), image.shape
    groups, inputs, outputs, *_ = filters.shape
    # The steps of the result, before it is cropped, that lie past the last pixel.
    extras = [max(0, sizes.typical((a.taps - a.after - 1) // a.step)) for a in axes]
    counts = [size + extra for size, extra in zip(spatial, extras, strict=True)]

    def phases(chosen: Sequence[range]) -> Value:
        """Gives [batch, groups, *phases, outputs, *counts]."""
        if len(chosen) < rank:
            step = sizes.typical(axes[len(chosen)].step)
            cut = sizes.typical(axes[len(chosen)].taps) % step
            runs = [x for x in (range(cut), range(cut, step)) if x]
            if len(chosen) < rank - 1 and step <= _MOST_SEPARATE_PHASES:
                runs = [range(phase, phase + 1) for phase in range(step)]
            parts = [phases([*chosen, run]) for run in runs]
            return builder.concat(parts, 2 + len(chosen))
        taps = [
            sizes.ceil_divide(a.taps - x.start, a.step) for a, x in zip(axes, chosen, strict=True)
        ]
        result = (batch, groups, *map(len, chosen), outputs, *counts)
        if 0 in taps:
            return builder.full(result, 0, image.dtype)
        shape = (groups, *map(len, chosen), outputs, inputs, *taps)
        group, *places = indexing.axes(shape)
        rows = zip(axes, chosen, taps, places[:rank], places[-rank:], strict=True)
        met = (own.start + phase + (count - 1 - tap) * a.step for a, own, count, phase, tap in rows)
        spread = builder.view(filters, shape, (group, places[rank + 1], places[rank], *met))
        spread = builder.reshape(
            spread, (groups, sizes.product(shape[1 : rank + 2]), inputs, *taps)
        )
        plain = [_Axis(n, 1, 1, n - 1, extra) for n, extra in zip(taps, extras, strict=True)]
        return _convolve(image, spread, plain).reshape(result).value

    shape = (batch, groups, outputs, *_transposed_lengths(builder, spatial, axes))
    sample, group, output, *places = indexing.axes(shape)
    moved = [(at + a.before, a.step) for at, a in zip(places, axes, strict=True)]
    index = (sample, group, *(at % n for at, n in moved), output, *(at // n for at, n in moved))
    shuffled = Term(builder, builder.view(phases([]), shape, index))
    return shuffled.reshape((batch, groups * outputs, *shape[3:]))


def _transposed_lengths(builder: Builder, spatial: Sequence[Size], axes: Sequence[_Axis]) -> Shape:
    lengths = tuple(
        (size - 1) * a.step + a.span + 1 - a.before - a.after
        for size, a in zip(spatial, axes, strict=True)
    )
    for length in lengths:
        demand_at_most(builder, 1, length, "padding leaves a transposed convolution a result")
    return lengths


def _overlap_add(products: Term, spatial: Sequence[Size], axes: Sequence[_Axis]) -> Term:
    """Turns [groups, batch, *spatial, *taps, outputs] into [batch, channels, *lengths]."""
    builder, rank = products.builder, len(axes)
    groups, batch, *_, outputs = products.shape
    lengths = _transposed_lengths(builder, spatial, axes)
    # Without dilation, only every `step`th tap contributes to a given result.
    term_counts = [sizes.ceil_divide(a.taps, a.step) if a.dilation == 1 else a.taps for a in axes]
    shape = (batch, groups, outputs, *lengths, *term_counts)
    sample, group, output, *places = indexing.axes(shape)
    pixels, taps, margins = [], [], []
    for size, axis, at, term in zip(spatial, axes, places[:rank], places[rank:], strict=True):
        at += axis.before
        tap = at % axis.step + term * axis.step if axis.dilation == 1 else term
        pixel, missed = (at - tap * axis.dilation) // axis.step, at - tap * axis.dilation
        margins += [pixel, size - 1 - pixel, axis.taps - 1 - tap, pixel * axis.step - missed]
        pixels.append(sizes.clamp(pixel, 0, size - 1))
        taps.append(sizes.minimum(tap, axis.taps - 1))
    index = (group, sample, *pixels, *taps, output)
    overlapping = Term(builder, builder.view(products.value, shape, index))
    for margin in margins:
        if not sizes.at_most(0, margin):
            overlapping = where(Term(builder, builder.iota(shape, margin)) >= 0, overlapping, 0)
    total = overlapping.reduce("add", range(3 + rank, len(shape)))
    return total.reshape((batch, groups * outputs, *lengths))


def _convolution(
    context: Context,
    source: Value,
    weight: Value,
    bias: Value | None,
    steps: Shape,
    padding: Shape | str,
    dilations: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Size,
    *_: bool,
) -> Value:
    rank, is_batched = weight.rank - 2, source.rank == weight.rank
    amounts = (0,) if isinstance(padding, str) else padding
    settings = steps, dilations, amounts, output_padding if transposed else (0,)
    columns = zip(weight.shape[2:], *(per_axis(row, rank) for row in settings), strict=True)
    axes = [_Axis(taps, step, gap, pad, pad - extra) for taps, step, gap, pad, extra in columns]
    if padding == "same":
        axes = [replace(a, before=a.span // 2, after=a.span - a.span // 2) for a in axes]
    image = operand(context, source).reshape(source.shape if is_batched else (1, *source.shape))
    if isinstance(left_over := weight.shape[0] % groups, int) and left_over:
        raise RefusedError("its groups do not divide its channels, which PyTorch refuses too")
    grouped = (groups, weight.shape[0] // groups, *weight.shape[1:])
    filters = context.builder.reshape(weight, grouped)
    result = (_convolve_transposed if transposed else _convolve)(image, filters, axes)
    if bias:
        result = result + operand(context, bias).reshape((*bias.shape, *(1,) * rank))
    return finish(context, result if is_batched else result.reshape(result.shape[1:]))


def _plain(
    context: Context,
    source: Value,
    weight: Value,
    bias: Value | None,
    steps: Shape,
    padding: Shape | str,
    dilations: Shape,
    groups: Size,
) -> Value:
    return _convolution(context, source, weight, bias, steps, padding, dilations, False, (), groups)


def _transposed(
    context: Context,
    source: Value,
    weight: Value,
    bias: Value | None,
    steps: Shape,
    padding: Shape,
    extra: Shape,
    groups: Size,
    dilations: Shape,
) -> Value:
    settings = steps, padding, dilations, True, extra, groups
    return _convolution(context, source, weight, bias, *settings)


def _patch_axes(*settings: Shape) -> list[_Axis]:
    """Makes the axes of `fold` or `unfold` from its kernel size, dilation, padding and stride."""
    columns = zip(*(per_axis(row, 2) for row in settings), strict=True)
    return [_Axis(taps, step, dilation, pad, pad) for taps, dilation, pad, step in columns]


def _im2col(context: Context, source: Value, *settings: Shape) -> Value:
    builder, leading = context.builder, source.rank - 2
    axes = _window_axes(builder, source.shape[-2:], _patch_axes(*settings))
    patches = windows(builder, source, axes, 0)
    order = (*range(leading), leading + 2, leading + 3, leading, leading + 1)
    return builder.reshape(builder.permute(patches, order), context.result.shape)


def _col2im(context: Context, source: Value, lengths: Shape, *settings: Shape) -> Value:
    builder, axes, lengths = context.builder, _patch_axes(*settings), per_axis(lengths, 2)
    counts = [axis.count for axis in _window_axes(builder, lengths, axes)]
    planes = sizes.product(context.result.shape[:-2])
    patches = builder.reshape(source, (1, planes, *(axis.taps for axis in axes), *counts, 1))
    patches = builder.permute(patches, (0, 1, 4, 5, 2, 3, 6))
    # Positions that no window reaches act as a transposed convolution's output padding.
    axes = [
        replace(a, after=(count - 1) * a.step + a.span + 1 - a.before - length)
        for a, count, length in zip(axes, counts, lengths, strict=True)
    ]
    total = _overlap_add(operand(context, patches), counts, axes)
    return finish(context, total.reshape(context.result.shape))


TABLE: Table = {
    "im2col": _im2col,
    "col2im": _col2im,
    "convolution _convolution": _convolution,
    "conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding": _plain,
    "conv_transpose1d conv_transpose2d.input conv_transpose3d.input": _transposed,
}

RULES = Category("convolution")


@RULES.rule(aten.conv_tbc.default)
def conv_tbc(source: Tensor, weight: Tensor, bias: Tensor, pad: int) -> Tensor:
    """Convolves [time, batch, channels] with a filter [taps, inputs, outputs]."""
    result = torch.conv1d(source.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return result.permute(2, 0, 1)


GRADIENTS = Category("backward")


@dataclass(frozen=True)
class _Convolution:
    """A plain convolution maps a `fine` image to a `coarse` one; a transposed one, the reverse."""

    weight: Tensor
    steps: Sequence[int]
    padding: Sequence[int]
    dilations: Sequence[int]
    groups: int

    @property
    def _reaches(self) -> list[int]:
        pairs = zip(self.weight.shape[2:], self.dilations, strict=True)
        return [dilation * (taps - 1) + 1 for taps, dilation in pairs]

    def run(self, source: Tensor, transposed: bool, shape: Sequence[int]) -> Tensor:
        """Applies the convolution in either direction, giving a result of `shape`."""
        # The windows may stop short of the fine image's end. If its size is dynamic, pad fully.
        extra = [
            (size + 2 * margin - reach) % step if isinstance(size, int) else step - 1
            for size, margin, reach, step in zip(
                shape[2:], self.padding, self._reaches, self.steps, strict=True
            )
        ]
        settings = self.steps, self.padding, self.dilations, transposed
        extra = extra if transposed else [0] * len(extra)
        result: Tensor = aten.convolution(source, self.weight, None, *settings, extra, self.groups)
        for axis, size in enumerate(shape[2:], 2):
            result = result.narrow(axis, 0, size)
        return result

    def weight_gradient(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Computes one GEMM per group, over all positions. Channels go last, as they are stored."""
        (outputs, inputs, *taps), rank = self.weight.shape, len(self.steps)
        patches = functional.pad(fine, [x for x in reversed(self.padding) for _ in range(2)])
        rows = zip(self._reaches, self.steps, self.dilations, strict=True)
        for axis, (reach, step, dilation) in enumerate(rows, 2):
            patches = patches.unfold(axis, reach, step)[..., ::dilation]
            patches = patches.narrow(axis, 0, coarse.shape[axis])
        # [batch, *positions, *taps, groups, inputs] and [batch, *positions, groups, outputs]
        patches = torch.unflatten(patches.movedim(1, -1), -1, (self.groups, inputs))
        pixels = torch.unflatten(coarse.movedim(1, -1), -1, (self.groups, outputs // self.groups))
        if inputs == 1 and self.groups > 1:
            pairs = patches * pixels[(..., *[None] * rank, slice(None), slice(None))]
            return pairs.sum(list(range(rank + 1))).flatten(-2).movedim(-1, 0).unsqueeze(1)
        count = math.prod(pixels.shape[:-2])
        right = reshape_copy(patches.movedim(-2, 0), self.groups, count, math.prod(taps) * inputs)
        left = reshape_copy(pixels, count, *pixels.shape[-2:]).permute(1, 2, 0)
        return torch.bmm(left, right).reshape(outputs, *taps, inputs).movedim(-1, 1)


@GRADIENTS.rule(aten.convolution_backward.default)
@in_float32
def convolution_backward(
    gradient: Tensor,
    source: Tensor,
    weight: Tensor,
    bias_sizes: list[int] | None,
    steps: list[int],
    padding: list[int],
    dilations: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    if statically(gradient.numel() == 0):
        shapes = source.shape, weight.shape, bias_sizes or ()
        first, second, third = (
            gradient.new_zeros(shape) if is_wanted else None
            for shape, is_wanted in zip(shapes, wanted, strict=True)
        )
        return first, second, third
    strides, margins, gaps = (per_axis(x, weight.ndim - 2) for x in (steps, padding, dilations))
    convolution = _Convolution(weight, strides, margins, gaps, groups)
    fine, coarse = (gradient, source) if transposed else (source, gradient)
    return (
        convolution.run(gradient, not transposed, source.shape) if wanted[0] else None,
        convolution.weight_gradient(fine, coarse) if wanted[1] else None,
        gradient.sum([0, *range(2, gradient.ndim)]) if wanted[2] else None,
    )
