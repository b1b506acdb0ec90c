"""The operators of a `GradScaler`."""

import torch
from torch import Tensor

from ingot.lower.ops.rule_helpers import aten, in_float32
from ingot.lower.policy.registry import Category

RULES = Category("other")


@RULES.rule(aten._amp_foreach_non_finite_check_and_unscale.default)
def unscale(gradients: list[Tensor], found: Tensor, factor: Tensor) -> tuple[list[Tensor], Tensor]:
    """Before a step. `found` becomes 1 if an element is not finite."""
    for gradient in gradients:
        found = torch.where(gradient.isfinite().all(), found, 1)
    return [in_float32(torch.mul)(x, factor.reshape(())) for x in gradients], found


@RULES.rule(aten._amp_update_scale.default)
def update_scale(
    scale: Tensor, good_steps: Tensor, found: Tensor, growth: float, backoff: float, interval: int
) -> tuple[Tensor, Tensor]:
    """After a step. The scale stops growing before it would overflow."""
    failed, is_due = found.reshape(()) != 0, good_steps.reshape(()) + 1 == interval
    grown, shrunk = ((scale.double() * x).to(scale.dtype) for x in (growth, backoff))
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    return torch.where(failed, shrunk, kept), torch.where(failed | is_due, 0, good_steps + 1)
