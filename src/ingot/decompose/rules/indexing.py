"""Rules for operators that pick or place elements."""

import torch
from torch import Tensor

from ingot.decompose.registry import Category
from ingot.frontend.lowering import DeclinedError

aten = torch.ops.aten
RULES = Category("indexing")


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
