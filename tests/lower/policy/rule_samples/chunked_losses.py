"""The losses that PyTorch computes a chunk of the batch at a time, in versions that have them."""

from functools import partial

import torch
from torch.nn import functional


def chunked(reduction):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    inputs = torch.randn(5, 4), torch.randn(3, 4), torch.tensor([0, 2, -100, 1, 1])
    weight = torch.rand(3)
    functional.linear_cross_entropy(*inputs, weight=weight, reduction=reduction, options=options)


REDUCTIONS = ("mean", "sum", "none") if hasattr(torch.nn, "LinearCrossEntropyOptions") else ()
CALLS = [partial(chunked, reduction) for reduction in REDUCTIONS]
