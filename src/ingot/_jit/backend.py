"""The back end of `torch.compile`, which PyTorch finds through the package's entry point."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ingot import torch_compat
from ingot._jit.absent_gradients import tie_functions
from ingot._jit.autograd import compile_function
from ingot._jit.graphs import GraphCompiler
from ingot._jit.hazards import SHARED_MEMORY, Hazards
from ingot._jit.higher_order import refusing
from ingot.errors import IngotError, UnsupportedError
from ingot.options import JitOptions


def compile_graph(
    module: GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise IngotError(f"Ingot has no mode {mode!r}; leave `mode` out, and use `options`")
    parsed = JitOptions.for_live_weights(options or {})

    @functools.cache
    def report(reason: str) -> None:
        if not parsed.fallback:
            raise UnsupportedError(f"with fallback=False, Ingot cannot run this call: {reason}")
        logging.getLogger("ingot").warning("Ingot leaves a call to PyTorch: %s", reason)

    forward: Callable[..., Any] = module.forward
    if reason := _reason_to_refuse(module, examples):
        report(reason)
        return forward
    if any("autograd_function" in str(x.target) for x in module.graph.nodes):
        output = module.graph.output_node()
        with module.graph.inserting_before(output):
            module.graph.call_function(tie_functions, output.args)
    try:
        compiled = compile_function(module, examples, GraphCompiler(parsed))
    except UnsupportedError as error:
        if not parsed.fallback:
            raise
        report(str(error))
        return forward
    if compiled.merges_arguments:
        report(SHARED_MEMORY)
        return forward
    tensors = {at: x for at, x in enumerate(examples) if isinstance(x, torch.Tensor)}
    uses_offsets = any("as_strided" in str(node.target) for node in module.graph.nodes)
    offsets = {at: int(x.storage_offset()) for at, x in tensors.items()} if uses_offsets else {}
    hazards = Hazards(compiled.mutated, offsets)

    def training(*arguments: Any) -> Any:
        results = compiled.run(*arguments)
        if node := compiled.node_of(arguments, results):
            reason = "PyTorch forbids that under torch.compile; use ingot.jit in its place"
            refusing(node, reason, arguments)
        return results

    run = training if "forward" in compiled.graphs else compiled.run

    def guarded(*arguments: Any) -> Any:
        if reason := hazards.found_in(arguments):
            report(reason)
            return module.forward(*arguments)
        return run(*arguments)

    return guarded if hazards else run


def _reason_to_refuse(module: GraphModule, examples: Sequence[Any]) -> str | None:
    """Finds what Dynamo can put in a graph, but a back end that retraces it would get wrong."""
    calls = (node.target for node in module.graph.nodes if node.op.startswith("call"))
    names = {getattr(target, "__name__", target) for target in calls}
    if not names.isdisjoint(torch_compat.ASSIGNS_DATA):
        return "it assigns to .data; write .data.copy_(...) instead"
    # Dynamo makes a float from Python's `random` an input, traced as float32 but passed as float64.
    for node, example in zip(module.graph.nodes, examples, strict=False):
        is_float = isinstance(example, torch.Tensor) and example.is_floating_point()
        if is_float and node.name.startswith("random_value_"):
            return "it draws random numbers outside PyTorch; draw them with torch.rand or its like"
    return None
