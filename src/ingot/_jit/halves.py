"""Joins a compiled forward and backward graph in an autograd node.

AOTAutograd's own node serves mutations, aliases and tensor subclasses too, and its Python takes
as long as a small model. This one serves the functions that have none of those.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ingot import torch_compat
from ingot._jit.backward import BackwardGraphs, Cotangent, require_unbatched
from ingot._jit.graphs import CompiledGraph

_without_dynamo: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable
"""Dynamo may be watching when a backward pass runs."""


@dataclass(frozen=True)
class Wiring:
    """Where the backward graph's inputs are among the forward graph's results."""

    numbers: Sequence[int]
    tensors: Sequence[int]

    @staticmethod
    def between(forward: GraphModule, backward: GraphModule, cotangents: int) -> "Wiring | None":
        """None unless the backward takes sizes, then tensors, and then contiguous cotangents."""
        results: Any = forward.graph.output_node().args[0]
        places = {getattr(x, "name", None): at for at, x in enumerate(results)}
        given = backward.graph.find_nodes(op="placeholder")
        saved, vectors = given[: len(given) - cotangents], given[len(given) - cotangents :]
        numbers = [x for x in saved if isinstance(x.meta.get("val"), torch_compat.Symbolic)]
        tensors = [x for x in saved if isinstance(x.meta.get("val"), Tensor)]
        fits = numbers + tensors == saved and all(x.name in places for x in saved)
        if not fits or not all(x.name.startswith("tangents") for x in vectors):
            return None
        if not all(_is_contiguous(x.meta["val"]) for x in vectors):
            return None
        return Wiring(*([places[x.name] for x in each] for each in (numbers, tensors)))


def _is_contiguous(x: Tensor) -> bool:
    strides = (x.stride(axis) == math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    return all(statically_known_true(a | (n == 1)) for a, n in zip(strides, x.shape, strict=True))


def joined(
    forward: CompiledGraph,
    backward: BackwardGraphs,
    wiring: Wiring,
    interface: torch_compat.TracedInterface,
    has_numbers: bool,
) -> Callable[..., Sequence[Any]]:
    """`has_numbers` tells whether some of the inputs are no tensors."""
    count, roots = interface.count, interface.roots
    constant = [at for at in range(count) if at not in roots]

    def pull_back(context: Any, *cotangents: Tensor | None) -> Any:
        require_unbatched(cotangents)
        given, forms = [*context.numbers, *context.saved_tensors], []
        for root in roots:
            if (vector := cotangents[root]) is None:
                vector, form = torch_compat.zero_cotangent(context, root), Cotangent.ABSENT
            elif vector.is_contiguous() or any(vector.stride()):
                vector, form = vector.contiguous(), Cotangent.DENSE
            else:
                form = Cotangent.BROADCAST
            given.append(vector)
            forms.append(form)
        if (graph := backward.compiled_for(tuple(forms))).is_whole:
            return tuple(graph.run(*given))
        with torch_compat.without_autocast():  # The trace has made its casts.
            return tuple(graph.run(*given))

    pull_back_once = once_differentiable(pull_back)

    class CompiledByIngot(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *inputs: Any) -> Any:
            results = forward.run(*inputs)
            context.set_materialize_grads(False)
            context.cheap_hooks = None if has_numbers else []
            context.numbers = [results[at] for at in wiring.numbers]
            context.save_for_backward(
                *map(torch_compat.unviewed, map(results.__getitem__, wiring.tensors))
            )
            outputs = [
                torch_compat.unviewed(x) if isinstance(x, Tensor) else x for x in results[:count]
            ]
            if constant:
                context.mark_non_differentiable(
                    *filter(torch.is_tensor, map(outputs.__getitem__, constant))
                )
            return tuple(outputs)

        @staticmethod
        @_without_dynamo
        def backward(context: Any, *cotangents: Tensor) -> Any:
            found = (pull_back_once if torch.is_grad_enabled() else pull_back)(context, *cotangents)
            for hook in context.cheap_hooks or ():
                found = hook(found, cotangents) or found
            return found

    return torch_compat.applier(CompiledByIngot)
