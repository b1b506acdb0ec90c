"""Keeps a graph with control flow or sizes from data in one piece.

Between segments every size is known in advance. Within one, the compiled code can measure sizes
and branch by itself. So such a graph is put into a single node, which is then a single segment.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ingot import torch_compat
from ingot._jit.partition import is_free, tensors_of
from ingot.lower.staged import STAGED, python_branch
from ingot.torch_compat import facts


def is_program(module: GraphModule) -> bool:
    nodes = module.graph.nodes
    sizes = (size for x in tensors_of(nodes) if not x.is_nested for size in x.shape)
    return any(node.target in STAGED for node in nodes) or any(map(facts.is_from_data, sizes))


def in_one_node(module: GraphModule) -> GraphModule | None:
    """The views among the results stay outside, so that they are true views. None if it cannot."""
    nodes = list(module.graph.nodes)
    params = [x for x in nodes if x.op == "placeholder"]
    outside, results = _trailing_nodes(module)
    if not results or not all(torch.is_tensor(x.meta.get("val")) for x in results):
        return None
    unused = {x for x in params if not (x.users or torch_compat.symbols_in(x.meta.get("val")))}
    inner, copies = Graph(), dict[Node, Node]()
    for node in (x for x in nodes if x not in unused):
        if node.op != "output" and not torch_compat.mutates(node.target):
            if not all(x in copies for x in node.all_input_nodes):
                return None
            copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output([copies[x] for x in results])
    module.add_module("whole_program", GraphModule(module, inner))

    outer = Graph()
    copies = {x: outer.node_copy(x) for x in params}
    body = outer.get_attr("whole_program")
    operands = [copies[x] for x in params if x not in unused]
    call = outer.call_function(python_branch, (True, body, body, operands, False))
    call.meta["val"] = [x.meta["val"] for x in results]
    for position, node in enumerate(results):
        copies[node] = outer.call_function(operator.getitem, (call, position))
        copies[node].meta = node.meta
    for node in (x for x in nodes if x in outside):
        copies[node] = outer.node_copy(node, copies.__getitem__)
    return GraphModule(module, outer)


def _trailing_nodes(module: GraphModule) -> tuple[set[Node], list[Node]]:
    """The output, the writes to inputs and the free nodes before them; and what those read."""
    pending = [x for x in module.graph.nodes if x.op == "output" or torch_compat.mutates(x.target)]
    outside, results = set(pending), dict[Node, Any]()
    for node in pending:
        for source in node.all_input_nodes:
            if source.op != "placeholder" and source not in outside:
                if is_free(source):
                    outside.add(source)
                    pending.append(source)
                else:
                    results[source] = None
    return outside, list(results)
