"""Calls of the CPU's fused attention, and of its backward pass."""

from functools import partial

import torch

_MASK = torch.randn(5, 6).index_fill(0, torch.tensor([2]), -torch.inf)


def _attend(key_heads, **options):
    shapes = (2, 4, 5, 8), *[(2, key_heads, 6, 8)] * 2
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    mixed, _ = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, **options)
    if torch.is_grad_enabled():
        mixed.backward(torch.randn_like(mixed))


CALLS = [
    partial(_attend, 4),
    partial(_attend, 2, is_causal=True),
    partial(_attend, 4, attn_mask=_MASK, scale=0.7),
]
