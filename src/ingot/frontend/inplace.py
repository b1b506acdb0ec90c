"""Makes a freshly exported graph functional without tracing it again, where that is simple.

Most models only write over a temporary, as in `x += y`, or switch gradients or autocast off.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from ingot.frontend import torch_private
from ingot.frontend.arguments import leaves
from ingot.frontend.lowering import OpOverload

aten = torch.ops.aten

_DROPOUTS = {aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default}
_KEEP_THEIR_DTYPE = frozenset(
    """
    add_ sub_ mul_ div_ neg_ abs_ exp_ sqrt_ clamp_ clamp_min_ clamp_max_ masked_fill_ detach_ tril_
    triu_ relu_ relu6_ leaky_relu_ elu_ silu_ sigmoid_ tanh_ hardtanh_ hardswish_ hardsigmoid_
    """.split()  # noqa: SIM905
)
"""Each gives what its functional form does, if no operand has a wider dtype than the first."""


def alias_idle_dropout(module: GraphModule) -> None:
    """In eval, eager's dropout returns its input. The tracer's copies it, hiding any write."""
    for node in module.graph.nodes:
        if node.target in _DROPOUTS and len(node.args) == 3 and not all(node.args[1:]):
            node.target, node.args = aten.alias.default, node.args[:1]


def without_simple_effects(module: GraphModule) -> Graph:
    """A copy of the graph. What is not simple stays in it as it was."""
    graph = Graph()
    graph.output(_copy_into(graph, module, {}))
    places = {node: place for place, node in enumerate(graph.nodes)}
    sharers: defaultdict[StorageWeakRef, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.target is aten.alias.default:
            for own, source in zip(_memories(node), _memories(node.args[0]), strict=True):
                sharers[own] = sharers[source]
        if functional := _functional_form(node):
            earlier = [x for memory in _memories(node) for x in sharers[memory]]
            is_temporary = all(x.op == "call_function" for x in earlier)
            read_later = any(places[user] > places[node] for x in earlier for user in x.users)
            if node.args[0] in earlier and is_temporary and not read_later:
                node.target = functional
        for memory in _memories(node):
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
    if not torch_private.mutates(node.target):
        return None
    namespace, name, overload = str(node.target).split(".")
    if namespace != "aten" or name not in _KEEP_THEIR_DTYPE:
        return None
    first, *others = (x.meta["val"] for x in node.all_input_nodes)
    dtypes = {x.dtype for x in others if isinstance(x, torch.Tensor)}
    if not dtypes <= {first.dtype, torch.bool}:
        return None
    return getattr(getattr(aten, name.removesuffix("_")), overload, None)


def _memories(node: Node) -> list[StorageWeakRef]:
    examples = (x for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    dense = (x for x in examples if x.layout is torch.strided)
    return [StorageWeakRef(x.untyped_storage()) for x in dense]  # type: ignore[no-untyped-call]
