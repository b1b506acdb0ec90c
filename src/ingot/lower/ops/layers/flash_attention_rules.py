"""The rule for the CPU's fused attention.

PyTorch's gives the weights in place of the second result, which makes the gradients wrong.
"""

import math

import torch
from torch import Tensor

from ingot.lower.lowering import DeclinedError
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("attention")


@RULES.rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Also gives the logarithm of each row's sum. Both results are 0 for a row that sees no key."""
    if dropout:
        raise DeclinedError("it does not take dropout; call eval() on the model")
    wide, sharing = torch.promote_types(query.dtype, torch.float32), query.size(1) // key.size(1)
    key, value = (x.to(wide).repeat_interleave(sharing, 1) for x in (key, value))
    scores = query.to(wide) @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + attn_mask
    if causal:
        is_later = torch.arange(key.size(2)) > torch.arange(query.size(2)).unsqueeze(1)
        scores = scores.masked_fill(is_later, -math.inf)
    logarithm = scores.logsumexp(-1)
    is_blind = logarithm == -math.inf
    weights = scores.softmax(-1).masked_fill(is_blind.unsqueeze(-1), 0)
    # Eager lays both out by position and then by head, and models go on to view them so.
    results = (weights @ value).to(query.dtype), logarithm.masked_fill(is_blind, 0)
    mixed, logarithm = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in results)
    return mixed, logarithm
