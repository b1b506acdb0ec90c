"""Calls of the random operators, with enough draws to compare their distributions."""

from functools import partial

import torch

aten = torch.ops.aten
_LIKE = torch.zeros(4000)
_CHANCES = torch.linspace(0, 0.7, 4000)

CALLS = [
    partial(aten.uniform, _LIKE, -1, 3),
    partial(aten.normal_functional, _LIKE, 1, 2),
    partial(torch.normal, 1.0, _CHANCES),
    partial(torch.normal, _CHANCES, 2.0),
    partial(torch.normal, _CHANCES, _CHANCES),
    partial(torch.normal, 1.0, 2.0, _LIKE.shape),
    partial(aten.log_normal, _LIKE, 0.5, 1.5),
    partial(aten.exponential, _LIKE, 3),
    partial(aten.geometric, _LIKE, 0.3),
    partial(aten.cauchy, _LIKE, 1, 2),
    partial(aten.bernoulli.default, _CHANCES),
    partial(aten.bernoulli.p, _LIKE, 0.2),
    partial(aten.bernoulli.Tensor, _LIKE, _CHANCES),
    partial(aten.native_dropout, _CHANCES, 0.3, True),
    partial(getattr(aten.random, "from"), _LIKE, -3, 4),
    partial(aten.random.default, _LIKE.byte()),
    partial(aten.random.to, _LIKE, 5),
    partial(torch.randperm, 4000),
    partial(torch.multinomial, torch.tensor([1.0, 0, 5, 2]), 4000, True),
    *(partial(torch._standard_gamma, _LIKE + shape) for shape in (0.3, 4)),
    partial(torch._sample_dirichlet, _LIKE.reshape(-1, 2) + torch.tensor([0.5, 3])),
    *(partial(torch.poisson, _LIKE + rate) for rate in (2, 30)),
    *(
        partial(aten.rrelu_with_noise_functional, _CHANCES - 0.5, _LIKE, 0.1, 0.9, training)
        for training in (False, True)
    ),
]
