"""torchvision's operators, as `vision.nms` and so on, whether or not that package is installed.

It needs another PyTorch than the tests have. Without it, the plain functions here stand in for its
kernels, with its schemas and shape rules. `test_torchvision.py` compares the two.
"""

import importlib.util
import itertools
import math
import warnings

import numpy as np
import torch

vision = torch.ops.torchvision
IS_REAL = importlib.util.find_spec("torchvision") is not None


def nms(boxes, scores, threshold):
    order, kept = scores.argsort(descending=True, stable=True), []
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    while len(order):
        best, order = order[0], order[1:]
        kept.append(int(best))
        starts = torch.maximum(boxes[best, :2], boxes[order, :2])
        stops = torch.minimum(boxes[best, 2:], boxes[order, 2:])
        shared = (stops - starts).clamp(min=0).prod(1)
        order = order[~((shared / (areas[best] + areas[order] - shared)).double() > threshold)]
    return torch.tensor(kept, dtype=torch.int64)


def _pooled(pool, images, boxes, scale, down, across, is_sensitive):
    """Calls `pool(planes, rows, columns)` for each bin. Each axis is (start, stop, bin, bins)."""
    channels = images.shape[1] // (down * across if is_sensitive else 1)
    result = images.new_zeros(len(boxes), channels, down, across)
    for at, row, column in itertools.product(range(len(boxes)), range(down), range(across)):
        planes = images[int(boxes[at, 0])].detach().numpy()
        planes = planes[row * across + column :: down * across] if is_sensitive else planes
        left, top, right, bottom = boxes[at, 1:].detach().numpy() * scale
        with np.errstate(all="ignore"):
            pooled = pool(planes, (top, bottom, row, down), (left, right, column, across))
        result[at, :, row, column] = torch.as_tensor(pooled)
    return result


def _with_unused(result):
    return result, torch.zeros_like(result, dtype=torch.int32)


def _points(start, stop, number, bins, ratio, is_aligned):
    """A bin's sample points along an axis, and their count, which an inverted box has negative."""
    start, stop = (start - 0.5, stop - 0.5) if is_aligned else (start, stop)
    length = (stop - start if is_aligned else max(stop - start, type(start)(1))) / bins
    count = ratio if ratio > 0 else math.ceil(length)
    return [start + number * length + (at + 0.5) * length / count for at in range(count)], count


def _bilinear(planes, y, x):
    """Pixels around the image are 0."""
    total, (height, width) = np.zeros_like(planes[:, 0, 0]), planes.shape[1:]
    for row, column in itertools.product(*((math.floor(v), math.floor(v) + 1) for v in (y, x))):
        if 0 <= row < height and 0 <= column < width:
            total += (1 - abs(y - row)) * (1 - abs(x - column)) * planes[:, row, column]
    return total


def _aligned(images, boxes, scale, down, across, ratio, is_aligned, is_sensitive):
    height, width = images.shape[2:]

    def pool(planes, *axes):
        (ys, rows), (xs, columns) = (_points(*axis, ratio, is_aligned) for axis in axes)
        total = np.zeros_like(planes[:, 0, 0])
        for y, x in itertools.product(ys, xs):
            if -1 <= y <= height and -1 <= x <= width:
                total += _bilinear(planes, min(max(y, 0), height - 1), min(max(x, 0), width - 1))
        return total / (rows * columns if is_sensitive else max(rows * columns, 1))

    return _pooled(pool, images, boxes, scale, down, across, is_sensitive)


def roi_align(*arguments):
    return _aligned(*arguments, is_sensitive=False)


def ps_roi_align(*arguments):
    return _with_unused(_aligned(*arguments, is_aligned=True, is_sensitive=True))


def _window(start, stop, number, bins, size, is_inclusive):
    first, last = (int(math.copysign(math.floor(abs(float(x)) + 0.5), x)) for x in (start, stop))
    length = type(start)(max(last - first + is_inclusive, 1)) / bins
    edges = math.floor(number * length), math.ceil((number + 1) * length)
    return slice(*(min(max(first + edge, 0), size - (not is_inclusive)) for edge in edges))


def _windowed(reduce, images, *arguments, is_sensitive):
    def pool(planes, *axes):
        pairs = zip(axes, images.shape[2:], strict=True)
        window = planes[:, *(_window(*axis, size, not is_sensitive) for axis, size in pairs)]
        return reduce(window.reshape(len(planes), -1)) if window.size else 0.0

    return _with_unused(_pooled(pool, images, *arguments, is_sensitive))


def roi_pool(*arguments):
    def largest(rows):
        return np.fmax.reduce(rows, 1, initial=np.finfo(np.float32).min)

    return _windowed(largest, *arguments, is_sensitive=False)


def ps_roi_pool(*arguments):
    return _windowed(lambda rows: rows.mean(1), *arguments, is_sensitive=True)


