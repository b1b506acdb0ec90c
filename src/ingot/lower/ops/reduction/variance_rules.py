"""Rules for the variance. PyTorch's only rename it, so they would not open it for a back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ingot.lower.lowering import DeclinedError
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("reduction")


@RULES.rule(aten.var_mean.correction)
def var_mean(
    source: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    """In two passes: the mean of the squares, less the square of the mean, would cancel."""
    if source.is_complex():
        raise DeclinedError("it does not take complex numbers; add the variances of the two parts")
    axes = list(dim or range(source.ndim))
    count = 1
    for axis in axes if source.ndim else ():
        count *= source.shape[axis]
    wide = source.to(torch.promote_types(source.dtype, torch.float32))
    mean = wide.mean(axes, keepdim=True)
    deviations = wide - mean
    freedom = torch.full((), count, dtype=wide.dtype) - (1 if correction is None else correction)
    variance = (deviations * deviations).sum(axes, keepdim) / freedom.clamp(min=0)
    return variance.to(source.dtype), mean.reshape(variance.shape).to(source.dtype)


@RULES.rule(aten.var.correction)
def var(
    source: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor:
    return var_mean(source, dim, correction=correction, keepdim=keepdim)[0]
