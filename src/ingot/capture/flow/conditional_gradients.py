"""Finds the part of autograd's graph that a backward pass reaches on some paths only.

Eager does not run that part on the other paths. A trace runs it there on zeros.
"""

import contextlib
import functools
import graphlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow.derivatives import Dependence, dependence_of


def conditional_nodes(roots: Sequence[Any]) -> list[Any]:
    """A loop counts as running at least once."""
    nodes = torch_compat.graph_behind(roots)
    if not any(map(dependence_of, nodes)):
        return []
    inputs = {node: [x for x, _ in node.next_functions] for node in nodes}
    bits = {node: 1 << at for at, node in enumerate(nodes)}
    certain: dict[Any, int] = {None: 0}
    """For each node, the set of those that run whenever it does."""
    order = graphlib.TopologicalSorter(inputs).static_order()
    for node in filter(None, order):
        behind, dependence = [certain[x] for x in inputs[node]], dependence_of(node)
        if dependence and dependence.arms:
            behind = [_on_all_paths(dependence, dict(zip(dependence.tags, behind, strict=False)))]
        certain[node] = _union([bits[node], *behind])
    with torch_compat.without_function_modes():
        always = _union([certain[x.grad_fn] for x in roots if isinstance(x, Tensor)])
    return [x for x in nodes if not always & bits[x]]


def _on_all_paths(dependence: Dependence, behind: Mapping[Tensor, int]) -> int:
    by_arm = (
        _union(
            [
                *(behind.get(x, 0) for x in arm.tensors),
                *(_on_all_paths(x, behind) for x in arm.inner),
            ]
        )
        for arm in dependence.arms
    )
    return functools.reduce(operator.and_, by_arm)


def _union(sets: Sequence[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


@contextlib.contextmanager
def keeping_zeros(nodes: Sequence[Any]) -> Iterator[None]:
    """Has nodes give zeros for zeros even where their derivative is infinite, as that of `sqrt`."""
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_hook(_without_zero_times_infinity))
        yield


def _without_zero_times_infinity(gradients: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    if not (given := [x.detach().ne(0).any() for x in cotangents if x is not None]):
        return None
    is_reached = functools.reduce(operator.or_, given)
    return tuple(
        x if x is None else torch.where(is_reached | x.isfinite(), x, 0) for x in gradients
    )
