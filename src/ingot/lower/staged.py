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
from torch.fx.experimental.symbolic_shapes import statically_known_true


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


def pullback(
    module: GraphModule,
    operands: Sequence[Any],
    wanted: Sequence[int],
    results: Sequence[int],
    cotangents: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of the `wanted` operands of a graph, given cotangents for some `results`."""
    is_nested = torch.is_grad_enabled()

    def leaf(x: Tensor) -> Tensor:
        return x.view_as(x) if is_nested and x.requires_grad else x.detach().requires_grad_()

    with torch.enable_grad(), torch.autograd.set_detect_anomaly(False), _DifferentiableCopies():
        given = [leaf(x) if at in wanted else x for at, x in enumerate(operands)]
        computed, leaves = module.forward(*given), [given[at] for at in wanted]
        pairs = [(computed[at], x) for at, x in zip(results, cotangents, strict=True)]
        if not (live := [(x, _shaped_like(vector, x)) for x, vector in pairs if x.requires_grad]):
            return [torch.zeros_like(x) for x in leaves]
        roots, vectors = zip(*live, strict=True)
        return _dense(
            torch.autograd.grad(roots, leaves, vectors, True, is_nested, materialize_grads=True)
        )


def _shaped_like(cotangent: Tensor, result: Tensor) -> Tensor:
    """A size from data gets a new symbol each time that it is computed."""
    for axis, pair in enumerate(zip(cotangent.shape, result.shape, strict=True)):
        if not statically_known_true(pair[0] == pair[1]):
            cotangent = cotangent.index_select(axis, torch.arange(pair[1]))
    return cotangent


class _DifferentiableCopies(torch.overrides.TorchFunctionMode):
    """Functional graphs express slice assignment with `aten.copy`, which has no derivative."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy.default:
            return torch.empty_like(args[0]).copy_(args[1])
        return func(*args, **kwargs or {})


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.contiguous() for x in tensors]


STAGED = (python_branch, python_loop)
