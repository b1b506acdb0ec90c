"""Pairwise distances and their gradients."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ingot.lower.ops.rule_helpers import aten, statically
from ingot.lower.policy.registry import Category

RULES = Category("linear_algebra")

_NEVER_BY_PRODUCT = 2
_FEWEST = 26
_ROUNDING = 2.0**-48
"""A smaller share of the squared lengths is only their rounding: the points are the same."""


@RULES.rule(aten.cdist.default, aten._cdist_forward.default)
def cdist(left: Tensor, right: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """Uses a GEMM only where eager may, and where that pays."""
    sides = left.shape[-2], right.shape[-2], left.shape[-1]
    if (
        p == 2
        and compute_mode != _NEVER_BY_PRODUCT
        and not any(statically(x < _FEWEST) for x in sides)
    ):
        squares = _by_product(left, right)
        return squares.to(torch.promote_types(left.dtype, torch.float32)).sqrt().to(left.dtype)
    return _norms(left.unsqueeze(-2) - right.unsqueeze(-3), p)


def _by_product(left: Tensor, right: Tensor) -> Tensor:
    """Squared distances. These cancel for nearby points, so it takes float64."""
    origin = _nearest_corner(left, right).double()
    left, right = left.double() - origin, right.double() - origin
    lengths = (left * left).sum(-1, keepdim=True) + (right * right).sum(-1).unsqueeze(-2)
    squares = lengths - 2 * (left @ right.mT)
    return torch.where(squares < lengths * _ROUNDING, 0, squares)


def _nearest_corner(*clouds: Tensor) -> Tensor:
    """The point of their bounding box nearest to 0. Measured from it, no coordinate is larger."""

    def least(points: Tensor) -> Tensor:
        return functional.pad(points.detach(), (0, 0, 0, 1), value=math.inf).amin(-2, keepdim=True)

    low = torch.minimum(*(least(points) for points in clouds))
    high = -torch.minimum(*(least(-points) for points in clouds))
    return (low.clamp(min=0) + high.clamp(max=0)).nan_to_num(0, 0, 0)


@RULES.rule(aten.pdist.default, aten._pdist_forward.default)
def pdist(points: Tensor, p: float) -> Tensor:
    count = points.shape[0]
    pairs = count * (count - 1) // 2
    # From the end, the rows of the triangle of pairs have 1, 2, 3, ... elements.
    left = pairs - 1 - torch.arange(pairs, device=points.device)
    row = (((8 * left + 1).double().sqrt() - 1) / 2).long()
    first, second = count - 2 - row, count - 1 - left + row * (row + 1) // 2
    return _norms(points.index_select(0, first) - points.index_select(0, second), p)


def _norms(differences: Tensor, p: float) -> Tensor:
    if p == 0:
        # Unlike the norm of order 0, this distance is NaN if a coordinate is.
        return differences.abs().ceil().clamp(max=1).sum(-1)
    # Points without coordinates coincide, but the maximum of no elements would be an error.
    order = 1 if p == math.inf and differences.shape[-1] == 0 else p
    lengths: Tensor = torch.linalg.vector_norm(differences, order, -1)
    return lengths


GRADIENTS = Category("backward")


def _distance_slopes(differences: Tensor, distances: Tensor, p: float) -> Tensor:
    """Differentiates a p-norm by each element. Like eager, it gives 0 where that is undefined."""
    if p in (0, 1):
        return differences.sign() * p
    if p == math.inf:
        return differences.sign() * (differences.abs() == distances)
    slopes = differences.sign() * (differences.abs() / distances) ** (p - 1)
    return torch.where((differences == 0) | (distances == 0), 0, slopes)


@GRADIENTS.rule(aten._cdist_backward.default)
def cdist_backward(
    gradient: Tensor, left: Tensor, right: Tensor, p: float, distances: Tensor
) -> Tensor:
    if statically(gradient.numel() == 0):
        return torch.zeros_like(left)
    slopes = _distance_slopes(left.unsqueeze(-2) - right.unsqueeze(-3), distances[..., None], p)
    return (slopes * gradient[..., None]).sum(-2)


@GRADIENTS.rule(aten._pdist_backward.default)
def pdist_backward(gradient: Tensor, points: Tensor, p: float, distances: Tensor) -> Tensor:
    """Reduces to `cdist` over all ordered pairs. A point paired with itself reads a padded 0."""
    count = points.shape[0]
    at = torch.arange(count)
    low, high = torch.minimum(at[:, None], at), torch.maximum(at[:, None], at)
    pair = torch.where(low == high, 0, low * (2 * count - low - 1) // 2 + high - low)
    gradients, lengths = (functional.pad(x, (1, 0))[pair] for x in (gradient, distances))
    return cdist_backward(gradients, points, points, p, lengths)
