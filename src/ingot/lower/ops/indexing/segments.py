"""Reductions over segments, which are runs of elements with data-dependent lengths."""

import math

import torch
from torch import Tensor

from ingot.lower.ops.rule_helpers import assert_all, aten, in_float32, move_last_axis
from ingot.lower.policy.registry import Category

RULES = Category("indexing")

_REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    "max": ("amax", -torch.inf),
    "min": ("amin", torch.inf),
}
"""Each reduction's name in `scatter_reduce`, and its identity."""


class _Segments:
    """The segments along an axis of `data`. A dummy at each end takes the elements in none."""

    def __init__(self, data: Tensor, lengths: Tensor | None, offsets: Tensor | None) -> None:
        if offsets is None:
            assert lengths is not None
            offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
        self.offsets, self.axis = offsets.long(), offsets.ndim - 1
        size, dim = data.shape[self.axis], self.axis - data.ndim
        assert_all(self.offsets.diff() >= 0, "a segment has a negative length")
        is_inside = (self.offsets >= 0) & (self.offsets <= size)
        assert_all(is_inside, "a segment lies outside of the data")
        at = torch.arange(size).expand(*offsets.shape[:-1], size).contiguous()
        numbers = torch.searchsorted(self.offsets.contiguous(), at, right=True)
        self.numbers = move_last_axis(numbers, dim).expand(data.shape)
        self.lengths = move_last_axis(self.offsets.diff(), dim)

    def reduce(self, data: Tensor, reduction: str, initial: float | None = None) -> Tensor:
        name, identity = _REDUCTIONS[reduction]
        shape, count = list(data.shape), self.offsets.shape[-1] - 1
        shape[self.axis] = count + 2
        start = data.new_full(shape, identity if initial is None else initial)
        return start.scatter_reduce(self.axis, self.numbers, data, name).narrow(self.axis, 1, count)

    def spread(self, values: Tensor) -> Tensor:
        """Gives each element the value of its segment, or 0 if it is in none."""
        amounts = [0, 0] * (values.ndim - 1 - self.axis) + [1, 1]
        return torch.nn.functional.pad(values, amounts).gather(self.axis, self.numbers)


@RULES.rule(aten.segment_reduce.default)
@in_float32
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None,
    indices: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> Tensor:
    segments = _Segments(data, lengths, offsets)
    if offsets is None and not unsafe:
        whole = segments.offsets[..., -1] == data.shape[axis]
        assert_all(whole, "the lengths of the segments do not add up to that of the data")
    total = segments.reduce(data, reduce.removeprefix("a"), initial)
    if reduce != "mean":
        return total
    return total / (segments.lengths if initial is None else segments.lengths.clamp(min=1))


GRADIENTS = Category("backward")


@GRADIENTS.rule(aten._segment_reduce_backward.default)
@in_float32
def segment_reduce_backward(
    gradient: Tensor,
    result: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    initial: float | None,
) -> Tensor:
    segments = _Segments(data, lengths, offsets)
    if reduce in ("sum", "mean"):
        return segments.spread(gradient if reduce == "sum" else gradient / segments.lengths)
    shares = segments.spread(gradient)
    if reduce == "prod":
        # Zeros and NaNs cannot be divided out of a product, so they are counted instead.
        zero, nan = data == 0, data.isnan()
        factors = torch.where(zero | nan, 1, data)
        others = segments.spread(segments.reduce(factors, "prod", initial)) / factors
        for special, value in ((zero, 0), (nan, math.nan)):
            count = segments.spread(segments.reduce(special.to(data.dtype), "sum"))
            others = torch.where(count > special, others * value, others)
        return shares * others
    wins = (data == segments.spread(result)) | data.isnan()
    ties = segments.spread(segments.reduce(wins.to(data.dtype), "sum"))
    # Eager divides only a positive gradient among equal extremes.
    return torch.where(wins, torch.where(shares > 0, shares / ties, shares), 0)
