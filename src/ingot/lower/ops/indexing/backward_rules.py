"""Rules for the gradients of embeddings, masks and segments."""

import math

import torch
from torch import Tensor

from ingot.lower.lowering import DeclinedError
from ingot.lower.ops.indexing.segment_rules import Segments
from ingot.lower.ops.rule_helpers import in_float32
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("backward")

_SUM, _MEAN, _MAX = range(3)


@RULES.rule(aten.embedding_dense_backward.default)
@in_float32
def embedding_backward(
    gradient: Tensor, indices: Tensor, count: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    index, width = indices.reshape(-1), gradient.shape[-1]
    rows = gradient.reshape(index.shape[0], width)
    if by_frequency:
        uses = index.new_zeros(count).index_add(0, index, torch.ones_like(index))
        rows = rows / uses[index, None]
    if padding_idx >= 0:
        rows = torch.where(index[:, None] == padding_idx, 0, rows)
    return rows.new_zeros(count, width).index_add(0, index, rows)


def _bag_numbers(gradient: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """From the offsets, as the forward pass does not always keep them."""
    starts = offsets[: gradient.shape[0]]
    marks = starts.new_zeros(indices.shape[0] + 1).index_add(0, starts, torch.ones_like(starts))
    return marks[:-1].cumsum(0) - 1


@RULES.rule(aten._embedding_bag_backward.default)
@in_float32
def embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    bag_sizes: Tensor,
    winners: Tensor,
    count: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    if sparse or by_frequency:
        raise DeclinedError("sparse and scale_grad_by_freq are not supported; turn them off")
    members = bag_sizes[: gradient.shape[0], None]
    if mode == _MAX:
        shares = torch.where(members > 0, gradient, 0)
        table = gradient.new_zeros(count, gradient.shape[1])
        return table.scatter_add(0, torch.where(members > 0, winners, 0).long(), shares)
    shares = gradient / members.clamp(min=1) if mode == _MEAN else gradient
    rows = shares.index_select(0, _bag_numbers(gradient, indices, offsets))
    rows = rows if weights is None else rows * weights[:, None]
    return embedding_backward(rows, indices, count, padding_idx, False)


@RULES.rule(aten._embedding_bag_per_sample_weights_backward.default)
@in_float32
def embedding_bag_weights_backward(
    gradient: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    rows = gradient.index_select(0, _bag_numbers(gradient, indices, offsets))
    return torch.where(indices == padding_idx, 0, (rows * table.index_select(0, indices)).sum(1))


@RULES.rule(aten.masked_scatter_backward.default)
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    """What the mask does not choose lands in a spare element in front."""
    chosen, padded = mask.expand_as(gradient).reshape(-1), gradient.new_zeros(math.prod(shape) + 1)
    return padded.index_copy(0, chosen.cumsum(0) * chosen, gradient.reshape(-1))[1:].reshape(shape)


@RULES.rule(aten._segment_reduce_backward.default)
@in_float32
def segment_reduce_backward(
    gradient: Tensor,
    result: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> Tensor:
    segments = Segments(data, lengths, offsets)
    if reduce in ("sum", "mean"):
        return segments.spread(gradient if reduce == "sum" else gradient / segments.lengths)
    shares = segments.spread(gradient)
    if reduce == "prod":
        # Zeros and NaNs cannot be divided out of a product, so they are counted instead.
        zero, nan = data == 0, data.isnan()
        factors = torch.where(zero | nan, 1, data)
        others = segments.spread(segments.reduce(factors, "prod", initial)) / factors
        for special, value in ((zero, 0), (nan, math.nan)):
            count = segments.spread(segments.reduce(special.to(data.dtype), "sum"))
            others = torch.where(count > special, others * value, others)
        return shares * others
    wins = (data == segments.spread(result)) | data.isnan()
    ties = segments.spread(segments.reduce(wins.to(data.dtype), "sum"))
    # Eager divides only a positive gradient among equal extremes.
    return torch.where(wins, torch.where(shares > 0, shares / ties, shares), 0)
