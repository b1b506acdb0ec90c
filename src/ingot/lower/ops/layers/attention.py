"""Scaled dot-product attention, and its gradient."""

import math

import torch
from torch import Tensor

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import FLOATS, DType
from ingot.ir.graph import Value
from ingot.ir.hot import Attention
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, DeclinedError, Lowered, Number, Table
from ingot.lower.ops.common import finish, operand, unrounded
from ingot.lower.ops.creation.factories import diagonal_number
from ingot.lower.ops.layers.normalization import safe_softmax
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.movement.views import repeat_each, swap
from ingot.lower.ops.rule_helpers import aten
from ingot.lower.ops.terms import Term, compute_dtype, where
from ingot.lower.policy.registry import Category


def _heads(shape: Shape) -> Size:
    return shape[-3] if len(shape) > 2 else 1


def _with_heads(builder: Builder, source: Value, heads: Size) -> Value:
    """Repeats each key or value head for the group of query heads that shares it."""
    if _heads(source.shape) in (1, heads):
        return source
    return repeat_each(builder, source, source.rank - 3, heads // _heads(source.shape))


def _scores(
    context: Context,
    query: Value,
    key: Value,
    mask: Value | None,
    causal: bool,
    scale: Number | None,
) -> Term:
    builder, depth = context.builder, sizes.maximum(query.shape[-1], 1)
    key = _with_heads(builder, key, _heads(context.result.shape))
    factor = unrounded(context, depth).rsqrt() if scale is None else unrounded(context, scale)
    scores = matmul(operand(context, query), swap(builder, key, -1, -2)) * factor
    if causal:
        scores = where(diagonal_number(builder, scores.shape) <= 0, scores, -math.inf)
    if mask is None:
        return scores
    if mask.dtype is DType.bool:
        return scores + where(Term(builder, mask), scores.lift(0), -math.inf)
    return scores + unrounded(context, mask)


def _attention(
    context: Context,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    *,
    scale: Number | None,
    enable_gqa: bool = True,
) -> Value:
    if dropout:
        raise DeclinedError("its dropout is random; call .eval() on the model")
    builder, (*leading, queries, width) = context.builder, context.result.shape
    if 0 in (*key.shape[:-2], *value.shape[:-2]):  # The result's sizes only show that at run time.
        builder.demand_equal(sizes.product(leading), 0)
        return builder.full(context.result.shape, 0, context.result.dtype)
    *batch, heads = leading or [1]
    depth, keys = query.shape[-1], key.shape[-2]
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(max(depth, 1))
    suits_kernel = compute_dtype(query.dtype) in FLOATS and 0 not in (depth, keys)
    if not suits_kernel or not isinstance(scale, int | float):
        scores = _scores(context, query, key, mask, causal, scale)
        weights = safe_softmax(scores, [scores.value.rank - 1])
        return finish(context, matmul(weights, _with_heads(builder, value, heads)))
    query, key, value = (operand(context, x).value for x in (query, key, value))
    if query.dtype is DType.float64:  # The kernel would round the scale.
        query, scale = builder.pointwise("mul", query, scale), 1
    if mask and mask.dtype is not DType.bool:
        mask = unrounded(context, mask).value

    def batched(source: Value, *shape: Size) -> Value:
        spread = builder.broadcast(source, (*batch, *shape))
        return builder.reshape(spread, (sizes.product(batch), *shape))

    shared = _heads(key.shape)
    if shared != _heads(value.shape) or heads % shared != 0:
        key, value = (_with_heads(builder, x, heads) for x in (key, value))
        shared = heads
    operands = [
        batched(query, heads, queries, depth),
        batched(key, shared, keys, depth),
        batched(value, shared, keys, width),
    ]
    if mask:
        operands.append(batched(mask, heads, queries, keys))
    output = builder.apply(Attention(float(scale), causal), *operands)
    output = swap(builder, builder.reshape(output, (*batch, queries, heads, width)), -2, -3)
    return finish(context, Term(builder, output).reshape(context.result.shape))


def _flash_attention(
    context: Context,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: Number | None,
) -> Lowered:
    """Also returns each row's log-sum-exp, or 0 if the row sees no key.

    The hot kernel does not give that, so it is computed separately, and dropped if it is unused.
    """
    output = _attention(context, query, key, value, attn_mask, dropout, causal, scale=scale)
    scores = _scores(context, query, key, attn_mask, causal, scale)
    last = [scores.value.rank - 1]
    peak = scores.reduce("max", last)
    logarithm = peak + (scores - peak).map("exp").reduce("add", last).map("log")
    return output, where(peak.equals(-math.inf), 0, logarithm).reshape(scores.shape[:-1]).value


TABLE: Table = {
    "scaled_dot_product_attention": _attention,
    "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
}

RULES = Category("attention")


def _in_eager_layout(x: Tensor) -> Tensor:
    """Lays a result out by position and then by head, since models go on to view it that way."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


@RULES.rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and each row's log-sum-exp. Both are 0 for a row that sees no key.

    PyTorch's rule returns the weights as the second result, which makes the gradients wrong.
    """
    if dropout:
        raise DeclinedError("it does not take dropout; call eval() on the model")
    wide, group = torch.promote_types(query.dtype, torch.float32), query.size(1) // key.size(1)
    key, value = (x.to(wide).repeat_interleave(group, 1) for x in (key, value))
    scores = query.to(wide) @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + attn_mask
    if causal:
        is_later = torch.arange(key.size(2)) > torch.arange(query.size(2)).unsqueeze(1)
        scores = scores.masked_fill(is_later, -math.inf)
    logarithm = scores.logsumexp(-1)
    sees_no_key = logarithm == -math.inf
    weights = scores.softmax(-1).masked_fill(sees_no_key.unsqueeze(-1), 0)
    output, logarithm = (weights @ value).to(query.dtype), logarithm.masked_fill(sees_no_key, 0)
    return _in_eager_layout(output), _in_eager_layout(logarithm)


GRADIENTS = Category("backward")


@GRADIENTS.rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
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
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """Recomputes the attention weights, so that the forward pass need not save them."""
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
    weight_grad = grad @ value.mT
    score_grad = weights * (weight_grad - (weights * weight_grad).sum(-1, keepdim=True)) * factor
    shared = [score_grad.mT @ query, weights.mT @ grad]
    if group != 1:
        shared = [torch.unflatten(x, 1, (key_heads, group)).sum(2) for x in shared]
    return tuple(_in_eager_layout(x.to(dtype)) for x in (score_grad @ key, *shared))
