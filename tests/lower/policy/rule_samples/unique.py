"""Distinct elements and slices. Few of PyTorch's samples have repeats."""

import functools
import itertools

import torch

ROWS = torch.tensor([[2.0, 0, 2, 2], [1, 1, 1, 1], [1, 1, 1, 1], [2, 0, 2, 2], [0, 3, 0, 0]])

CALLS = [
    functools.partial(function, ROWS, return_inverse=inverse, return_counts=counts, dim=dim)
    for function, inverse, counts, dim in itertools.product(
        (torch.unique, torch.unique_consecutive), (False, True), (False, True), (None, 0, -1)
    )
]
