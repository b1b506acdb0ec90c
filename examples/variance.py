"""Two decompositions of aten.var, written in Python and run from a table in C.

ingot pack examples/variance.py:table --embed -o variance_table.c \\
    --dynamic self:0=1..4096 --dynamic self:1=2..4096
ingot runtime examples/variance.py:table --generic-only -o runtime
cc examples/variance.c variance_table.c -Iruntime runtime/libruntime.a -lm -pthread -o variance
./variance
"""

from typing import Any

import torch
from torch import Tensor

import ingot

aten = torch.ops.aten

CORRECTION = (
    "aten::var.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, "
    "bool keepdim=False) -> Tensor"
)
WHOLE = "aten::var(Tensor self, bool unbiased=True) -> Tensor"
EMITS = ["mean", "sub", "square", "sum", "div"]
"""What the rules call. Without it, the runtime would hold every operator."""


@ingot.decomposition(aten.var.correction, emits=EMITS)
def var_correction(
    x: Tensor, dim: list[int] | None = None, *, correction: Any = None, keepdim: bool = False
) -> Tensor:
    mean = x.mean(dim, keepdim=True)
    count = x.numel() // mean.numel()
    squares = (x - mean).square().sum(dim, keepdim=keepdim)
    return squares / (count - (1 if correction is None else correction))


@ingot.decomposition(aten.var.default, emits=EMITS)
def var_whole(x: Tensor, unbiased: bool = True) -> Tensor:
    return (x - x.mean()).square().sum() / (x.numel() - int(unbiased))


def table() -> tuple[dict[str, Any], dict[str, Any]]:
    """Arguments other than tensors are frozen: these are the variances of rows, and of all."""
    x = torch.randn(3, 5)
    sources = {CORRECTION: aten.var.correction, WHOLE: aten.var.default}
    return sources, {CORRECTION: {"self": x, "dim": [1], "correction": 1}, WHOLE: (x,)}
