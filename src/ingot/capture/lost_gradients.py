"""Finds the gradients that a functional graph would get wrong.

Such a graph keeps the operators of a `no_grad` block or of an `autograd.Function`, but not that
autograd treats them in another way. So this looks at a program before it is made functional.
"""

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from ingot.capture.functional import memories
from ingot.frontend import torch_private
from ingot.frontend.arguments import leaves
from ingot.frontend.diagnostics import Problem
from ingot.frontend.origins import IN_FUNCTION, IN_INFERENCE_MODE, is_marked, origin_of
from ingot.ir.graph import Origin

_DETACHES = (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)


def lost_gradients(program: ExportedProgram) -> dict[str, Problem]:
    """By the names of its placeholders, those that reach an output through such a place."""
    graph = program.graph
    pairs = zip(program.graph_signature.output_specs, graph.output_node().args[0], strict=True)
    reached: dict[Node, Problem | None] = {}
    read: set[object] = set()

    def reach(nodes: Sequence[Node], problem: Problem | None) -> None:
        for node in nodes:
            reached[node] = reached.get(node) or problem
            read.update(memories(node))

    returned = (x for spec, x in pairs if spec.kind is OutputKind.USER_OUTPUT)
    reach([x for x in returned if isinstance(x, Node)], None)
    for node in reversed(graph.nodes):
        # A write to a view has no users, but shows in whatever shares its memory.
        shows = torch_private.mutates(node.target) and not read.isdisjoint(memories(node))
        if (node in reached or shows) and _has_gradient(node):
            reach(node.all_input_nodes, reached.get(node) or _problem(node))
            if shows and (hidden := _detached_base(node.args[0])):
                why = "gradients would not pass it as in eager; write x + (new - x).detach()"
                reach([hidden], _at(node, "a write to a detached tensor", why))
    return {x.name: problem for x, problem in reached.items() if problem and x.op == "placeholder"}


def _has_gradient(node: Node) -> bool:
    tensors = (x for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    is_inexact = any(x.is_floating_point() or x.is_complex() for x in tensors)
    return is_inexact and node.target not in _DETACHES


def _detached_base(written: object) -> Node | None:
    """The tensor that a write changes behind autograd's back."""
    while isinstance(written, Node) and written.args and isinstance(written.args[0], Node):
        base = written.args[0]
        if set(memories(written)).isdisjoint(memories(base)):
            break
        if written.target is torch.ops.aten.detach.default:
            return base
        written = base
    return None


def _problem(node: Node) -> Problem | None:
    if getattr(node.target, "__name__", "") == "wrap_with_set_grad_enabled" and not node.args[0]:
        what, why = "torch.no_grad", "gradients would flow through it; detach() its results"
    elif is_marked(node, IN_INFERENCE_MODE):
        what, why = "torch.inference_mode", "gradients would flow through it; use detach() instead"
    elif is_marked(node, IN_FUNCTION):
        what = "an autograd.Function"
        why = "gradients would not use its backward; write it with plain operators and detach()"
    else:
        return None
    return _at(node, what, why)


def _at(node: Node, what: str, why: str) -> Problem:
    origin = origin_of(node)
    return Problem(Origin(what, origin.line, origin.module), why)
