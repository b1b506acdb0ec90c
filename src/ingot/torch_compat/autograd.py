"""AOTAutograd and its minimum cut."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch import aot_autograd, partitioners
from torch._functorch import config as autograd_config
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from ingot.torch_compat.custom import plain_mutation
from ingot.torch_compat.operators import aten
from ingot.torch_compat.overrides import without_faulty_rules


def _minimum_cut(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A mutated input has changed by the time that backward runs, so only a copy may be saved."""
    graph, parameters = joint.graph, joint.graph.find_nodes(op="placeholder")
    mutated = [getattr(x, "mutated_input", None) for x in graph.output_node().meta["desc"]]
    for given in (x for x in parameters if x.meta["desc"] in mutated):
        with graph.inserting_after(parameters[-1]):
            copy = graph.call_function(aten.clone.default, (given,))
        with given.meta["val"].fake_mode:
            copy.meta = {"val": given.meta["val"].clone(), "recompute": CheckpointPolicy.MUST_SAVE}
        for user in [x for x in given.users if x is not copy and x.op != "output"]:
            if "as_strided" not in str(user.target):
                user.replace_input_with(given, copy)
    forward, backward = partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)
    _describe_replayed_draws(backward)
    return forward, backward


def _describe_replayed_draws(backward: GraphModule) -> None:
    """Under checkpointing, the cut repeats random operators, but forgets their results' types."""
    for node in backward.graph.nodes:
        if replays_draws(node.target) and "val" not in node.meta:
            given = (node.args[1:], node.kwargs)
            (operator, *args), kwargs = torch.fx.map_arg(given, lambda x: x.meta["val"])
            mode: Any = TracingContext.get().fake_mode
            with mode:
                node.meta["val"] = operator(*args, **kwargs)


def replays_draws(target: object) -> bool:
    """Whether it saves or restores the state of PyTorch's generator around a random operator."""
    return getattr(target, "__name__", "").endswith(("_and_save_rng_state", "_with_rng_state"))


def aot_compile(
    module: Any,
    examples: Sequence[Any],
    inference: Callable[..., Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    decompositions: dict[OpOverload, Callable[..., Any]],
) -> Callable[..., Any]:
    """Traces a module for the three compilers. A minimum cut chooses what backward finds saved."""
    unseen: Any = torch.compiler.disable  # Dynamo may be watching when backward runs.
    # A tangent with the strides of an output would lose elements where that one's windows overlap.
    dense_tangents = autograd_config.patch(guess_tangent_strides_as_outputs=False)
    with without_faulty_rules(), plain_mutation(), dense_tangents:
        return aot_autograd.aot_module_simplified(
            module,
            examples,
            fw_compiler=forward,
            bw_compiler=unseen(lambda *given: boxed(unseen(backward(*given).run))),
            inference_compiler=inference,
            partition_fn=_minimum_cut,
            decompositions=decompositions,
        )


def boxed(run: Callable[..., Any]) -> Any:
    """As AOTAutograd calls a graph: with a list, which it may empty to free memory sooner."""

    def call(arguments: list[Any]) -> Any:
        return run(*arguments)

    vars(call).update(_boxed_call=True, run=run)
    return call


def run_formula(node: Any) -> None:
    """Runs one node of autograd's graph on made-up gradients, if it has a formula for them."""
    given = [torch.empty(x.shape, dtype=x.dtype) for x in node._input_metadata]
    run = getattr(node, "apply", node)
    # A formula may refuse a gradient for a later result.
    for gradients in (given, [given[0], *[None] * len(given[1:])])[: len(given)]:
        with contextlib.suppress(Exception):
            run(*gradients)


def traced_interface() -> tuple[list[int], bool]:
    """Of the function being compiled: the inputs that it writes to, and whether its graph takes
    and returns just what it does."""
    about = TracingContext.get().fw_metadata
    assert about is not None
    mutated = list(about.mutated_inp_runtime_indices)
    wrapped = about.tokens or about.grad_enabled_mutation is not None
    subclasses = any(type(x).__name__ != "PlainTensorMeta" for x in about.subclass_inp_meta)
    return mutated, not (mutated or wrapped or subclasses)


def is_in_custom_function() -> bool:
    """An `autograd.Function` turns forward mode off while it runs. It may leave no frame."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_in_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def custom_backward(node: object) -> Any:
    """The Python behind a node of autograd's graph, if it is of an `autograd.Function`."""
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return inspect.unwrap(vars(type(node))["_forward_cls"].backward) if is_custom else None


def graph_behind(values: Sequence[object]) -> set[Any]:
    """The nodes of autograd's graph that gradients of these would pass."""
    pending = [x.grad_fn for x in values if isinstance(x, torch.Tensor) and x.grad_fn]
    seen = set(pending)
    while pending:
        further = {node for node, _ in pending.pop().next_functions if node} - seen
        seen |= further
        pending += further
    return seen


@contextlib.contextmanager
def custom_function_arguments(change: Callable[[Any], Any]) -> Iterator[None]:
    """Changes what this thread passes to an `autograd.Function`, which no mode gets to see."""
    owner: Any = torch.autograd.Function
    if isinstance(vars(owner)["apply"], classmethod):
        owner = owner.__base__  # Even an `apply` that was bound earlier goes on to this one's.
    original, thread = inspect.getattr_static(owner, "apply"), threading.get_ident()

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            args, kwargs = change(args), {name: change(x) for name, x in kwargs.items()}
        return original.__get__(None, kind)(*args, **kwargs)

    owner.apply = classmethod(apply)
    try:
        yield
    finally:
        owner.apply = original
