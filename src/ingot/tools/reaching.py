"""Finds which of a model's operators some sample inputs really reach."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from ingot.capture.exported import program_arguments
from ingot.capture.program import Capture
from ingot.errors import InputError
from ingot.ir.program import general_name
from ingot.lower.diagnostics import first_line
from ingot.lower.origins import operator_name, origin_of
from ingot.lower.staged import STAGED, python_branch

aten = torch.ops.aten

_PASSING_ON = (
    aten.clone.default,
    aten.scalar_tensor.default,
    aten.zeros.default,
    aten.sym_size.int,
)
"""All that an arm has if it only hands values to the code after it."""


def reached(captured: Capture, samples: Sequence[tuple[str, Sequence[Tensor]]]) -> set[str]:
    """Names the operators that the samples run. Warns of entry points and branches they miss."""
    visited: set[Node] = set()
    for name, inputs in samples:
        first = captured.traces[captured.serving(name, [x.shape for x in inputs])][0]
        try:
            _Visitor(first.program.graph_module, visited).run(*program_arguments(first, inputs))
        except (RuntimeError, IndexError, AssertionError) as error:
            raise InputError(f"'{name}' fails on a sample: {first_line(error)}") from None
    for name, exported in captured.exports.items():
        for what in _missed(f"the entry point '{name}'", exported.program.graph_module, visited):
            warnings.warn(f"no sample ran {what}, so its operators may be missing", stacklevel=2)
    # A sample is a first call, so it cannot rule out later phases of the state or other sizes.
    sampled = {name for name, _ in samples}
    for name, traces in captured.traces.items():
        if general_name(name) in sampled:
            for trace in traces[1:] if name in sampled else traces:
                visited.update(_all_nodes(trace.program.graph_module))
    return {operator_name(node) for node in visited}


def untaken(captured: Capture, samples: Sequence[tuple[str, Sequence[Tensor]]]) -> list[str]:
    """Describes each arm and loop body of a first call that none of the samples runs."""
    visited: set[Node] = set()
    modules = {name: captured.traces[name][0].program.graph_module for name, _ in samples}
    for name, inputs in samples:
        if any(map(_bodies, modules[name].graph.nodes)):
            arguments = program_arguments(captured.traces[name][0], [x.clone() for x in inputs])
            with contextlib.suppress(RuntimeError, IndexError, AssertionError):  # A failed check.
                _Visitor(modules[name], visited).run(*arguments)
    # Staging may copy a statement, as for a loop's first round. One copy that runs is enough.
    parts = [x for module in modules.values() for node in _all_nodes(module) for x in _parts(node)]
    taken = {what for what, body in parts if body.graph.output_node() in visited}
    return list(
        dict.fromkeys(what for what, body in parts if what not in taken and _computes(body))
    )


def _computes(body: GraphModule) -> bool:
    return any(x.op == "call_function" and x.target not in _PASSING_ON for x in body.graph.nodes)


def differentiated(captured: Capture, entries: Iterable[str]) -> set[str]:
    """Names the operators in the gradients of some entry points, on all of their branches."""
    graphs = {node.graph for name in entries for node in captured.values.get(f"{name}_vjp", ())}
    owners = filter(None, (graph.owning_module for graph in graphs))
    return {operator_name(node) for owner in owners for node in _all_nodes(owner)}


def _all_nodes(module: GraphModule) -> Iterator[Node]:
    """Yields the nodes of a graph and of all its subgraphs."""
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            yield from inner.graph.nodes


def _bodies(node: Node) -> list[GraphModule]:
    attributes = (x for x in node.all_input_nodes if x.op == "get_attr")
    found = (getattr(node.graph.owning_module, str(x.target)) for x in attributes)
    return [body for body in found if isinstance(body, GraphModule)]


def _missed(what: str, module: GraphModule, visited: set[Node]) -> Iterator[str]:
    """Describes the outermost subgraphs that never ran. `what` describes `module` itself."""
    if module.graph.output_node() not in visited:
        yield what
        return
    for node in module.graph.nodes:
        for part, body in _parts(node):
            yield from _missed(part, body, visited)


def _parts(node: Node) -> Iterator[tuple[str, GraphModule]]:
    """Each subgraph of a node, with a description."""
    is_branch = node.target is python_branch or operator_name(node) == "cond"
    for body, side in zip(_bodies(node), ("true", "false"), strict=False):
        origin = origin_of(node)
        part = f"the {side} branch" if is_branch else "the body"
        yield f"{part} of {origin.line if node.target in STAGED else origin}", body


class _Visitor(Interpreter):
    """Runs a graph and records its nodes, following only the branches that are taken."""

    def __init__(self, module: GraphModule, visited: set[Node]) -> None:
        super().__init__(module)
        self._visited, self.extra_traceback = visited, False

    def run_node(self, n: Node) -> Any:
        self._visited.add(n)
        if not (bodies := _bodies(n)):
            return super().run_node(n)
        if n.target in STAGED:
            given = self.fetch_args_kwargs_from_env(n)[0]
            return n.target(
                *(self._recording(x) if isinstance(x, GraphModule) else x for x in given)
            )
        match operator_name(n), self.fetch_args_kwargs_from_env(n)[0]:
            case "cond", (condition, then, otherwise, operands):
                return self._run_body(then if condition else otherwise, operands)
            case "while_loop", (test, step, carried, constants):
                while self._run_body(test, [*carried, *constants]):
                    carried = self._run_body(step, [*carried, *constants])
                return carried
        for body in bodies:  # Any other higher-order operator counts as running all its nodes.
            self._visited.update(_all_nodes(body))
        return super().run_node(n)

    def _recording(self, body: GraphModule) -> Any:
        return SimpleNamespace(forward=lambda *operands: self._run_body(body, operands))

    def _run_body(self, body: GraphModule, operands: Sequence[Any]) -> Any:
        return _Visitor(body, self._visited).run(*operands)
