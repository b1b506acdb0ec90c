"""Calls of the CPU's fused attention."""

from functools import partial

import torch

_MASK = torch.randn(5, 6).index_fill(0, torch.tensor([2]), -torch.inf)


def _attend(key_heads, **options):
    inputs = torch.randn(2, 4, 5, 8), *torch.randn(2, 2, key_heads, 6, 8)
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, **options)


CALLS = [
    partial(_attend, 4),
    partial(_attend, 2, is_causal=True),
    partial(_attend, 4, attn_mask=_MASK, scale=0.7),
]
