"""Rules for convolutions that are another one in disguise."""

import torch
from torch import Tensor

from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category("convolution")


@RULES.rule(aten.conv_tbc.default)
def conv_tbc(source: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """Takes [time, batch, channels] and a filter [taps, inputs, outputs]."""
    result = torch.conv1d(source.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return result.permute(2, 0, 1)
