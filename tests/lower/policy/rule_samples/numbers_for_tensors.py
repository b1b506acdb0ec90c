"""Calls of the overloads that take a number where the OpInfos give a tensor."""

import torch

_SORTED = torch.tensor([0.0, 2, 2, 3])

CALLS = [
    lambda: [torch.bucketize(2.0, _SORTED, right=right) for right in (False, True)],
    lambda: [torch.isin(_SORTED, 2, invert=invert) for invert in (False, True)],
    lambda: [torch.isin(number, _SORTED) for number in (1, 2)],
]
