"""Rules for runs of elements whose lengths are data."""

import torch
from torch import Tensor

from ingot.lower.ops.rule_helpers import check, in_float32, laid_along
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("indexing")

_REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    "max": ("amax", -torch.inf),
    "min": ("amin", torch.inf),
}
"""What `scatter_reduce` calls each, and its identity."""


class Segments:
    """The segments along one axis of `data`, with a spare one at each end for what lies in none."""

    def __init__(self, data: Tensor, lengths: Tensor | None, offsets: Tensor | None) -> None:
        if offsets is None:
            assert lengths is not None
            offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
        self.offsets, self.axis = offsets.long(), offsets.ndim - 1
        size, dim = data.shape[self.axis], self.axis - data.ndim
        check(self.offsets.diff() >= 0, "a segment has a negative length")
        check((self.offsets >= 0) & (self.offsets <= size), "a segment lies outside of the data")
        at = torch.arange(size).expand(*offsets.shape[:-1], size).contiguous()
        numbers = torch.searchsorted(self.offsets.contiguous(), at, right=True)
        self.numbers = laid_along(numbers, dim).expand(data.shape)
        self.lengths = laid_along(self.offsets.diff(), dim)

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
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    segments = Segments(data, lengths, offsets)
    if offsets is None and not unsafe:
        whole = segments.offsets[..., -1] == data.shape[axis]
        check(whole, "the lengths of the segments do not add up to that of the data")
    total = segments.reduce(data, reduce.removeprefix("a"), initial)
    if reduce != "mean":
        return total
    return total / (segments.lengths if initial is None else segments.lengths.clamp(min=1))
