"""Makes an exported program functional, if possible without tracing it again.

A second trace takes longer than all the rest of capture, and most models only write over a
temporary, as in `x += y`, or switch gradients or autocast off.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from ingot import torch_compat
from ingot.capture.training import TRAINING_FLAGS
from ingot.errors import UnsupportedError
from ingot.lower.arguments import BoundCall, leaves
from ingot.lower.arithmetic import ARITHMETIC
from ingot.lower.lowering import OpOverload

aten = torch.ops.aten

_DROPOUTS = {aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default}
_KEEP_THEIR_DTYPE = frozenset(
    """
    add_ sub_ mul_ div_ neg_ abs_ exp_ sqrt_ clamp_ clamp_min_ clamp_max_ masked_fill_ detach_ tril_
    triu_ relu_ relu6_ leaky_relu_ elu_ silu_ sigmoid_ tanh_ hardtanh_ hardswish_ hardsigmoid_
    """.split()  # noqa: SIM905
)
"""Each gives what its functional form does, if no operand has a wider dtype than the first."""


def functionalized(program: ExportedProgram) -> ExportedProgram:
    if _all_plain(program.graph):
        return program
    rules = _rules_that_show_writes(program.graph) | faulty_write_checks()
    traced: ExportedProgram = program.run_decompositions(rules)
    return traced


def faulty_write_checks() -> dict[OpOverload, Callable[..., Any]]:
    """Rules that open nothing, but refuse what a trace would make functional wrongly."""
    return {aten.unfold_backward.default: _require_covering_windows}


def _require_covering_windows(
    windows: torch.Tensor, shape: Sequence[int], dim: int, size: int, step: int
) -> Any:
    """A write to the windows goes back by their gradient's formula, which zeroes all the rest."""
    if (
        shape
        and not torch_compat.is_in_backward()
        and windows.shape[dim % len(shape)] * size != shape[dim]
    ):
        raise UnsupportedError(
            "the model writes to windows of unfold that do not cover their tensor, which PyTorch "
            "traces wrongly; write to slices of the tensor instead"
        )
    return NotImplemented


def remove_simple_effects(module: GraphModule) -> None:
    """Spares `functionalized` its trace if all effects are simple. It changes the module."""
    if _all_plain(module.graph):
        return
    _alias_idle_dropout(module)
    if _all_plain(simpler := _without_simple_effects(module)):
        module.graph = simpler


def _all_plain(graph: Graph) -> bool:
    return all(map(_is_plain, graph.nodes))


def _is_plain(node: Node) -> bool:
    """Whether it neither mutates, wraps a graph, nor depends on which tensors share memory."""
    target = node.target
    if node.op != "call_function" or target is operator.getitem or target in ARITHMETIC:
        return True
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return False
    arguments = BoundCall.bind(target, node.args, node.kwargs).arguments
    pairs = zip(torch_compat.parameters(target), arguments, strict=True)
    # In training, norms update their statistics although their schemas do not say so.
    trains = any(p.name in TRAINING_FLAGS and x for p, x in pairs)
    return not (trains or torch_compat.mutates(target) or "as_strided" in str(target))


def _rules_that_show_writes(graph: Graph) -> dict[Any, Any]:
    """Opens the composite operators whose schemas hide a write, or a view that is written to."""
    calls = [x for x in graph.nodes if isinstance(x.target, OpOverload)]
    written = {memory for x in calls if torch_compat.mutates(x.target) for memory in memories(x)}

    def hides(call: Node) -> bool:
        if call.target is aten.instance_norm.default:
            return call.args[3] is not None and not _is_plain(call)
        given = {memory for x in call.all_input_nodes for memory in memories(x)}
        target: Any = call.target
        is_declared = target.is_view or torch_compat.mutates(target)
        return not (is_declared or written.isdisjoint(given.intersection(memories(call))))

    hiding: set[Any] = {x.target for x in calls if hides(x)}
    rules = torch.export.default_decompositions() if hiding else {}
    return {x: rules[x] for x in hiding if x in rules}


def _alias_idle_dropout(module: GraphModule) -> None:
    """In eval, eager's dropout returns its input. The tracer's copies it, hiding any write."""
    for node in module.graph.nodes:
        if node.target in _DROPOUTS and len(node.args) == 3 and not all(node.args[1:]):
            node.target, node.args = aten.alias.default, node.args[:1]


def _without_simple_effects(module: GraphModule) -> Graph:
    """A copy of the graph. What is not simple stays in it as it was."""
    graph = Graph()
    graph.output(_copy_into(graph, module, {}))
    places = {node: place for place, node in enumerate(graph.nodes)}
    sharers: defaultdict[StorageWeakRef, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.target is aten.alias.default:
            for own, source in zip(memories(node), memories(node.args[0]), strict=True):
                sharers[own] = sharers[source]
        if functional := _functional_form(node):
            earlier = [x for memory in memories(node) for x in sharers[memory]]
            is_temporary = all(x.op == "call_function" for x in earlier)
            read_later = any(places[user] > places[node] for x in earlier for user in x.users)
            if node.args[0] in earlier and is_temporary and not read_later:
                node.target = functional
        for memory in memories(node):
            sharers[memory].append(node)
    return graph


def _copy_into(graph: Graph, module: GraphModule, copies: dict[Node, Any]) -> Any:
    """Copies the nodes that `copies` lacks, with the bodies of idle wrappers in their place."""

    def copied(argument: Any) -> Any:
        return torch.fx.map_arg(argument, copies.__getitem__)

    for node in module.graph.nodes:
        if node in copies or node.op == "output":
            continue
        if wrapped := _wrapped_call(node):
            attribute, *operands = wrapped
            body = getattr(module, attribute.target)
            placeholders = body.graph.find_nodes(op="placeholder")
            bound = dict(zip(placeholders, copied(operands), strict=True))
            copies[node] = _copy_into(graph, body, bound)
        elif node.target is operator.getitem and not isinstance(copied(node.args[0]), Node):
            copies[node] = operator.getitem(*copied(node.args))
        elif node.op != "get_attr" or not all(map(_wrapped_call, node.users)):
            copies[node] = graph.node_copy(node, copied)
    return copied(module.graph.output_node().args[0])


def _wrapped_call(node: Node) -> tuple[Any, ...]:
    """The body and operands of a wrapper that changes no value, or else nothing."""
    match getattr(node.target, "__name__", ""), node.args:
        case "wrap_with_set_grad_enabled", (_, *call):
            return tuple(call)
        case "wrap_with_autocast", (_, _, False, _, *call):
            return tuple(call)
    return ()


def _functional_form(node: Node) -> OpOverload | None:
    if not torch_compat.mutates(node.target):
        return None
    namespace, name, overload = str(node.target).split(".")
    if namespace != "aten" or name not in _KEEP_THEIR_DTYPE:
        return None
    first, *others = (x.meta["val"] for x in node.all_input_nodes)
    dtypes = {x.dtype for x in others if isinstance(x, torch.Tensor)}
    if not dtypes <= {first.dtype, torch.bool}:
        return None
    return getattr(getattr(aten, name.removesuffix("_")), overload, None)


def memories(node: Node) -> list[StorageWeakRef]:
    examples = (x for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    dense = (torch_compat.unwrapped(x) for x in examples if x.layout is torch.strided)
    return [StorageWeakRef(x.untyped_storage()) for x in dense]  # type: ignore[no-untyped-call]
