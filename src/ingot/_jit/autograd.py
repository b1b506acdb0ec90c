"""Runs AOTAutograd on a function, and compiles the functional graphs that it produces."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ingot import torch_compat
from ingot._jit.backward import BackwardGraphs, noting_absent_cotangents
from ingot._jit.graphs import CompiledGraph, GraphCompiler
from ingot._jit.halves import Wiring, joined
from ingot._jit.partition import is_free, tensors_of
from ingot._jit.updates import applying_updates, mark_updates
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
    interface: torch_compat.TracedInterface = field(default_factory=torch_compat.TracedInterface)
    unused: Sequence[int] = ()
    """The positions of the arguments for which `run` takes None."""
    checks_overlap: bool = False
    """Whether `run` itself raises, before any write, if a mutated argument overlaps another."""
    merges_arguments: bool = False
    """Whether AOTAutograd merged arguments that share memory, which it can get wrong."""
    graphs: dict[str, CompiledGraph] = field(default_factory=dict)
    """The graphs by role: inference, or forward and (once it is needed) backward."""

    @property
    def mutated(self) -> Sequence[int]:
        """The positions of the arguments that the function writes to."""
        return self.interface.mutated

    def node_of(self, inputs: Sequence[Any], results: Sequence[Any]) -> Any:
        """The autograd node of a call; None if it has none."""
        if own := self.interface.own:
            return torch_compat.compiled_node(results[own[0]])
        written = (self.mutated[at] for at in self.interface.cotangents if at < len(self.mutated))
        return next(filter(None, (torch_compat.writing_node(inputs[at]) for at in written)), None)


def compile_function(
    function: torch.nn.Module,
    examples: Sequence[Any],
    compiler: GraphCompiler,
    before_compiling: Callable[[GraphModule], None] = lambda _: None,
    differentiates: bool = False,
) -> CompiledFunction:
    """Compiles a function of flat sequences. `before_compiling` gets the graph, once traced.

    `differentiates` tells that the function takes gradients itself.
    """
    compiled, needs_wrapper, unused = CompiledFunction(), False, list[int]()
    backward_graphs: list[GraphModule] = []
    wiring: Wiring | None = None

    def prepare(module: GraphModule) -> None:
        _remove_profiling(module)
        _cancel_transposes(module, in_results=False)
        before_compiling(module)

    def compile_role(role: str, module: GraphModule) -> CompiledGraph:
        compiled.graphs[role] = compiler.compile(module, role, differentiates)
        return compiled.graphs[role]

    def compile_first(role: str, module: GraphModule, inputs: Sequence[Any]) -> Any:
        nonlocal needs_wrapper, wiring
        if role == "inference":
            prepare(module)
        interface = compiled.interface = torch_compat.traced_interface()
        compiled.merges_arguments = len(inputs) < len(examples)
        needs_wrapper = interface.needs_wrapper or len(inputs) != len(examples)
        if role == "forward" and interface.is_plain and not needs_wrapper:
            wiring = Wiring.between(module, backward_graphs[0], len(interface.roots))
        needs_wrapper |= role == "forward" or _is_unsafe_to_return(module, examples)
        if not needs_wrapper:
            mark_updates(module, compiled.mutated)
            given = enumerate(module.graph.find_nodes(op="placeholder"))
            unused.extend(at for at, x in given if not x.users and _is_static(x))
        return torch_compat.boxed(compile_role(role, module).run)

    def compile_backward(module: GraphModule) -> CompiledGraph:
        _cancel_transposes(module, in_results=True)
        _own_summed_results(module)
        return compile_role("backward", module)

    def backward_of_wrapper(module: GraphModule, _inputs: Sequence[Any]) -> Any:
        graphs = BackwardGraphs(module, compile_backward)
        return torch_compat.boxed(graphs.in_wrapper(compiled.interface.cotangents))

    trains = differentiates or is_training(examples)
    with ONE_TRACE_AT_A_TIME, _keeping_composites_whole(trains, compiler):
        compiled.run = torch_compat.aot_compile(
            function,
            examples,
            functools.partial(compile_first, "inference"),
            functools.partial(compile_first, "forward"),
            backward_of_wrapper,
            table_of(compiler.policy, _DECOMPOSED_BEFORE_MIN_CUT) | faulty_write_checks(),
            prepare,
            backward_graphs.append,
        )
    if wiring and compiled.graphs["forward"].is_whole:
        backward = BackwardGraphs(backward_graphs[0], compile_backward)
        forward, has_numbers = compiled.graphs["forward"], not all(map(torch.is_tensor, examples))
        compiled.run = joined(forward, backward, wiring, compiled.interface, has_numbers)
    elif len(compiled.interface.cotangents) > 1:
        compiled.run = noting_absent_cotangents(compiled.run, compiled.node_of)
    graph = compiled.graphs.get("inference")
    if graph and graph.is_whole and not needs_wrapper:
        # AOTAutograd's wrapper takes longer than a small model, and would copy each update.
        mutated = compiled.mutated
        compiled.run = applying_updates(graph.run, mutated) if mutated else graph.run
        compiled.unused, compiled.checks_overlap = unused, 0 < graph.updates == len(mutated)
    return compiled


def _remove_profiling(module: GraphModule) -> None:
    """Drops the ranges of `record_function`, which an optimizer has, and fusion would blur."""
    for node in reversed(module.graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler" and not node.users:
            module.graph.erase_node(node)


def _cancel_transposes(module: GraphModule, in_results: bool) -> None:
    """The gradients of `linear` transpose twice, and each view outside a segment costs a call.

    What a function returns stays a view, since AOTAutograd has already noted its aliases.
    """
    for outer in module.graph.find_nodes(op="call_function", target=aten.t.default):
        (inner,) = outer.all_input_nodes
        if inner.target is aten.t.default:
            (source,) = inner.all_input_nodes
            outer.replace_all_uses_with(source, lambda user: in_results or user.op != "output")
            for node in (outer, inner):
                if not node.users:
                    module.graph.erase_node(node)


def _own_summed_results(module: GraphModule) -> None:
    """A bias's gradient is a view of a sum. As a copy, the segment gives it in its final shape."""
    for view in module.graph.find_nodes(op="call_function", target=aten.view.default):
        total, is_result = view.all_input_nodes[0], [x.op for x in view.users] == ["output"]
        if is_result and total.target is aten.sum.dim_IntList and len(total.users) == 1:
            view.target = aten.view_copy.default


