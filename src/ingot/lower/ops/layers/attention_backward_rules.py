"""The gradient of attention, which computes the weights again rather than have them saved."""

import math

import torch
from torch import Tensor

from ingot.lower.lowering import DeclinedError
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("backward")


@RULES.rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    if dropout:
        raise DeclinedError("PyTorch's fused attention has no dropout on the CPU")
    dtype, key_heads = query.dtype, key.shape[1]
    wide, group = torch.promote_types(dtype, torch.float32), query.shape[1] // key_heads
    grad, query, key, value = (x.to(wide) for x in (grad, query, key, value))
    if group != 1:
        key, value = (
            x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value)
        )
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ key.mT * factor
    if is_causal:
        visible = torch.arange(query.shape[2])[:, None] >= torch.arange(key.shape[2])
        scores = torch.where(visible, scores, -math.inf)
    weights = aten._safe_softmax(scores if attn_mask is None else scores + attn_mask, -1)
    to_weights = grad @ value.mT
    to_scores = weights * (to_weights - (weights * to_weights).sum(-1, keepdim=True)) * factor
    shared = to_scores.mT @ query, weights.mT @ grad
    if group != 1:
        shared = tuple(torch.unflatten(x, 1, (key_heads, group)).sum(2) for x in shared)  # type: ignore[assignment]
    # As eager's are, the results are laid out by position first, and then by head.
    return tuple(
        x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2) for x in (to_scores @ key, *shared)
    )
