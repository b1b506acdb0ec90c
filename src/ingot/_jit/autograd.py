"""Has AOTAutograd functionalize and differentiate a function, and compiles the graphs it gives."""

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

_OPENED_BEFORE_THE_CUT = (
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
)
"""In pieces they need less of the forward pass, or can be computed again in place of saving it."""


@dataclass
class Compiled:
    run: Callable[..., Sequence[Any]] = field(init=False)
    mutated: Sequence[int] = ()
    """The positions of the arguments that it writes to."""
    merges_arguments: bool = False
    """Whether AOTAutograd found that they share memory, which it does not always get right."""
    graphs: dict[str, CompiledGraph] = field(default_factory=dict)
    """By role. The backward graph appears when it is first needed."""


def compile_function(
    function: torch.nn.Module,
    examples: Sequence[Any],
    compiler: GraphCompiler,
    before_compiling: Callable[[], None] = lambda: None,
) -> Compiled:
    """`function` takes and returns flat sequences."""
    compiled, plain_results = Compiled(), list[bool]()

    def compiling(role: str) -> Callable[[GraphModule, Sequence[Any]], Any]:
        def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Any:
            if role != "backward":
                before_compiling()
                compiled.mutated, is_plain = torch_compat.traced_interface()
                compiled.merges_arguments = len(inputs) < len(examples)
                plain_results.append(is_plain and len(inputs) == len(examples))
            compiled.graphs[role] = compiler.compile(module, role)
            return torch_compat.boxed(compiled.graphs[role].run)

        return compile_graph

    with ONE_TRACE_AT_A_TIME, _composites_whole(examples, compiler):
        compiled.run = torch_compat.aot_compile(
            function,
            examples,
            compiling("inference"),
            compiling("forward"),
            compiling("backward"),
            table_of(compiler.policy, _OPENED_BEFORE_THE_CUT) | faulty_write_checks(),
        )
    if "inference" in compiled.graphs and plain_results == [True]:
        # AOTAutograd's wrapper would have nothing to do, and takes longer than a small model.
        graph = compiled.graphs["inference"]
        requires_grad = any(getattr(x, "requires_grad", False) for x in examples)
        if graph.is_whole and not (requires_grad and torch.is_grad_enabled()):
            compiled.run = graph.run
    return compiled


def _composites_whole(
    examples: Sequence[Any], compiler: GraphCompiler
) -> contextlib.AbstractContextManager[None]:
    """Autograd knows a composite operator only by its parts, so only inference can keep one."""
    policy = compiler.policy
    disabled = (x for x in policy.disabled if isinstance(x, OpOverload))
    named = {*disabled, *policy.user_rules, *compiler.torch_executed}
    composites = sorted(filter(torch_compat.composite_kernel, named), key=str)
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)
    kept = [] if trains else list(filter(torch_compat.can_keep_whole, composites))
    asked = [x for x in composites if x not in policy.user_rules and torch_compat.is_functional(x)]
    if opened := [str(x) for x in asked if x not in kept]:
        warn_user(
            f"PyTorch opens {', '.join(opened)} before Ingot sees it, so it cannot be kept whole "
            "or left to PyTorch; name the operators that it consists of"
        )
    return contextlib.nullcontext() if trains else torch_compat.kept_whole(kept)
