"""AOTAutograd, and autograd's graph."""

import contextlib
import inspect
import sys
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._functorch import aot_autograd, eager_transforms, pyfunctorch, vmap
from torch._functorch import config as autograd_config
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.export import _trace as export_trace
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils import checkpoint

from ingot.torch_compat.custom import plain_mutation
from ingot.torch_compat.operators import aten
from ingot.torch_compat.overrides import without_faulty_rules
from ingot.torch_compat.partitioner import minimum_cut
from ingot.torch_compat.patches import Patches
from ingot.torch_compat.tensors import is_fake, without_function_modes
from ingot.torch_compat.tracers import outside_traces

_KEEPING_DETACH: dict[OpOverload, Callable[..., Any]] = {
    aten.detach.default: lambda _: NotImplemented
}
"""2.14: a trace would make it an alias, which a gradient of the traced graph would pass."""
_ACCUMULATOR = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def aot_compile(
    module: Any,
    examples: Sequence[Any],
    inference: Callable[..., Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    decompositions: dict[OpOverload, Callable[..., Any]],
    before_partitioning: Callable[[GraphModule], None],
    after_partitioning: Callable[[GraphModule], None],
) -> Callable[..., Any]:
    """Traces a module with AOTAutograd, and hands its graphs to the three compilers.

    `after_partitioning` gets the backward graph, long before its compiler does.
    """

    def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        before_partitioning(joint)
        halves = minimum_cut(joint, *args, **kwargs)
        after_partitioning(halves[1])
        return halves

    without_dynamo: Any = torch.compiler.disable  # Dynamo may be watching when backward runs.
    # All versions: a tangent with its output's strides would lose elements where those overlap.
    # No saved tensor is overwritten, so a backward pass can be repeated.
    # A view costs nothing inside the backward graph, but a call of PyTorch if it is saved.
    settings = autograd_config.patch(
        guess_tangent_strides_as_outputs=False, donated_buffer=False, recompute_views=True
    )
    with without_faulty_rules(), plain_mutation(), settings:
        return aot_autograd.aot_module_simplified(
            module,
            examples,
            fw_compiler=forward,
            bw_compiler=without_dynamo(lambda *given: boxed(without_dynamo(backward(*given).run))),
            inference_compiler=inference,
            partition_fn=partition,
            decompositions=decompositions | _KEEPING_DETACH,
        )


def boxed(run: Callable[..., Any]) -> Any:
    """Wraps a function in AOTAutograd's boxed convention, which passes a list that may be freed."""

    def call(arguments: list[Any]) -> Any:
        return run(*arguments)

    vars(call).update(_boxed_call=True, run=run)
    return call


def run_formula(node: Any) -> None:
    """Runs the backward of one autograd node on made-up gradients, ignoring any failure."""
    given: list[Any] = [torch.empty(x.shape, dtype=x.dtype) for x in node._input_metadata]
    run = getattr(node, "apply", node)
    attempts = [given] if given else []
    if len(given) > 1:  # A formula may refuse a gradient for any result but the first.
        attempts.append([given[0], *[None] * (len(given) - 1)])
    for gradients in attempts:
        with contextlib.suppress(Exception):  # It may be the user's own `backward`.
            run(*gradients)


@dataclass(frozen=True)
class TracedInterface:
    """How AOTAutograd's graph differs from the function. Results exclude the mutated inputs."""

    mutated: Sequence[int] = ()
    needs_wrapper: bool = True
    """Whether there is more to do around the graph than to write the mutated inputs."""
    own: Sequence[int] = ()
    """The results whose gradients pass through the graph."""
    bases: Sequence[int] = ()
    """The results that are views of a tensor which the graph returns after the others."""
    roots: Sequence[int] = ()
    """Among the results and those bases, the ones that have cotangents."""
    count: int = 0
    """How many results there are."""
    cotangents: Sequence[int] = ()
    """Among the autograd node's results, which begin with the mutated inputs, those that do."""
    is_plain: bool = False
    """Whether nothing is mutated, each result is new, and saved tensors must stay unchanged."""


def traced_interface() -> TracedInterface:
    """That of the function being compiled."""
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    mutated = list(metadata.mutated_inp_runtime_indices)
    kinds = [x.output_type.name for x in metadata.output_info]
    wrapped = metadata.tokens or metadata.grad_enabled_mutation is not None
    subclasses = any(type(x).__name__ != "PlainTensorMeta" for x in metadata.subclass_inp_meta)
    written = [metadata.input_info[at] for at in mutated]
    reshapes = any(x.mutates_metadata or x.mutates_storage_metadata for x in written)
    aliases = mutated and any(x in ("alias_of_input", "is_input") for x in kinds)
    own = [at for at, x in enumerate(metadata.output_info) if x.requires_grad]
    own = [at for at in own if kinds[at] not in ("alias_of_input", "is_input")]
    bases = [at for at, x in enumerate(kinds) if x == "alias_of_intermediate_save_as_output"]
    roots = [at for at in own if not kinds[at].startswith("alias_of_intermediate")]
    roots += range(len(kinds), len(kinds) + len(bases))
    needs_wrapper = bool(wrapped or subclasses or reshapes or aliases)
    has_writes = any(x.mutates_data or x.mutates_metadata for x in metadata.input_info)
    is_unchecked = getattr(metadata, "num_tensors_saved_with_no_vc_check", 0)
    is_plain = set(kinds) <= {"non_alias", "unsafe_view_alias"}
    is_plain &= not (needs_wrapper or has_writes or is_unchecked)
    cotangents = [at for at, x in enumerate(written) if x.mutates_data and x.requires_grad]
    cotangents += (len(mutated) + at for at in roots)
    return TracedInterface(
        mutated, needs_wrapper, own, bases, roots, len(kinds), cotangents, is_plain
    )


def unviewed(tensor: torch.Tensor) -> torch.Tensor:
    """An autograd node may not return a view for in-place use, and would leak one that it saved."""
    return tensor.detach() if tensor._is_view() else tensor


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, less the Python that only `torch.func` needs."""
    whole: Any = function.apply
    native = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    is_transforming = torch._C._are_functorch_transforms_active
    return lambda *inputs: (whole if is_transforming() else native)(*inputs)


def compiled_node(result: torch.Tensor) -> Any:
    """The node of AOTAutograd's that a result came from, perhaps through views. None if none."""
    return _function_behind(result.grad_fn)


def writing_node(mutated: torch.Tensor) -> Any:
    """The node of AOTAutograd's whose result has just been copied into a tensor. None if none."""
    node = mutated.grad_fn
    while node and not node.name().endswith(("CopyBackwards", "CopySlices")):
        node = node.next_functions[0][0] if node.next_functions else None
    return node and _function_behind(node.next_functions[1][0])


def _function_behind(node: Any) -> Any:
    while node and not isinstance(node, torch.autograd.function.BackwardCFunction):
        node = node.next_functions[0][0]
    return node


def base_of(view: torch.Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return view._base


keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
"""Whether the backward pass under way retains its graph."""


def is_in_custom_function() -> bool:
    """Whether an `autograd.Function` runs. It disables forward AD; in 2.14 it leaves no frame."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def custom_backward(node: object) -> Any:
    """The user's `backward`, if an autograd node belongs to an `autograd.Function`."""
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return inspect.unwrap(vars(type(node))["_forward_cls"].backward) if is_custom else None


def graph_behind(values: Sequence[object]) -> list[Any]:
    """The autograd nodes that the gradients of `values` would flow through, in a fixed order."""
    with torch._C.DisableTorchFunction():
        seen = {x.grad_fn: None for x in values if isinstance(x, torch.Tensor) and x.grad_fn}
    nodes: list[Any] = list(seen)
    for node in nodes:
        for further, _ in node.next_functions:
            if further and further not in seen:
                seen[further] = None
                nodes.append(further)
    return nodes


def edges_behind(roots: Sequence[Any]) -> Iterator[tuple[Any, int]]:
    """Each node that gets a gradient from `roots`, with the number of the result that it is for."""
    yield from ((x.grad_fn, x.output_nr) for x in roots if isinstance(x, torch.Tensor))
    for node in graph_behind(roots):
        yield from node.next_functions


def backward_passes() -> Iterator[tuple[Sequence[Any], Sequence[Any]]]:
    """The outputs and `inputs` of each backward pass under way. No API tells.

    A GPU's nodes run on a thread of the engine, while the call that started them waits on another.
    """
    starter = torch.autograd.graph._engine_run_backward.__code__
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code is starter:
                yield frame.f_locals["t_outputs"], frame.f_locals["args"][3]


def saves_tensors(node: Any) -> bool:
    """Whether an autograd node may keep tensors, so that it cannot run twice."""
    return bool(custom_backward(node)) or any(x.startswith("_raw_saved_") for x in dir(node))


def zero_cotangent(node: Any, position: int) -> torch.Tensor:
    """Zeros for one result of an autograd node, with strides of 0."""
    like = node._input_metadata[position]
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)


def running_node() -> Any:
    return torch._C._current_autograd_node()


def future_hooks(result: torch.Tensor, first: Any) -> dict[int, Any]:
    """The table that gets any hooks which are registered on a new result, after `first`."""
    node: Any = result.grad_fn
    first.__torch_unserializable__ = True  # Or saving the result would warn.
    result._backward_hooks = hooks = OrderedDict({-1: first})
    node._register_hook_dict(result)
    return hooks


def leaves_of(nodes: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors whose `.grad` these autograd nodes accumulate."""
    return [x.variable for x in nodes if isinstance(x, _ACCUMULATOR)]


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    if not torch._C._is_torch_function_mode_enabled():
        return tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    with torch._C.DisableTorchFunction():
        return gradient_of(tensor)


def set_gradient(tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if not torch._C._is_torch_function_mode_enabled():
        tensor.grad = gradient
        return
    with torch._C.DisableTorchFunction():
        tensor.grad = gradient


def has_history(tensor: torch.Tensor) -> bool:
    """Whether a tensor has a `grad_fn` or hooks. It is fast enough for each weight of each call."""
    if tensor.grad_fn or tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        return True
    # An accumulator lives only while something holds it, and it holds its leaf in turn.
    return tensor._use_count() > 1 and has_hooks(tensor)  # type: ignore[attr-defined]


def has_hooks(tensor: torch.Tensor) -> bool:
    """Whether a leaf has hooks, or the node that accumulates its gradient has some from Python."""
    with outside_traces(), without_function_modes(), torch.enable_grad():
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            return True
        if not (tensor.requires_grad and tensor.is_leaf) or is_fake(tensor):
            return False
        node = torch.autograd.graph.get_gradient_edge(tensor).node
        # Only a handle gives access to the table of hooks.
        with node.register_hook(print) as after, node.register_prehook(print) as before:
            return any(len(x.hooks_dict_ref() or ()) > 1 for x in (after, before))


def is_differentiating() -> bool:
    """Whether forward-mode autograd, or a transform of `torch.func` that differentiates, is on."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    is_transformed = any(x.key().name in ("Grad", "Jvp") for x in levels)
    return is_transformed or forward_ad._current_level >= 0


def transform_depth() -> int:
    return len(torch._C._functorch.get_interpreter_stack() or ())


def forward_levels() -> int:
    """How many levels of forward-mode autograd are on."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    if not torch._C._is_fwd_grad_enabled() or forward_ad._current_level < 0:
        return 0
    return max(1, sum(x.key().name == "Jvp" for x in levels))


def without_forward_mode() -> contextlib.AbstractContextManager[Any]:
    return forward_ad._set_fwd_grad_enabled(False)


def below_jvp(
    function: Callable[[list[torch.Tensor]], torch.Tensor], tensors: Iterable[torch.Tensor]
) -> torch.Tensor:
    """Steps out of `torch.func.jvp`, if that is the innermost transform."""
    private = torch._C._functorch
    if not (levels := private.get_interpreter_stack()) or levels[-1].key().name != "Jvp":
        return function(list(tensors))
    transform: Any = pyfunctorch.retrieve_current_functorch_interpreter()
    unwrapped = [private._unwrap_for_grad(x, transform.level()) for x in tensors]
    with transform.lower():
        result = function(unwrapped)
    return private._wrap_for_grad(result, transform.level())


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it is at any level of `torch.func`."""
    private = torch._C._functorch
    while private.is_functorch_wrapped_tensor(tensor) and not private.is_batchedtensor(tensor):
        tensor = private.get_unwrapped(tensor)
    return private.is_batchedtensor(tensor)


def is_batched_cotangent(value: Any) -> bool:
    private = torch._C._functorch
    return value is not None and (
        private.is_legacy_batchedtensor(value) or private.is_batchedtensor(value)
    )


def is_mapping() -> bool:
    """Whether the innermost transform is `vmap`."""
    levels = torch._C._functorch.get_interpreter_stack()
    return bool(levels) and levels[-1].key().name == "Vmap"


def on_whole_batches(
    function: Callable[[list[torch.Tensor]], Sequence[torch.Tensor | None]],
    tensors: Iterable[torch.Tensor],
) -> list[torch.Tensor | None]:
    """Steps out of the innermost `vmap`. The function has its batch as the first axis."""
    mapping: Any = pyfunctorch.retrieve_current_functorch_interpreter()
    level, size, private = mapping.level(), mapping.batch_size(), torch._C._functorch
    unwrapped = [private._unwrap_batched(x, level) for x in tensors]
    with mapping.lower():
        results = function(
            [x.expand(size, *x.shape) if at is None else x.movedim(at, 0) for x, at in unwrapped]
        )
    return [None if x is None else private._add_batch_dim(x, 0, level) for x in results]


def needs_gradient(tensor: torch.Tensor) -> bool:
    """Whether it does at any level of `torch.func`, or beneath them; or may have a tangent."""
    if forward_levels():
        return tensor.is_floating_point() or tensor.is_complex()
    while not tensor.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def exporting_below_autograd() -> contextlib.AbstractContextManager[Any]:
    """Has export record what autograd runs, and not the calls that it is given. All versions."""

    def below(function: Any, **options: Any) -> Any:
        options.update(pre_dispatch=False, decomposition_table=_KEEPING_DETACH)
        return make_fx(function, **options)

    return mock.patch.object(export_trace, "make_fx", below)


def recomputing_under(mode: Any) -> contextlib.AbstractContextManager[Any]:
    """Has this thread's checkpoints recompute under a mode, which a backward pass leaves."""
    original, thread = checkpoint._CheckpointFrame.__init__, threading.get_ident()

    def initialize(frame: Any, recompute: Callable[..., Any], *rest: Any) -> None:
        def under_mode(*args: Any) -> Any:
            # It is ended by an exception, which leaves export's stack of modules unbalanced.
            modules = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", {})
            with mode, mock.patch.dict(modules):
                return recompute(*args)

        original(frame, under_mode if threading.get_ident() == thread else recompute, *rest)

    return mock.patch.object(checkpoint._CheckpointFrame, "__init__", initialize)


@contextlib.contextmanager
def transform_arguments(change: Callable[[Any], Any]) -> Iterator[None]:
    """Maps the tensors that `torch.func` wraps in this thread, which no mode sees. All versions."""
    thread = threading.get_ident()

    def mapping(wrap: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, *rest: wrap(change(x) if threading.get_ident() == thread else x, *rest)

    with Patches() as patch:
        for module, name in ((eager_transforms, "_wrap_for_grad"), (vmap, "_add_batch_dim")):
            patch.entry(vars(module), name, mapping(vars(module)[name]))
        yield


def custom_function_arguments(
    change: Callable[[Any], Any],
) -> contextlib.AbstractContextManager[Any]:
    """Maps this thread's arguments to `autograd.Function`s, which no mode sees. All versions."""
    owner: Any = torch.autograd.Function
    # Before 2.14, `apply` is Python that calls its base's, even if it was bound before the patch.
    if isinstance(vars(owner)["apply"], classmethod):
        owner = owner.__base__
    original, thread = inspect.getattr_static(owner, "apply"), threading.get_ident()

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            args, kwargs = change(args), {name: change(x) for name, x in kwargs.items()}
        return original.__get__(None, kind)(*args, **kwargs)

    return mock.patch.object(owner, "apply", classmethod(apply))
