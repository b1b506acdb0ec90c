"""Rules for the gradients of convolutions and distances."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ingot.lower.ops.rule_helpers import in_float32, per_axis, reshaped, surely
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("backward")


@dataclass(frozen=True)
class _Convolution:
    """A plain convolution, from a fine image to a coarse one. A transposed one goes back."""

    weight: Tensor
    steps: list[int]
    padding: list[int]
    dilations: list[int]
    groups: int

    @property
    def _reaches(self) -> list[int]:
        pairs = zip(self.weight.shape[2:], self.dilations, strict=True)
        return [dilation * (taps - 1) + 1 for taps, dilation in pairs]

    def run(self, source: Tensor, transposed: bool, shape: Sequence[int]) -> Tensor:
        """Applies it in either direction, and gives a result of `shape`."""
        # No window may have reached the end of the fine image. If that is dynamic, allow the most.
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
        """One product for each group, over all positions. Channels go last, as they are stored."""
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
        right = reshaped(patches.movedim(-2, 0), self.groups, count, math.prod(taps) * inputs)
        left = reshaped(pixels, count, *pixels.shape[-2:]).permute(1, 2, 0)
        return torch.bmm(left, right).reshape(outputs, *taps, inputs).movedim(-1, 1)


@RULES.rule(aten.convolution_backward.default)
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
    if surely(gradient.numel() == 0):
        shapes = source.shape, weight.shape, bias_sizes or ()
        first, second, third = (
            gradient.new_zeros(shape) if is_wanted else None
            for shape, is_wanted in zip(shapes, wanted, strict=True)
        )
        return first, second, third
    steps, padding, dilations = (per_axis(x, weight.ndim - 2) for x in (steps, padding, dilations))
    convolution = _Convolution(weight, steps, padding, dilations, groups)
    fine, coarse = (gradient, source) if transposed else (source, gradient)
    return (
        convolution.run(gradient, not transposed, source.shape) if wanted[0] else None,
        convolution.weight_gradient(fine, coarse) if wanted[1] else None,
        gradient.sum([0, *range(2, gradient.ndim)]) if wanted[2] else None,
    )


def _distance_slopes(differences: Tensor, distances: Tensor, p: float) -> Tensor:
    """The derivative of a p-norm by each element. Where there is none, eager takes 0."""
    if p in (0, 1):
        return differences.sign() * p
    if p == math.inf:
        return differences.sign() * (differences.abs() == distances)
    slopes = differences.sign() * (differences.abs() / distances) ** (p - 1)
    return torch.where((differences == 0) | (distances == 0), 0, slopes)


@RULES.rule(aten._cdist_backward.default)
def cdist_backward(
    gradient: Tensor, left: Tensor, right: Tensor, p: float, distances: Tensor
) -> Tensor:
    if surely(gradient.numel() == 0):
        return torch.zeros_like(left)
    slopes = _distance_slopes(left.unsqueeze(-2) - right.unsqueeze(-3), distances[..., None], p)
    return (slopes * gradient[..., None]).sum(-2)


@RULES.rule(aten._pdist_backward.default)
def pdist_backward(gradient: Tensor, points: Tensor, p: float, distances: Tensor) -> Tensor:
    """As for all ordered pairs. A point and itself read the zero that is put in front."""
    count = points.shape[0]
    at = torch.arange(count)
    low, high = torch.minimum(at[:, None], at), torch.maximum(at[:, None], at)
    pair = torch.where(low == high, 0, low * (2 * count - low - 1) // 2 + high - low)
    gradients, lengths = (functional.pad(x, (1, 0))[pair] for x in (gradient, distances))
    return cdist_backward(gradients, points, points, p, lengths)
