"""Gives None for each gradient that eager's backward pass would not reach.

That happens behind a result that has no cotangent, and behind an arm that is not taken. Zeros would
not do: an optimizer steps on them, and an infinite derivative turns them into NaN.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ingot import torch_compat
from ingot.capture.exported import example_of
from ingot.capture.flow.derivatives import is_inexact, is_users
from ingot.capture.flow.graph_writer import GraphWriter
from ingot.lower.arguments import leaves
from ingot.lower.staged import pullback, python_branch, python_loop

aten = torch.ops.aten

Reach: TypeAlias = bool | Node
"""Whether the backward pass reaches a gradient: known now, or a tensor that tells."""


def prune(module: GraphModule, cotangents: Mapping[Node, bool]) -> list[int]:
    """Changes a backward graph for which cotangents are present.

    It then ends with a flag for each gradient that only some paths reach. Returns their positions.
    """
    graph = module.graph
    if all(cotangents.values()) and not any(x.target in _NESTED for x in graph.nodes):
        return []
    *nodes, output = graph.nodes
    reached: dict[Node, Any] = dict(cotangents)
    for node in nodes:
        if any(x in reached for x in node.all_input_nodes):
            with graph.inserting_before(node):
                out = GraphWriter(module, graph, node, example_of(next(iter(cotangents))))
                _follow(out, node, reached)
                _mask_operands(out, node, reached)
    results = leaves(output.args[0])
    flags = {at: reached[x] for at, x in enumerate(results) if isinstance(reached.get(x), Node)}
    output.args = ([*(None if reached.get(x) is False else x for x in results), *flags.values()],)
    for node in reversed(graph.nodes):
        if reached.get(node) is False and node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    module.recompile()
    return list(flags)


def dropping_unreached(run: Callable[..., Any], flagged: Sequence[int]) -> Callable[..., Any]:
    """Wraps the compiled form of a graph that `prune` has changed."""

    def call(*inputs: Any) -> list[Any]:
        results = list(run(*inputs))
        gradients, flags = results[: -len(flagged)], results[-len(flagged) :]
        for at, is_reached in zip(flagged, flags, strict=True):
            gradients[at] = gradients[at] if is_reached else None
        return gradients

    return call if flagged else run


def _follow(out: GraphWriter, node: Node, reached: dict[Node, Any]) -> None:
    """Adds a node to `reached` if it is a gradient. One with several results may get a list."""
    given = [reached[x] for x in node.all_input_nodes if x in reached]
    if not (given and any(isinstance(x, Tensor) for x in leaves(example_of(node)))):
        return
    if node.target is operator.getitem and isinstance(given[0], list):
        reached[node] = operator.getitem(given[0], *node.args[1:])
    elif all(x is False for x in leaves(given)):
        reached[node] = False
    elif node.target in _NESTED and (found := _NESTED[node.target](out, node, reached)):
        reached[node] = found
    else:
        reached[node] = _any(out, leaves(given))


def _mask_operands(out: GraphWriter, node: Node, reached: dict[Node, Any]) -> None:
    """Where gradients meet, one that is not reached must add nothing."""
    for operand in node.all_input_nodes if node in reached else ():
        flag = reached.get(operand, True)
        if flag is not True and flag is not reached[node] and is_inexact(example_of(operand)):
            masked = out.call(aten.zeros_like.default, operand)
            if flag is not False:
                masked = out.call(aten.where.self, flag, operand, masked)
            node.replace_input_with(operand, masked)


def _any(out: GraphWriter, flags: Sequence[Reach]) -> Reach:
    tensors = dict.fromkeys(x for x in flags if isinstance(x, Node))
    if True in flags or not tensors:
        return True in flags
    return functools.reduce(functools.partial(out.call, aten.logical_or.default), tensors)


def _as_tensor(out: GraphWriter, flag: Reach) -> Node:
    if isinstance(flag, Node):
        return flag
    return out.call(aten.full.default, [], flag, dtype=torch.bool, device="cpu")


def _flags_of(
    out: GraphWriter, module: GraphModule, inputs: Sequence[Any], flags: Mapping[int, Reach]
) -> list[Reach]:
    """Copies a graph in, with `flags` for some of its inputs. Returns those of its results."""
    nodes, results = out.inline(module, inputs)
    reached: dict[Node, Any] = {inputs[at]: flag for at, flag in flags.items()}
    for node in nodes:
        _follow(out, node, reached)
    return [reached.get(x, False) for x in results]


def _finished(out: GraphWriter, flags: Sequence[Reach]) -> GraphModule:
    """A graph that computes only these flags, and the conditions that they depend on."""
    module = out.finish([_as_tensor(out, x) for x in flags])
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _through_pullback(out: GraphWriter, node: Node, reached: Mapping[Node, Any]) -> list[Reach]:
    module, operands, wanted, positions, cotangents = out.arguments(node)
    if any(x in reached for x in operands):
        return []
    parameters = module.graph.find_nodes(op="placeholder")
    results = leaves(module.graph.output_node().args[0])
    paths = [
        (_sources(results[at]), reached.get(x, False))
        for at, x in zip(positions, cotangents, strict=True)
    ]
    return [
        _any(out, [flag for sources, flag in paths if parameters[at] in sources]) for at in wanted
    ]


def _sources(result: Node) -> set[Node]:
    """The nodes that a gradient of `result` passes."""
    found, pending = set(), [result]
    for node in pending:
        if node not in found and any(map(is_inexact, leaves(example_of(node)))):
            found.add(node)
            pending += () if node.target is aten.detach.default else node.all_input_nodes
    return found


def _through_branch(out: GraphWriter, node: Node, reached: Mapping[Node, Any]) -> list[Reach]:
    condition, then, otherwise, operands, by_size = out.arguments(node)
    known = {at: reached[x] for at, x in enumerate(operands) if x in reached}
    varying = [at for at, x in known.items() if isinstance(x, Node)]
    given = [*operands, *map(known.get, varying)]
    arms = []
    for module in (then, otherwise):
        inner = out.body(given)
        own = known | dict(zip(varying, inner.params[len(operands) :], strict=True))
        arms.append((inner, _flags_of(inner, module, inner.params[: len(operands)], own)))
    flags, others = (found for _, found in arms)
    if differing := [at for at, x in enumerate(flags) if x is not others[at]]:
        bodies = [_finished(x, [found[at] for at in differing]) for x, found in arms]
        examples = [out.like(_as_tensor(out, True)) for _ in differing]
        chosen = out.nested(python_branch, (condition, *bodies, given, by_size), examples)
        for at, flag in zip(differing, chosen, strict=True):
            flags[at] = flag
    return flags


def _through_loop(out: GraphWriter, node: Node, reached: Mapping[Node, Any]) -> list[Reach]:
    """The loop goes through the rounds in reverse. Its twin here carries their flags."""
    body, initial, operands, count, stops, lists = out.arguments(node)
    if stops or lists:
        return []
    start = [_as_tensor(out, reached.get(x, False)) for x in initial]
    known = {at: reached[x] for at, x in enumerate(operands, len(initial)) if x in reached}
    values = [*initial, *operands]
    constants = [*(_as_tensor(out, x) for x in known.values()), *values]
    inner = out.body([body.graph.find_nodes(op="placeholder")[0], *start, *constants])
    number, *params = inner.params
    positions = [1 + at for at in (*range(len(start)), *known)]
    flags = dict(zip(positions, params, strict=False))
    twin = _finished(inner, _flags_of(inner, body, [number, *params[len(flags) :]], flags))
    arguments = twin, start, constants, count, False, ()
    return [*out.nested(python_loop, arguments, list(map(out.like, start)))]


_NESTED: Mapping[Any, Callable[[GraphWriter, Node, Mapping[Node, Any]], list[Reach]]] = {
    pullback: _through_pullback,
    python_branch: _through_branch,
    python_loop: _through_loop,
}


def tie_functions(results: Sequence[Any]) -> None:
    """Makes each of the user's `autograd.Function`s behind the results of a trace one unit.

    Its formula need not be linear. Eager runs all of it if any of its results has a cotangent.
    """
    traced = [x for x in results if isinstance(x, Tensor) and torch_compat.is_fake(x)]
    for node in filter(is_users, torch_compat.graph_behind(traced)):
        node.register_prehook(lambda cotangents: _tied(cotangents, cotangents))
        node.register_hook(_tied)


def untie(module: GraphModule) -> None:
    """Removes what `tie_functions` has added, once the graph has been pruned."""
    for zero in module.graph.find_nodes(op="call_function", target=aten.new_zeros.default):
        for user in [x for x in zero.users if x.target is aten.sub.Tensor and x.args[1] is zero]:
            value: Any = user.args[0]
            if not zero.args[1] and example_of(value).dtype is example_of(user).dtype:
                user.replace_all_uses_with(value)
                module.graph.erase_node(user)
        if not zero.users:
            module.graph.erase_node(zero)


def _tied(values: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
    def tied(value: Tensor) -> Tensor:
        for other in (x for x in cotangents if x is not None and x is not value):
            value = value - other.new_zeros((), dtype=value.dtype, device=value.device)
        return value

    return tuple(x if x is None or x.layout is not torch.strided else tied(x) for x in values)
