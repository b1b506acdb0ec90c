"""Scaled dot-product attention."""

import math

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.hot_ops import Attention
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, DeclinedError, Lowered, Number
from ingot.lower.ops.common import finish, operand, table, unrounded
from ingot.lower.ops.creation.factories import diagonal_number
from ingot.lower.ops.layers.normalization import safe_softmax
from ingot.lower.ops.linalg.products import multiply
from ingot.lower.ops.movement.views import repeat_each, swap
from ingot.lower.ops.terms import Term, computing, where


def _heads(shape: Shape) -> Size:
    return shape[-3] if len(shape) > 2 else 1


def _with_heads(builder: Builder, source: Value, heads: Size) -> Value:
    """Repeats each head for the group of queries that shares it."""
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
    scores = multiply(operand(context, query), swap(builder, key, -1, -2)) * factor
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
    *batch, heads = leading or [1]
    depth, keys = query.shape[-1], key.shape[-2]
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(max(depth, 1))
    suits_kernel = computing(query.dtype) is DType.float32 and 0 not in (depth, keys)
    if not suits_kernel or not isinstance(scale, int | float):
        scores = _scores(context, query, key, mask, causal, scale)
        weights = safe_softmax(scores, [scores.value.rank - 1])
        return finish(context, multiply(weights, _with_heads(builder, value, heads)))
    query, key, value = (operand(context, x).value for x in (query, key, value))
    if mask and mask.dtype is not DType.bool:
        mask = unrounded(context, mask).value

    def batched(source: Value, *shape: Size) -> Value:
        spread = builder.broadcast(source, (*batch, *shape))
        return builder.reshape(spread, (sizes.product(batch), *shape))

    shared = _heads(key.shape)
    if shared != _heads(value.shape) or heads % shared != 0:
        key, value = (_with_heads(builder, x, heads) for x in (key, value))
        shared = heads
    mixed = builder.apply(
        Attention(float(scale), causal),
        batched(query, heads, queries, depth),
        batched(key, shared, keys, depth),
        batched(value, shared, keys, width),
        *([batched(mask, heads, queries, keys)] if mask else []),
    )
    mixed = swap(builder, builder.reshape(mixed, (*batch, queries, heads, width)), -2, -3)
    return finish(context, Term(builder, mixed).reshape(context.result.shape))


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
    """The second result is the logarithm of each row's sum, or 0 if the row sees no key.

    The kernel does not give it, so it is computed apart, and dropped unless the model uses it.
    """
    mixed = _attention(context, query, key, value, attn_mask, dropout, causal, scale=scale)
    scores = _scores(context, query, key, attn_mask, causal, scale)
    last = [scores.value.rank - 1]
    peak = scores.reduce("max", last)
    logarithm = peak + (scores - peak).map("exp").reduce("add", last).map("log")
    return mixed, where(peak.equals(-math.inf), 0, logarithm).reshape(scores.shape[:-1]).value


TABLE = table(
    {
        "scaled_dot_product_attention": _attention,
        "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
    }
)
