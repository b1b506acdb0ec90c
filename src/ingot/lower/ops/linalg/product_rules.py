"""Rules for products and distances."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ingot.lower.ops.rule_helpers import in_float32
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category(
    "linear_algebra",
    curated="""
        _addmm_activation _euclidean_dist addmm addmv addr baddbmm dot linalg_cross mv trace vdot
    """,
)


@RULES.rule(aten.bilinear.default)
@in_float32
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, left_width, right_width = weight.shape
    mixed = functional.linear(right, weight.reshape(outputs * left_width, right_width))
    products = torch.unflatten(mixed, -1, (outputs, left_width)) * left.unsqueeze(-2)
    result = products.sum(-1, dtype=left.dtype)
    return result if bias is None else result + bias


@RULES.rule(aten.cdist.default, aten._cdist_forward.default)
def cdist(left: Tensor, right: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """Always from the differences: the form with a matrix product cancels for near points."""
    return _lengths(left.unsqueeze(-2) - right.unsqueeze(-3), p)


@RULES.rule(aten.pdist.default, aten._pdist_forward.default)
def pdist(points: Tensor, p: float = 2) -> Tensor:
    count = points.shape[0]
    pairs = count * (count - 1) // 2
    # From the end, the rows of the triangle of pairs have 1, 2, 3, ... elements.
    left = pairs - 1 - torch.arange(pairs, device=points.device)
    row = (((8 * left + 1).double().sqrt() - 1) / 2).long()
    first, second = count - 2 - row, count - 1 - left + row * (row + 1) // 2
    return _lengths(points.index_select(0, first) - points.index_select(0, second), p)


def _lengths(differences: Tensor, p: float) -> Tensor:
    if p == 0:
        # Unlike the norm of order 0, this distance is NaN if a coordinate is.
        return differences.abs().ceil().clamp(max=1).sum(-1)
    # Points without coordinates coincide, though there is no largest of no elements.
    order = 1 if p == math.inf and differences.shape[-1] == 0 else p
    lengths: Tensor = torch.linalg.vector_norm(differences, order, -1)
    return lengths


@RULES.rule(aten._trilinear.default)
@in_float32
def trilinear(
    first: Tensor,
    second: Tensor,
    third: Tensor,
    first_gaps: list[int],
    second_gaps: list[int],
    third_gaps: list[int],
    summed: list[int],
    unrolled: int = 1,
) -> Tensor:
    """What autograd makes of `bilinear`: each operand lacks some axes of a common shape."""
    rank = first.ndim + len(first_gaps)
    terms = (
        [axis for axis in range(rank) if axis not in {gap % rank for gap in gaps}]
        for gaps in (first_gaps, second_gaps, third_gaps, summed)
    )
    left, middle, right, result = ("".join(chr(ord("a") + axis) for axis in x) for x in terms)
    return torch.einsum(f"{left},{middle},{right}->{result}", first, second, third)
