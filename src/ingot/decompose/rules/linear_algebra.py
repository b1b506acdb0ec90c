"""Rules for products and distances."""

import torch
from torch import Tensor
from torch.nn import functional

from ingot.decompose.registry import Category

aten = torch.ops.aten
RULES = Category(
    "linear_algebra",
    curated="""
        _addmm_activation _euclidean_dist addmm addmv addr baddbmm dot linalg_cross mv trace vdot
    """,
)


@RULES.rule(aten.bilinear.default)
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, left_width, right_width = weight.shape
    mixed = functional.linear(right, weight.reshape(outputs * left_width, right_width))
    result = (torch.unflatten(mixed, -1, (outputs, left_width)) * left.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@RULES.rule(aten.cdist.default, aten._cdist_forward.default)
def cdist(left: Tensor, right: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """Always from the differences: the form with a matrix product cancels for near points."""
    distances: Tensor = torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), p, -1)
    return distances
