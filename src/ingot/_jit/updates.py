"""Lets compiled code write a function's mutated inputs in place, as an optimizer's step needs.

AOTAutograd's graph returns their new values first, and its wrapper would copy each one back.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot import torch_compat

UPDATES = "ingot_updates"
"""The `meta` key that marks an input's new value. It has the name of that input."""


def mark_updates(module: GraphModule, mutated: Sequence[int]) -> None:
    """Gives each new value a node of its own, with the layout of the input that it replaces."""
    graph = module.graph
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    for position, given in enumerate(inputs[at] for at in mutated):
        with graph.inserting_before(output):
            node = graph.call_function(torch.ops.aten.copy.default, (given, results[position]))
        node.meta = {**results[position].meta, "val": given.meta["val"], UPDATES: given.name}
        results[position] = node
    output.args = (tuple(results),)
    module.recompile()


def updated_input(node: Node) -> str | None:
    return node.meta.get(UPDATES)


def applying_updates(
    run: Callable[..., Sequence[Any]], mutated: Sequence[int]
) -> Callable[..., Sequence[Any]]:
    """Takes the place of the wrapper. A result that is the input itself has been written."""
    count = len(mutated)

    def call(*inputs: Any) -> Sequence[Any]:
        results, targets = run(*inputs), [inputs[at] for at in mutated]
        for at in itertools.compress(range(count), map(operator.is_not, targets, results)):
            targets[at].detach().copy_(results[at])
        torch_compat.note_writes(targets)
        return results[count:]

    return call


def keeping_versions(
    run: Callable[..., Sequence[Any]], positions: Sequence[int]
) -> Callable[..., Sequence[Any]]:
    """A graph of eager's may hold these inputs, and would fail if their versions changed."""

    def call(*inputs: Any) -> Sequence[Any]:
        with torch_compat.uncounted_writes([inputs[at] for at in positions]):
            return run(*inputs)

    return call
