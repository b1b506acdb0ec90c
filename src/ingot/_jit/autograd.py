"""Runs AOTAutograd on a function, and compiles the functional graphs that it produces."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from ingot import torch_compat
from ingot._jit.graphs import CompiledGraph, GraphCompiler
from ingot.capture.functional import faulty_write_checks
from ingot.capture.program import ONE_TRACE_AT_A_TIME
from ingot.errors import warn_user
from ingot.lower.lowering import OpOverload
from ingot.lower.policy.table import table_of

aten = torch.ops.aten

_DECOMPOSED_BEFORE_MIN_CUT = (
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
)
"""Decomposed, these need fewer saved activations, or can be recomputed instead of saved."""


@dataclass
class CompiledFunction:
    run: Callable[..., Sequence[Any]] = field(init=False)
    mutated: Sequence[int] = ()
    """The positions of the arguments that the function writes to."""
    merges_arguments: bool = False
    """Whether AOTAutograd merged arguments that share memory, which it can get wrong."""
    graphs: dict[str, CompiledGraph] = field(default_factory=dict)
    """The graphs by role: inference, or forward and (once it is needed) backward."""


def compile_function(
    function: torch.nn.Module,
    examples: Sequence[Any],
    compiler: GraphCompiler,
    before_compiling: Callable[[GraphModule], None] = lambda _: None,
) -> CompiledFunction:
    """Compiles a function of flat sequences. `before_compiling` gets the graph, once traced."""
    compiled, needs_wrapper = CompiledFunction(), False

    def compiler_for(role: str) -> Callable[[GraphModule, Sequence[Any]], Any]:
        def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Any:
            nonlocal needs_wrapper
            if role != "backward":
                before_compiling(module)
                compiled.mutated, is_plain = torch_compat.traced_interface()
                compiled.merges_arguments = len(inputs) < len(examples)
                needs_wrapper = not is_plain or len(inputs) != len(examples)
            compiled.graphs[role] = compiler.compile(module, role)
            return torch_compat.boxed(compiled.graphs[role].run)

        return compile_graph

    with ONE_TRACE_AT_A_TIME, _keeping_composites_whole(examples, compiler):
        compiled.run = torch_compat.aot_compile(
            function,
            examples,
            compiler_for("inference"),
            compiler_for("forward"),
            compiler_for("backward"),
            table_of(compiler.policy, _DECOMPOSED_BEFORE_MIN_CUT) | faulty_write_checks(),
        )
    graph = compiled.graphs.get("inference")
    if graph and graph.is_whole and not needs_wrapper and not is_training(examples):
        # AOTAutograd's wrapper would have nothing to do, and takes longer than a small model.
        compiled.run = graph.run
    return compiled


def is_training(examples: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)


def _keeping_composites_whole(
    examples: Sequence[Any], compiler: GraphCompiler
) -> contextlib.AbstractContextManager[None]:
    """Stops PyTorch from decomposing the composite operators that the options name.

    Autograd differentiates a composite operator through its parts, so this works only in inference.
    """
    policy = compiler.policy
    disabled = (x for x in policy.disabled if isinstance(x, OpOverload))
    named = {*disabled, *policy.user_rules, *compiler.torch_executed}
    composites = sorted(filter(torch_compat.composite_kernel, named), key=str)
    trains = is_training(examples)
    kept = [] if trains else list(filter(torch_compat.can_preserve, composites))
    asked = [x for x in composites if x not in policy.user_rules and torch_compat.is_functional(x)]
    if decomposed := [str(x) for x in asked if x not in kept]:
        warn_user(
            f"PyTorch decomposes {', '.join(decomposed)} before Ingot sees it, so it cannot be "
            "kept whole or left to PyTorch; name the operators that it consists of"
        )
    return contextlib.nullcontext() if trains else torch_compat.undecomposed(kept)
