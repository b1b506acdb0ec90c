"""Rules for operators that pick or place elements."""

import torch
from torch import Tensor

from ingot.lower.lowering import DeclinedError
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category(
    "indexing",
    curated="""
        _unsafe_index _unsafe_index_put _unsafe_masked_index _unsafe_masked_index_put_accumulate
        diagonal_scatter embedding index_add index_copy index_fill index_select masked_fill
        select_scatter slice_scatter take tril triu
    """,
)


@RULES.rule(aten.select.int)
def select(source: Tensor, dim: int, index: int) -> Tensor:
    """For an index that is read from a tensor, which no view can express."""
    position = torch.full((1,), index, dtype=torch.int64)
    picked: Tensor = aten.index.Tensor(source, [None] * (dim % source.ndim) + [position])
    return picked.squeeze(dim)


@RULES.rule(aten.one_hot.default)
def one_hot(classes: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes == -1:
        raise DeclinedError("the number of classes depends on the data; pass num_classes")
    every = torch.arange(num_classes)
    # Looking the classes up makes one that is out of range an error, as it is in eager.
    checked = every.index_select(0, classes.reshape(-1)).reshape(classes.shape)
    return (checked.unsqueeze(-1) == every).long()


@RULES.rule(aten.masked_scatter.default)
def masked_scatter(base: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    base, mask = aten.broadcast_tensors([base, mask])
    chosen = mask.reshape(-1)
    # An element that is not chosen reads the spare one, which exists even if the source is empty.
    padded = torch.cat([source.new_zeros(1), source.reshape(-1)])
    taken = padded.index_select(0, chosen.cumsum(0) * chosen)
    return torch.where(mask, taken.reshape(base.shape), base)


@RULES.rule(aten.put.default)
def put(base: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    written = base.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate)
    return written.reshape(base.shape)


@RULES.rule(aten.embedding_renorm.default)
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """A row that is named twice is written twice, with the same values."""
    used = indices.reshape(-1)
    rows = weight[used]
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True).double()
    scales = torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    return weight.index_put([used], rows * scales.to(weight.dtype))