def deform_conv2d(images, filters, offsets, mask, bias, *settings):
    steps, paddings, dilations = settings[0:2], settings[2:4], settings[4:6]
    (groups, offset_groups, uses_mask), taps = settings[6:], filters.shape[2:]
    batch, _, *places = offsets.shape
    planes = images.detach().unflatten(1, (offset_groups, -1)).numpy()
    offsets = offsets.detach().unflatten(1, (offset_groups, *taps, 2)).numpy()
    # Each window's samples lie side by side, so that a convolution with that stride sums them.
    samples = np.zeros((*planes.shape[:3], places[0], taps[0], places[1], taps[1]), planes.dtype)
    for image, group, row, y, column, x in np.ndindex(batch, offset_groups, *samples.shape[3:]):
        axes = zip((row, column), steps, paddings, (y, x), dilations, strict=True)
        plain = [at * step - padding + tap * dilation for at, step, padding, tap, dilation in axes]
        down, across = offsets[image, group, y, x, :, row, column]
        sample = _bilinear(planes[image, group], plain[0] + down, plain[1] + across)
        if uses_mask:
            sample *= float(mask[image, (group * taps[0] + y) * taps[1] + x, row, column])
        samples[image, group, :, row, y, column, x] = sample
    spread = torch.from_numpy(samples).flatten(5, 6).flatten(3, 4).flatten(1, 2)
    return torch.conv2d(spread, filters, bias, taps, groups=groups)


def _kept_shape(boxes, scores, threshold):
    """Like torchvision's rule, this wrongly promises 2 boxes or more."""
    torch._check(boxes.shape[0] == scores.shape[0])
    context = torch.library.get_ctx()
    with warnings.catch_warnings(action="ignore"):
        return boxes.new_empty(context.create_unbacked_symint(), dtype=torch.int64)


def _pooled_shape(images, boxes, scale, down, across, *_):
    return images.new_empty(boxes.shape[0], images.shape[1], down, across)


def _sensitive_shapes(images, boxes, scale, down, across, *_):
    channels = images.shape[1] // (down * across)
    return _with_unused(images.new_empty(boxes.shape[0], channels, down, across))


def _convolved_shape(images, filters, offsets, *_):
    return images.new_empty(images.shape[0], filters.shape[0], *offsets.shape[2:])


_REGIONS = (
    "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
)
_CONVOLUTION = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
    "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, "
    "SymInt groups, SymInt offset_groups, bool use_mask"
)
STAND_INS = {
    nms: ("(Tensor dets, Tensor scores, float iou_threshold) -> Tensor", _kept_shape),
    roi_align: (f"({_REGIONS}, int sampling_ratio, bool aligned) -> Tensor", _pooled_shape),
    ps_roi_align: (f"({_REGIONS}, int sampling_ratio) -> (Tensor, Tensor)", _sensitive_shapes),
    roi_pool: (f"({_REGIONS}) -> (Tensor, Tensor)", lambda *x: _with_unused(_pooled_shape(*x))),
    ps_roi_pool: (f"({_REGIONS}) -> (Tensor, Tensor)", _sensitive_shapes),
    deform_conv2d: (f"({_CONVOLUTION}) -> Tensor", _convolved_shape),
}
"""The schema and the shape rule of each."""

if IS_REAL:
    import torchvision  # noqa: F401
else:
    for function, (schema, shape_rule) in STAND_INS.items():
        name = f"torchvision::{function.__name__}"
        torch.library.define(name, schema)
        torch.library.impl(name, "cpu", function)
        torch.library.register_fake(name, shape_rule)


def random_boxes(count, span=100, size=30, dtype=torch.float32):
    corners = torch.rand(count, 2, dtype=dtype) * span
    return torch.cat([corners, corners + size * (0.5 + torch.rand(count, 2, dtype=dtype))], 1)


def odd_boxes(count, dtype=torch.float32):
    """Boxes with scores. Many tie or overlap by a simple ratio; some are empty or not finite."""
    table = torch.randint(0, 7, (count, 5)).to(dtype)
    table[:, 2:4] += table[:, :2] - 1
    specials = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 1e30], dtype=dtype)
    chosen = specials[torch.randint(len(specials), table.shape)]
    table = torch.where(torch.rand(table.shape) < 0.03, chosen, table)
    return table[:, :4].contiguous(), table[:, 4].contiguous()


def random_regions(count, images, scale):
    """Rows of an image's number and a box. Some leave the image, are empty, or lie on halves."""
    batch, _, height, width = images.shape
    extent = torch.tensor([width, height], dtype=images.dtype)
    starts = (torch.rand(count, 2) * 1.6 - 0.4) * extent
    boxes = torch.cat([starts, starts + torch.rand(count, 2) ** 2 * extent * 1.5], 1)
    boxes[::2] = (boxes[::2] * 2).round() / 2
    boxes[4::5, 2:] = boxes[4::5, :2] - torch.arange(count)[4::5, None] % 2 * 4
    return torch.cat([torch.randint(batch, (count, 1)), boxes / scale], 1)
