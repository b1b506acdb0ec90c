"""Compiles a backward graph when it first runs, for the form that its cotangents have then."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ingot import torch_compat
from ingot._jit.absent_gradients import dropping_unreached, prune, untie
from ingot._jit.graphs import CompiledGraph
from ingot.capture.program import tracing_alone
from ingot.errors import UnsupportedError

_CONTIGUOUS: dict[str, Any] = {"memory_format": torch.contiguous_format}
_GIVEN = "ingot_cotangents"
"""The key in an autograd node's `metadata` that tells which of its results have a cotangent."""


class Cotangent(enum.IntEnum):
    DENSE = enum.auto()
    BROADCAST = enum.auto()
    """As a `sum` gives it: one number, with strides of 0."""
    ABSENT = enum.auto()
    """The loss does not use the result. The graph gets a broadcast zero, for its sizes."""


class BackwardGraphs:
    def __init__(
        self, module: GraphModule, compile: Callable[[GraphModule], CompiledGraph]
    ) -> None:
        self._module, self._compile = module, compile
        self.compiled_for = functools.cache(self._compiled_for)

    def in_wrapper(self, positions: Sequence[int]) -> Callable[..., Any]:
        """The function that AOTAutograd's node calls, with zeros in place of absent cotangents.

        `positions` are those of the cotangents among the node's results.
        """
        parameters = self._module.graph.find_nodes(op="placeholder")
        places = list(map(parameters.index, _cotangents(self._module.graph)))

        def run(*inputs: Any) -> Any:
            require_unbatched([inputs[at] for at in places])
            is_given = torch_compat.running_node().metadata.get(_GIVEN)
            given, forms = list(inputs), [Cotangent.DENSE] * len(places)
            if is_given and len(places) == len(positions):  # A tensor subclass has several.
                for number, (at, position) in enumerate(zip(places, positions, strict=True)):
                    if not is_given[position]:
                        given[at], forms[number] = _broadcast_like(given[at]), Cotangent.ABSENT
            return self.compiled_for(tuple(forms)).run(*given)

        return run

    def _compiled_for(self, forms: Sequence[Cotangent]) -> CompiledGraph:
        with tracing_alone():
            graph = Graph()
            graph.output(graph.graph_copy(self._module.graph, {}))
            by_node = dict(zip(_cotangents(graph), forms, strict=True))
            module = GraphModule(self._module, graph)
            flagged = prune(module, {x: form != Cotangent.ABSENT for x, form in by_node.items()})
            untie(module)
            for vector in (x for x, form in by_node.items() if form != Cotangent.DENSE and x.users):
                _take_as_broadcast(vector)
            module.recompile()
            compiled = self._compile(module)
        return replace(compiled, run=dropping_unreached(compiled.run, flagged))


def add_hook(node: Any, hook: Callable[[Sequence[Any], Sequence[Any]], Any]) -> None:
    """Like `register_hook`, which costs as much as a small kernel. Ingot's own node has a list."""
    if (hooks := getattr(node, "cheap_hooks", None)) is None:
        node.register_hook(hook)
    else:
        hooks.append(hook)


def require_unbatched(cotangents: Sequence[Any]) -> None:
    if any(map(torch_compat.is_batched_cotangent, cotangents)):
        raise UnsupportedError(
            "a compiled backward pass takes no batch of cotangents, as of is_grads_batched or "
            "vectorize; jit the function that takes the gradient, or leave this one undecorated"
        )


def noting_absent_cotangents(
    run: Callable[..., Sequence[Any]], node_of: Callable[[Sequence[Any], Sequence[Any]], Any]
) -> Callable[..., Sequence[Any]]:
    """Only a hook on AOTAutograd's node can tell them from zeros."""

    def note(cotangents: Sequence[Any]) -> None:
        torch_compat.running_node().metadata[_GIVEN] = [x is not None for x in cotangents]

    def call(*inputs: Any) -> Sequence[Any]:
        results = run(*inputs)
        if node := node_of(inputs, results):
            node.register_prehook(note)
        return results

    return call


def _cotangents(graph: Graph) -> list[Node]:
    inputs = graph.find_nodes(op="placeholder")
    return [x for x in inputs if x.name.startswith("tangents") and "token" not in x.name]


def _take_as_broadcast(vector: Node) -> None:
    graph, users, dense = vector.graph, set(vector.users), vector.meta["val"]
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        filled = graph.call_function(torch.ops.aten.clone.default, (vector,), _CONTIGUOUS)
    vector.replace_all_uses_with(filled, users.__contains__)
    filled.meta, vector.meta = vector.meta, {"val": _broadcast_like(dense)}


def _broadcast_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_zeros(()).expand(tensor.shape)
