"""Pairwise distances and their gradients."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ingot.ir import sizes
from ingot.ir.graph import Value
from ingot.ir.hot import Distances
from ingot.lower.lowering import Context, DeclinedError, Lowered, Table
from ingot.lower.ops.common import operand
from ingot.lower.ops.linalg.matrices import on_kernel, results
from ingot.lower.ops.rule_helpers import aten, statically
from ingot.lower.policy.registry import Category

RULES = Category("linear_algebra")

_FEWEST = 16
"""With fewer points or coordinates, a product does not pay."""


def _by_kernel(
    context: Context, left: Value, right: Value, p: float = 2, _: object = None
) -> Lowered:
    """Eager's `compute_mode` trades digits for speed. The kernel keeps them, so it serves all."""
    sides = left.shape[-2], right.shape[-2], left.shape[-1]
    if p != 2 or min(map(sizes.typical, sides)) < _FEWEST or not sizes.at_most(1, sides[-1]):
        raise DeclinedError("")
    context.builder.demand_equal(left.shape[-1], right.shape[-1])
    squares = on_kernel(Distances(), operand(context, left), operand(context, right))
    return results(context, squares.map("sqrt"))


TABLE: Table = {"cdist _cdist_forward _euclidean_dist": _by_kernel}


@RULES.rule(aten.cdist.default, aten._cdist_forward.default, aten._euclidean_dist.default)
def cdist(left: Tensor, right: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    return _norms(left.unsqueeze(-2) - right.unsqueeze(-3), p)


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
