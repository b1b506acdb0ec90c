"""Calls for histograms: with weights, a range, one value only, and no value at all."""

import torch

_EDGES = torch.tensor([-1.0, -0.2, 0.0, 1.0])
_VALUES = torch.tensor([-2.0, -1.0, -0.2, 0.3, 1.0, torch.nan])

CALLS = [
    lambda: torch.histogram(_VALUES, _EDGES, weight=torch.rand(6), density=True),
    lambda: torch.histogram(_VALUES, 4, range=(-1.0, 1.0)),
    lambda: torch.histogram(torch.ones(3), 3),
    lambda: torch.histogram(torch.ones(0), 3),
]
