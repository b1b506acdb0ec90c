"""What a `GradScaler` calls: on good and bad steps, when growth is due, and near overflow."""

import functools
import itertools

import torch

aten = torch.ops.aten


def _unscale(element, found):
    gradients = [torch.randn(3, 2), torch.tensor([1.0, element])]
    factor = torch.tensor([0.25])
    return aten._amp_foreach_non_finite_check_and_unscale(gradients, torch.tensor([found]), factor)


def _update(scale, good_steps, found):
    state = torch.tensor([scale]), torch.tensor([good_steps], dtype=torch.int32)
    return aten._amp_update_scale(*state, torch.tensor([found]), 2.0, 0.5, 3)


CALLS = [
    *(
        functools.partial(_unscale, *x)
        for x in itertools.product((2, torch.inf, torch.nan), (0.0, 1.0))
    ),
    *(functools.partial(_update, *x) for x in itertools.product((8.0, 3e38), (0, 2), (0.0, 1.0))),
]