def _is_unsafe_to_return(module: GraphModule, examples: Sequence[Any]) -> bool:
    """Whether a result is a view of an input that needs a gradient, which it would inherit."""
    pending = module.graph.output_node().all_input_nodes
    for node in pending:
        pending += node.all_input_nodes if is_free(node) and tensors_of([node]) else ()
    pairs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=False)
    return is_training([x for node, x in pairs if node in pending])


def _is_static(node: Node) -> bool:
    """Whether an input gives no symbol its value."""
    return not torch_compat.symbols_in(node.meta.get("val"))


def is_training(examples: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)


def _keeping_composites_whole(
    trains: bool, compiler: GraphCompiler
) -> contextlib.AbstractContextManager[None]:
    """Stops PyTorch from decomposing the composite operators that the options name.

    Autograd differentiates a composite operator through its parts, so this works only in inference.
    """
    policy = compiler.policy
    disabled = (x for x in policy.disabled if isinstance(x, OpOverload))
    named = {*disabled, *policy.user_rules, *compiler.torch_executed}
    composites = sorted(filter(torch_compat.composite_kernel, named), key=str)
    kept = [] if trains else list(filter(torch_compat.can_preserve, composites))
    asked = [x for x in composites if x not in policy.user_rules and torch_compat.is_functional(x)]
    if decomposed := [str(x) for x in asked if x not in kept]:
        warn_user(
            f"PyTorch decomposes {', '.join(decomposed)} before Ingot sees it, so it cannot be "
            "kept whole or left to PyTorch; name the operators that it consists of"
        )
    return contextlib.nullcontext() if trains else torch_compat.undecomposed(kept)
