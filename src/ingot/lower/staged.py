"""The nodes that stand for a model's own branches and loops in an FX graph.

Unlike PyTorch's `cond` and `while_loop`, they let sizes differ between arms and between rounds.
Each function here is a node's target, and also runs the node in PyTorch. Numbers pass as tensors.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule


def python_branch(
    condition: Any,
    then: GraphModule,
    otherwise: GraphModule,
    operands: Sequence[Any],
    by_size: bool,
) -> list[Tensor]:
    """Runs one of two graphs on `operands`. `by_size` tells if it asks about the inputs' sizes."""
    return _dense((then if condition else otherwise).forward(*operands))


def python_loop(
    body: GraphModule,
    initial: Sequence[Tensor],
    operands: Sequence[Any],
    count: Any,
    stops: bool,
    appended: Sequence[int],
) -> list[Tensor]:
    """Runs `body` on the round's number, the carried values and `operands`.

    The loop ends after `count` rounds, if that is not None; and with `stops`, as soon as the first
    carried value is not 0. At the positions `appended`, the body gives only the rows to add.
    """
    carried = _dense(initial)
    for number in itertools.count() if count is None else range(count):
        if stops and carried[0]:
            break
        results = _dense(body.forward(torch.tensor(number), *carried, *operands))
        carried = [
            torch.cat([carried[at], x]) if at in appended else x for at, x in enumerate(results)
        ]
    return carried


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.contiguous() for x in tensors]


STAGED = (python_branch, python_loop)
