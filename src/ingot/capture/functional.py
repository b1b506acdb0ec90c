"""Functionalizes an exported program, if possible without tracing it again.

A second trace takes longer than all the rest of capture, and the only effects of most models are to
overwrite a temporary, as in `x += y`, or to switch gradients or autocast off.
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
from ingot.capture.exported import input_nodes
from ingot.capture.flow import markers
from ingot.capture.training import TRAINING_FLAGS
from ingot.errors import UnsupportedError
from ingot.lower.arguments import BoundCall, leaves
from ingot.lower.arithmetic import ARITHMETIC
from ingot.lower.lowering import OpOverload

aten = torch.ops.aten

_DROPOUTS = {aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default}
_SIMPLE_IN_PLACE = frozenset(
    """
    add_ sub_ mul_ div_ neg_ abs_ exp_ sqrt_ clamp_ clamp_min_ clamp_max_ masked_fill_ detach_ tril_
    triu_ relu_ relu6_ leaky_relu_ elu_ silu_ sigmoid_ tanh_ hardtanh_ hardswish_ hardsigmoid_
    """.split()  # noqa: SIM905
)
"""In-place operators that equal their functional form if no operand is wider than the first."""


def functionalized(program: ExportedProgram) -> ExportedProgram:
    if _is_functional_graph(program.graph):
        return program
    rules = _rules_exposing_writes(program.graph) | faulty_write_checks()
    return torch_compat.decomposed(program, rules)


def faulty_write_checks() -> dict[OpOverload, Callable[..., Any]]:
    """Rules that decompose nothing, but refuse writes that PyTorch would functionalize wrongly."""
    return {aten.unfold_backward.default: _require_covering_windows}


def _require_covering_windows(
    windows: torch.Tensor, shape: Sequence[int], dim: int, size: int, step: int
) -> Any:
    """PyTorch writes windows back with `unfold_backward`, which zeroes the uncovered elements."""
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
    """Rewrites the module in place if all its effects are simple, to spare the second trace."""
    if _is_functional_graph(module.graph):
        return
    _alias_inactive_dropout(module)
    if _is_functional_graph(simpler := _without_simple_effects(module)):
        module.graph = simpler


def inline_wrappers(module: GraphModule) -> None:
    """Rewrites the module in place, without the wrappers that change no value."""
    if any(map(_wrapped_call, module.graph.nodes)):
        module.graph = _inlined(module)
        module.delete_all_unused_submodules()


def written_through_copies(program: ExportedProgram) -> frozenset[int]:
    """The input ports that a write would reach, if each `reshape` of theirs had given a view.

    Below autograd, such a copy is a `clone`.
    """
    graph, written = _inlined(program.graph_module), set[int]()
    ports: defaultdict[StorageWeakRef, set[int]] = defaultdict(set)
    for port, node in enumerate(input_nodes(program)):
        for storage in storages(node):
            ports[storage].add(port)

    def behind(node: Node) -> set[int]:
        return {port for storage in storages(node) for port in ports[storage]}

    for node in graph.nodes:
        targets = torch_compat.written_arguments(node.target, node.args, node.kwargs)
        if any(x.op == "get_attr" for x in node.all_input_nodes):  # Its body may write.
            targets = node.all_input_nodes
        written.update(*(behind(x) for x in targets if isinstance(x, Node)))
        if torch_compat.returns_view(node.target) or node.target is aten.clone.default:
            for storage in storages(node):
                ports[storage].update(*map(behind, node.all_input_nodes[:1]))
    return frozenset(written)


def _inlined(module: GraphModule) -> Graph:
    graph = Graph()
    graph.output(_copy_into(graph, module, {}))
    return graph


def _is_functional_graph(graph: Graph) -> bool:
    return all(map(_is_functional, graph.nodes))


def _is_functional(node: Node) -> bool:
    """Whether a node neither mutates, wraps a graph, nor depends on how tensors share memory."""
    target = node.target
    if node.op != "call_function" or target is operator.getitem or target in ARITHMETIC:
        return True
    if not isinstance(target, OpOverload) or target.namespace not in ("aten", markers.NAMESPACE):
        return False
    arguments = BoundCall.bind(target, node.args, node.kwargs).arguments
    pairs = zip(torch_compat.parameters(target), arguments, strict=True)
    # In training, norms update their statistics although their schemas do not say so.
    trains = any(p.name in TRAINING_FLAGS and x for p, x in pairs)
    return not (trains or torch_compat.mutates(target) or "as_strided" in str(target))


def _rules_exposing_writes(graph: Graph) -> dict[Any, Any]:
    """Rules for the composite operators whose schemas hide a write, or a view that is written."""
    calls = [x for x in graph.nodes if isinstance(x.target, OpOverload)]
    written = {storage for x in calls if torch_compat.mutates(x.target) for storage in storages(x)}

    def hides_write(call: Node) -> bool:
        if call.target is aten.instance_norm.default:
            return call.args[3] is not None and not _is_functional(call)
        given = {storage for x in call.all_input_nodes for storage in storages(x)}
        target: Any = call.target
        is_declared = target.is_view or torch_compat.mutates(target)
        return not (is_declared or written.isdisjoint(given.intersection(storages(call))))

    hiding: set[Any] = {x.target for x in calls if hides_write(x)}
    rules = torch.export.default_decompositions() if hiding else {}
    return {x: rules[x] for x in hiding if x in rules}


def _alias_inactive_dropout(module: GraphModule) -> None:
    """Makes dropout in eval an alias, as in eager. Before 2.14 a trace copies, hiding a write."""
    for node in module.graph.nodes:
        if node.target in _DROPOUTS and len(node.args) == 3 and not all(node.args[1:]):
            node.target, node.args = aten.alias.default, node.args[:1]


def _without_simple_effects(module: GraphModule) -> Graph:
    """Copies the graph, making writes to dead temporaries functional. Other effects stay."""
    graph = _inlined(module)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    sharers: defaultdict[StorageWeakRef, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.target is aten.alias.default:
            for own, source in zip(storages(node), storages(node.args[0]), strict=True):
                sharers[own] = sharers[source]
        if functional := _functional_form(node):
            earlier = [x for storage in storages(node) for x in sharers[storage]]
            is_temporary = all(x.op == "call_function" for x in earlier)
            read_later = any(positions[user] > positions[node] for x in earlier for user in x.users)
            if node.args[0] in earlier and is_temporary and not read_later:
                node.target = functional
        for storage in storages(node):
            sharers[storage].append(node)
    return graph


def _copy_into(graph: Graph, module: GraphModule, copies: dict[Node, Any]) -> Any:
    """Copies the nodes that `copies` lacks, inlining the wrappers that change no value."""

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
    """The body and operands of a wrapper that changes no value; empty for any other node."""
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
    if namespace != "aten" or name not in _SIMPLE_IN_PLACE:
        return None
    first, *others = (x.meta["val"] for x in node.all_input_nodes)
    dtypes = {x.dtype for x in others if isinstance(x, torch.Tensor)}
    if not dtypes <= {first.dtype, torch.bool}:
        return None
    return getattr(getattr(aten, name.removesuffix("_")), overload, None)


def storages(node: Node) -> list[StorageWeakRef]:
    examples = (x for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    dense = (torch_compat.unwrapped(x) for x in examples if x.layout is torch.strided)
    return [StorageWeakRef(x.untyped_storage()) for x in dense]  # type: ignore[no-untyped-call]
