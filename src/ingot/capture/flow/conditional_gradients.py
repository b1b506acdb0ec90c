"""Finds the part of autograd's graph that a backward pass reaches on some paths only.

Eager does not run that part on the other paths. A trace runs it there on zeros.
"""

import contextlib
import functools
import graphlib
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow.derivatives import Dependence, is_ingots, joined_by


def conditional_nodes(roots: Sequence[Any], skipped: Collection[Dependence] = ()) -> list[Any]:
    """The loops that can tell whether they ran count as running, unless they are `skipped`."""
    nodes = torch_compat.graph_behind(roots)
    if not any(map(joined_by, nodes)):
        return []
    with torch_compat.without_function_modes():
        first = [_key(x) for x in roots if isinstance(x, Tensor)]
        inputs, pending = dict[Any, list[Any]](), list(first)
        for key in pending:
            if key not in inputs:
                inputs[key] = _inputs_of(key, skipped)
                pending += inputs[key]
    bits = {key: 1 << at for at, key in enumerate(inputs)}
    certain: dict[Any, int] = {}
    """For each node, the set of those that run whenever it does."""
    for key in graphlib.TopologicalSorter(inputs).static_order():
        combine = operator.and_ if _is_choice(key) else operator.or_
        certain[key] = bits[key] | functools.reduce(
            combine, [certain[x] for x in inputs[key]] or [0]
        )
    always = functools.reduce(operator.or_, map(certain.__getitem__, first))
    # The results of one branch share its choice, so on each path one of them may reach a node.
    joins = {key: x for key in inputs if (x := joined_by(key)) and x.dependence not in skipped}
    for owner in sorted({x.dependence for x in joins.values()}, key=lambda x: -x.number):
        results = [x for key, x in joins.items() if x.dependence is owner and always & bits[key]]
        paths = set.intersection(*(set(x.values) for x in results)) if results else set()
        with torch_compat.without_function_modes():
            by_path = [[certain[_key(x.values[at])] for x in results] for at in paths]
        reached = [functools.reduce(operator.or_, x) for x in by_path]
        always |= functools.reduce(operator.and_, reached or [0])
    return [x for x in nodes if not always & bits.get(_key(x), 0)]


def uncertain_loops(roots: Sequence[Any]) -> set[Dependence]:
    joins = filter(None, map(joined_by, torch_compat.graph_behind(roots)))
    return {x.dependence for x in joins if x.dependence.has_run}


def _key(value: Any) -> Any:
    """For a tensor, its node. A leaf may have none yet, so it goes by its `id`."""
    if isinstance(value, Tensor):
        return value.grad_fn or id(value)
    return next(map(id, torch_compat.leaves_of([value])), value)


def _is_choice(key: Any) -> bool:
    return bool((joined := joined_by(key)) and joined.values)


def _inputs_of(key: Any, skipped: Collection[Dependence]) -> list[Any]:
    if (joined := joined_by(key)) and joined.values:
        values = joined.before if joined.dependence in skipped else joined.values.values()
        return list(map(_key, values))
    return [_key(x) for x, _ in getattr(key, "next_functions", ()) if x]


@contextlib.contextmanager
def keeping_zeros(nodes: Sequence[Any]) -> Iterator[None]:
    """Has nodes give zeros for zeros even where their derivative is infinite, as that of `sqrt`."""
    passed_on: dict[int, tuple[Tensor, Tensor]] = {}
    """By `id`, the gradients that these nodes have made, each with whether its node was reached."""

    def is_reached_by(cotangent: Tensor) -> Tensor:
        # Looking at each cotangent would put a reduction between any two nodes, and stop fusion.
        known = passed_on.get(id(cotangent))
        return known[1] if known else cotangent.detach().ne(0).any()

    def without_zero_times_infinity(gradients: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        if not (given := [is_reached_by(x) for x in cotangents if x is not None]):
            return None
        is_reached = functools.reduce(operator.or_, given)
        kept = [x if x is None else torch.where(is_reached | x.eq(x), x, 0) for x in gradients]
        passed_on.update((id(x), (x, is_reached)) for x in kept if x is not None)
        return tuple(kept)

    with contextlib.ExitStack() as hooks:
        for node in (x for x in nodes if not is_ingots(x)):
            hooks.enter_context(node.register_hook(without_zero_times_infinity))
        yield
