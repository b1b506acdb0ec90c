"""The fused operators that `MultiheadAttention` and `TransformerEncoderLayer` call in eval mode."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ingot.lower.ops.rule_helpers import aten
from ingot.lower.policy.registry import Category

RULES = Category("attention")

_PADDING_MASK = 1
"""The `mask_type` of a key padding mask."""


def _by_head(source: Tensor, heads: int) -> Tensor:
    return torch.unflatten(source, -1, (heads, -1)).transpose(1, 2)


@RULES.rule(aten._transform_bias_rescale_qkv.default)
def split_into_heads(packed: Tensor, bias: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (_by_head(part, heads) for part in (packed + bias).chunk(3, -1))
    return query / math.sqrt(query.shape[-1]), key, value


@RULES.rule(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    """As in eager, any non-zero mask entry hides a key, and a query that sees none gives NaN."""
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    query, key, value = (_by_head(functional.linear(*parts), heads) for parts in projections)
    scores = query / math.sqrt(width // heads) @ key.mT
    if mask is not None:
        is_padding = mask_type == _PADDING_MASK and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    output = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return output, None
    return output, weights.mean(1) if average_weights else weights


@RULES.rule(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    source: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        masking = mask, False, False, mask_type
        return multi_head_attention(x, x, x, width, heads, *weights, *masking)[0]

    def feed_forward(x: Tensor) -> Tensor:
        wide = functional.linear(x, up_weight, up_bias)
        active = functional.gelu(wide) if use_gelu else wide.relu()
        return functional.linear(active, down_weight, down_bias)

    halves = (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)
    for block, scale, shift in halves:
        if norm_first:
            source = source + block(functional.layer_norm(source, [width], scale, shift, eps))
        else:
            source = functional.layer_norm(source + block(source), [width], scale, shift, eps)
    return source
