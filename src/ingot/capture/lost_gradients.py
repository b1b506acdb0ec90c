"""Finds the gradients that a functional graph would get wrong.

Such a graph keeps the operators of a `no_grad` block or an `autograd.Function`, but not their
special treatment by autograd, so this pass runs before functionalization. Hooks leave no operators
at all, so the trace marks the nodes that they are attached to.
"""

import contextlib
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from ingot import torch_compat
from ingot.capture.exported import placeholders, user_outputs
from ingot.capture.flow import markers
from ingot.capture.functional import storages
from ingot.ir.graph import Origin
from ingot.lower.arguments import leaves
from ingot.lower.diagnostics import Problem
from ingot.lower.origins import (
    IN_FUNCTION,
    IN_INFERENCE_MODE,
    is_framework_file,
    is_marked,
    origin_of,
    user_path,
)

_DETACHES = (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)
_WANTED = ContextVar[Collection[str]]("wanted", default=())
_HOOK = "ingot_hook"
_NO_HOOKS = "gradients would not run hooks; remove it, or get its effect from detach()"


@contextlib.contextmanager
def differentiating(wanted: Collection[str]) -> Iterator[None]:
    """Sets the grad mode for the traces of a build whose `gradients` option is `wanted`."""
    token = _WANTED.set(wanted)
    try:
        with torch.set_grad_enabled(bool(wanted)):
            yield
    finally:
        _WANTED.reset(token)


class _NonLeaf(torch.autograd.Function):
    """Gives a tensor that requires a gradient but is no leaf, so that a model may write to it."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()


def as_differentiated(
    inputs: Sequence[torch.Tensor], ports: Sequence[str]
) -> tuple[torch.Tensor, ...]:
    """Makes the chosen inputs require gradients, since a model may read `requires_grad`."""
    apply: Any = _NonLeaf.apply
    return tuple(
        apply(x.detach().requires_grad_())
        if x.is_floating_point() and not {"inputs", port}.isdisjoint(_WANTED.get())
        else x
        for x, port in zip(inputs, ports, strict=True)
    )


def marking_hooks() -> contextlib.AbstractContextManager[None]:
    """During an export, records each gradient hook in the metadata of the node that it is on."""

    def mark(node: Node, what: str) -> None:
        frames = [x for x in traceback.extract_stack() if not is_framework_file(x.filename)]
        last = frames[-1] if frames else None
        line = f"{PurePath(last.filename).name}:{last.lineno}: {last.line}" if last else ""
        node.meta["custom"] = {_HOOK: (what, line), **node.meta.get("custom", {})}

    return torch_compat.noting_hooks(mark) if _WANTED.get() else contextlib.nullcontext()


def lost_gradients(program: ExportedProgram) -> dict[str, Problem]:
    """By name, the placeholders whose gradient would pass through such a block or hook."""
    if staged := next((x for x in program.graph.nodes if x.target is markers.JOIN), None):
        why = "gradients do not pass it yet; compute both ways and choose with torch.where"
        found = _problem_at(staged, "a branch or loop on data", why)
        return {node.name: found for _, node in placeholders(program)}
    reached: dict[Node, Problem | None] = {}
    read: set[object] = set()

    def reach(nodes: Sequence[Node], problem: Problem | None) -> None:
        for node in nodes:
            reached[node] = reached.get(node) or problem
            read.update(storages(node))

    reach([x for x in user_outputs(program) if isinstance(x, Node)], None)
    for node in reversed(program.graph.nodes):
        # A write to a view has no users, but is visible in whatever shares its memory.
        is_visible = torch_compat.mutates(node.target) and not read.isdisjoint(storages(node))
        if (node in reached or is_visible) and _has_gradient(node):
            reach(node.all_input_nodes, reached.get(node) or _problem(node))
            if is_visible and (hidden := _detached_base(node.args[0])):
                why = "gradients would not pass it as in eager; write x + (new - x).detach()"
                reach([hidden], _problem_at(node, "a write to a detached tensor", why))
    lost = {}
    for spec, node in placeholders(program):
        problem = (reached[node] or _hook_on(node)) if node in reached else None
        is_parameter = spec.kind is InputKind.PARAMETER
        if is_parameter and torch_compat.has_hooks(program.state_dict[path := str(spec.target)]):
            problem = Problem(Origin(f"a hook on the parameter '{user_path(path)}'"), _NO_HOOKS)
        if problem:
            lost[node.name] = problem
    return lost


def _hook_on(node: Node) -> Problem | None:
    """Finds a hook on a node, or any problem in the autocast or grad-mode block that it runs."""
    if hook := node.meta.get("custom", {}).get(_HOOK):
        return Problem(Origin(*hook), _NO_HOOKS)
    module = node.graph.owning_module
    held = (
        getattr(module, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr"
    )
    inner = (x for body in held if isinstance(body, GraphModule) for x in body.graph.nodes)
    return next(filter(None, map(_problem, inner)), None)


def _has_gradient(node: Node) -> bool:
    tensors = (x for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    is_inexact = any(x.is_floating_point() or x.is_complex() for x in tensors)
    return is_inexact and node.target not in _DETACHES


def _detached_base(written: object) -> Node | None:
    """If `written` is a view of `x.detach()`, returns `x`, which changes unseen by autograd."""
    while isinstance(written, Node) and written.args and isinstance(written.args[0], Node):
        base = written.args[0]
        if set(storages(written)).isdisjoint(storages(base)):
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
    elif is_marked(node, IN_FUNCTION) or _seems_autograd_function(node):
        what = "a module's backward hook, or an autograd.Function"
        why = "gradients would not use its backward; write it with plain operators and detach()"
    else:
        return _hook_on(node)
    return _problem_at(node, what, why)


def _seems_autograd_function(node: Node) -> bool:
    """Detects an `autograd.Function` in a program that the user exported, which has no marks.

    Its `forward` is a frame that no module accounts for, and if it returns an input, PyTorch
    inserts `x.view_as(x)`.
    """
    frames = node.meta.get("stack_trace") or ""
    is_deeper = frames.count(", in forward\n") > len(node.meta.get("nn_module_stack", {}))
    is_returned = node.target is torch.ops.aten.view_as.default and node.args[0] is node.args[1]
    return ".apply(" in frames and (is_deeper or is_returned)


def _problem_at(node: Node, what: str, why: str) -> Problem:
    origin = origin_of(node)
    return Problem(Origin(what, origin.line, origin.module), why)
