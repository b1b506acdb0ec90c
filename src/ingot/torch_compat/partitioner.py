"""PyTorch's min-cut partitioner, which chooses what a forward graph saves. All versions.

It would save an input that the function mutates. To recompute something it would also save an input
or a result that eager does not, and that the caller may therefore change. So it gets copies.
And it passes on a symbolic size only where that is an input of its own, as Dynamo makes it.
"""

import operator
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch._functorch import partitioners
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ingot.torch_compat.operators import aten, returns_view
from ingot.torch_compat.tracers import Symbolic, expression, symbols_in

_OPTIONAL = "ingot_optional_copy"


def minimum_cut(joint: GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any) -> Any:
    results = _nodes(_outputs(joint)[:num_fwd_outputs])
    later = _ancestors([joint.graph.output_node()]) - _ancestors(results)
    readers = (x for x in later if x.op != "output" and not _asks_for_size(x))
    read = {_base(x).name for node in readers for x in node.all_input_nodes}
    _copy_inputs(joint, read | {_base(x).name for x in results})  # A view needs its true base.
    _save_draws(joint)
    _transpose_by_permuting(joint)
    forward, backward = partitioners.min_cut_rematerialization_partition(
        joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs
    )
    _copy_only_what_is_saved(forward, num_fwd_outputs, read)
    _save_sizes(forward, backward)
    return forward, backward


def _copy_inputs(joint: GraphModule, read: Collection[str]) -> None:
    """`read` has the names of the tensors that the backward pass reads as it was traced."""
    output, parameters = joint.graph.output_node(), joint.graph.find_nodes(op="placeholder")
    mutated = [getattr(x, "mutated_input", None) for x in output.meta["desc"]]
    uses_offsets = any("as_strided" in str(x.target) for x in joint.graph.nodes)
    for given in (x for x in parameters if x.name.startswith("primals") and x.users):
        is_mutated = given.meta["desc"] in mutated
        if is_mutated or (given.name not in read and _is_dense(given) and not uses_offsets):
            users = [x for x in given.users if "as_strided" not in str(x.target)]
            copy = _copy_of(given, parameters[-1])
            copy.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, _OPTIONAL: not is_mutated}
            for user in (x for x in users if is_mutated or not (x is output or _asks_for_size(x))):
                user.replace_input_with(given, copy)


def _copy_only_what_is_saved(forward: GraphModule, count: int, read: Collection[str]) -> None:
    output, outputs = forward.graph.output_node(), _outputs(forward)
    saved = set(map(_base, _nodes(outputs[count:])))
    for copy in [x for x in forward.graph.nodes if x.meta.get(_OPTIONAL) and x not in saved]:
        copy.replace_all_uses_with(copy.all_input_nodes[0])
        forward.graph.erase_node(copy)
    outputs = _outputs(forward)
    sharers = Counter(map(_base, _nodes(outputs[:count])))
    for at, result in enumerate(outputs[:count]):
        if isinstance(result, Node) and (base := _base(result)) in saved and _is_dense(result):
            is_own = base.op != "placeholder" and sharers[base] == 1
            if is_own and base.name not in read:
                outputs[at] = _copy_of(result, output.prev)
    output.args = (tuple(outputs),)
    forward.recompile()


def _save_sizes(forward: GraphModule, backward: GraphModule) -> None:
    """A backward pass may get tensors of `n + 6` or `n // 2` rows, and none that gives `n`."""
    given = backward.graph.find_nodes(op="placeholder")
    numbers = [x for x in given if isinstance(x.meta.get("val"), Symbolic)]
    missing = {symbol for x in given for symbol in symbols_in(x.meta.get("val"))}
    missing -= {expression(x.meta["val"]) for x in numbers} | set(_axes_by_size(given))
    output, inputs = forward.graph.output_node(), forward.graph.find_nodes(op="placeholder")
    for formula, (tensor, axis) in _axes_by_size(inputs).items():
        if formula in missing:
            name = f"size_{formula}"
            with forward.graph.inserting_before(output):
                size = forward.graph.call_function(aten.sym_size.int, (tensor, axis), name=name)
            with backward.graph.inserting_before(given[len(numbers)]):
                taken = backward.graph.placeholder(name)
            size.meta["val"] = taken.meta["val"] = tensor.meta["val"].shape[axis]
            output.args = ((*_outputs(forward), size),)
    if missing:
        forward.recompile()
        backward.recompile()


def _axes_by_size(nodes: Iterable[Node]) -> dict[Any, tuple[Node, int]]:
    """Maps the formula of each size that these tensors have to a tensor and its axis."""
    tensors = (x for x in nodes if symbols_in(x.meta.get("val")) and torch.is_tensor(x.meta["val"]))
    return {expression(n): (x, axis) for x in tensors for axis, n in enumerate(x.meta["val"].shape)}


def _copy_of(node: Node, after: Node) -> Node:
    with node.graph.inserting_after(after):
        copy = node.graph.call_function(aten.clone.default, (node,))
    with node.meta["val"].fake_mode:
        copy.meta = {"val": node.meta["val"].clone()}
    return copy


def _outputs(module: GraphModule) -> list[Any]:
    outputs: Any = module.graph.output_node().args[0]
    return list(outputs)


def _nodes(values: Iterable[Any]) -> list[Node]:
    return [x for x in values if isinstance(x, Node)]


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    found, pending = set(), list(nodes)
    for node in pending:
        if node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _base(node: Node) -> Node:
    producer = node.all_input_nodes[0] if node.target is operator.getitem else node
    return _base(producer.all_input_nodes[0]) if returns_view(producer.target) else node


def _asks_for_size(node: Node) -> bool:
    return "sym_" in str(node.target)


def _is_dense(node: Node) -> bool:
    """Whether it is a tensor whose copy has its strides."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
        return False
    return is_non_overlapping_and_dense_or_false(value)


def _transpose_by_permuting(joint: GraphModule) -> None:
    """The partitioner does not know `transpose` as a view, and would save its result."""
    for node in joint.graph.find_nodes(op="call_function", target=aten.transpose.int):
        source, first, second = node.args
        if axes := list(range(node.meta["val"].ndim)):
            axes[first], axes[second] = axes[second], axes[first]
        node.target, node.args = aten.permute.default, (source, axes)


def _save_draws(joint: GraphModule) -> None:
    """Keeps random results within a checkpoint, which only PyTorch's generator could draw again."""
    for node in joint.graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            if not isinstance(node.meta["val"], torch.Tensor):
                for item in node.users:
                    item.meta.pop("recompute", None)
