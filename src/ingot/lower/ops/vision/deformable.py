"""Deformable convolution: each tap is interpolated at its own offset, and a GEMM does the rest.

The tensors of taps are [batch, rows, columns, taps down, taps across, offset groups, channels], or
broadcast to that.
"""

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.primitives import COPY, Gather
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, Table
from ingot.lower.ops.image.windows import sliding
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.terms import Term, where
from ingot.lower.ops.vision.coordinates import demand_one_float_dtype


def _by_tap(builder: Builder, maps: Value, shape: Shape, parts: int) -> list[Term]:
    """Takes apart offsets or a mask, which have `parts` channels for each tap of each group."""
    batch, rows, columns, down, across, groups, _ = shape
    wanted = batch, groups * down * across * parts, rows, columns
    for size, expected in zip(maps.shape, wanted, strict=True):
        builder.demand_equal(size, expected)
    image, row, column, y, x, group, _ = indexing.axes(shape)
    first = ((group * down + y) * across + x) * parts
    indices = ((image, first + part, row, column) for part in range(parts))
    return [Term(builder, builder.view(maps, shape, index)) for index in indices]


def _neighbours(point: Term, size: Size) -> list[tuple[Term, Term, Term]]:
    """The two pixels around a point: whether each is in the image, its number and its weight."""
    before = point.map("floor")
    share = point - before
    return [
        ((pixel >= 0) & (pixel < size), pixel.cast(DType.int64), weight)
        for pixel, weight in ((before, 1 - share), (before + 1, share))
    ]


def _interpolate(images: Value, y: Term, x: Term) -> Term:
    """Samples each offset group's channels at its points. Around the image are zeros."""
    builder, (batch, channels, height, width) = y.builder, images.shape
    shape, outside = (*y.shape[:-1], channels // y.shape[-2]), height * width
    pixels = builder.permute(builder.reshape(images, (batch, channels, outside)), (0, 2, 1))
    # One pixel of zeros stands for all that are outside. The copy makes channels adjacent.
    pixels = builder.apply(COPY, builder.pad(pixels, 1, 0, 1, 0))
    image, *_, group, channel = indexing.axes(shape)
    gather = Gather((image, None, group * shape[-1] + channel), wraps=False)
    # Written so, a point that is NaN gives NaN.
    is_near = ~((y <= -1) | (y >= height) | (x <= -1) | (x >= width))
    terms = []
    for has_row, row, row_weight in _neighbours(y, height):
        for has_column, column, column_weight in _neighbours(x, width):
            position = where(is_near & has_row & has_column, row * width + column, outside)
            pixel = builder.apply(gather, pixels, builder.broadcast(position.value, shape))
            terms.append(where(is_near, row_weight * column_weight, 0) * Term(builder, pixel))
    return sum(terms[1:], terms[0])


def _deform_conv2d(
    context: Context,
    images: Value,
    filters: Value,
    offsets: Value,
    mask: Value,
    bias: Value,
    step_down: Size,
    step_across: Size,
    padding_down: Size,
    padding_across: Size,
    dilation_down: Size,
    dilation_across: Size,
    groups: Size,
    offset_groups: Size,
    uses_mask: bool,
) -> Value:
    demand_one_float_dtype(images, filters, offsets, bias, *([mask] if uses_mask else []))
    builder, (batch, channels, height, width) = context.builder, images.shape
    outputs, inputs, down, across = filters.shape
    builder.demand_equal(channels, groups * inputs)
    builder.demand_equal(channels, channels // offset_groups * offset_groups)
    rows = sliding(builder, height, down, step_down, dilation_down, (padding_down,) * 2)
    columns = sliding(builder, width, across, step_across, dilation_across, (padding_across,) * 2)
    shape = batch, rows.count, columns.count, down, across, offset_groups, 1
    _, row, column, y, x, _, _ = indexing.axes(shape)
    plain = rows.position(row, y) - rows.before, columns.position(column, x) - columns.before
    points = (
        Term(builder, builder.iota(shape, place, images.dtype)) + offset
        for place, offset in zip(plain, _by_tap(builder, offsets, shape, 2), strict=True)
    )
    taps = _interpolate(images, *points)
    if uses_mask:
        taps *= _by_tap(builder, mask, shape, 1)[0]

    count, depth = batch * rows.count * columns.count, down * across * inputs
    grouped = builder.permute(
        taps.reshape((count, down * across, groups, inputs)).value, (2, 0, 1, 3)
    )
    split = builder.reshape(filters, (groups, outputs // groups, inputs, down, across))
    matrices = builder.permute(split, (0, 3, 4, 2, 1))
    product = matmul(
        Term(builder, grouped).reshape((groups, count, depth)),
        builder.reshape(matrices, (groups, depth, outputs // groups)),
    )
    joined = builder.reshape(builder.permute(product.value, (1, 0, 2)), (*shape[:3], outputs))
    return builder.permute((Term(builder, joined) + Term(builder, bias)).value, (0, 3, 1, 2))


TABLE: Table = {"torchvision::deform_conv2d": _deform_conv2d}
