"""Runs an exported program in PyTorch, in its own dtypes or in float64."""

from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Interpreter, Node

from ingot.capture.exported import Exported, input_nodes, program_arguments, user_inputs
from ingot.capture.products import cotangent_nodes
from ingot.capture.rehearsal import Rehearsal
from ingot.errors import InputError
from ingot.lower.arguments import map_leaves
from ingot.lower.objects import custom_object
from ingot.lower.staged import STAGED, pullback
from ingot.lower.tensors import tensors_of


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        is_inexact = value.is_floating_point or value.is_complex
        return torch.promote_types(value, torch.float64) if is_inexact else value
    return value.to(_widened(value.dtype)) if isinstance(value, Tensor) else value


class _Widening(Interpreter):
    """Runs a graph: in float64 if `wide`."""

    def __init__(self, module: GraphModule, wide: bool, keep: bool = False) -> None:
        super().__init__(module, garbage_collect_values=not keep)
        self._wide, self.extra_traceback = wide, False

    def run_node(self, n: Node) -> Any:
        if not self._wide or n.op == "output":
            return super().run_node(n)
        if n.op != "call_function":
            return _widened(super().run_node(n))
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        function: Any = n.target
        if function is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if function in (*STAGED, pullback):
            return function(*map(_wide_body, args))
        if function is not torch.ops.aten.view.dtype:
            with suppress(RuntimeError, InputError):
                kwargs = {name: _widened(x) for name, x in kwargs.items()}
                return map_leaves(_widened, function(*map_leaves(_widened, args), **kwargs))
        # The operator has no float64 form, or reinterprets bits, so it runs in its own dtypes.
        args, kwargs = torch.fx.node.map_arg((n.args, n.kwargs), self._narrowed)
        return map_leaves(_widened, function(*args, **kwargs))

    def _narrowed(self, node: Node) -> Any:
        value = self.env[node]
        return value.to(node.meta["val"].dtype) if isinstance(value, Tensor) else value


class ReferenceRun(_Widening):
    """One run of a program: in float64 if `wide`. With `keep`, `env` keeps every node's value."""

    def __init__(
        self,
        exported: Exported,
        inputs: Sequence[Tensor],
        wide: bool = False,
        keep: bool = False,
        cotangents: Sequence[Tensor] = (),
    ) -> None:
        program = exported.program
        super().__init__(program.graph_module, wide, keep)
        self._inputs = user_inputs(program)
        vectors = map(_widened, cotangents) if wide else cotangents
        given = dict(zip(cotangent_nodes(program.graph), vectors, strict=True))
        with torch.no_grad():
            results = self.run(*program_arguments(exported, inputs), initial_env=given)
        pairs = list(zip(program.graph_signature.output_specs, results, strict=True))
        returned = [x for spec, x in pairs if spec.kind is OutputKind.USER_OUTPUT]
        self.returned = returned
        kept = zip(returned, exported.is_port, strict=True)
        self.outputs = [_as_tensor(x) for x, is_port in kept if is_port]
        written = {x.target: new for x, new in pairs if x.kind is OutputKind.USER_INPUT_MUTATION}
        ports = input_nodes(program)
        self.mutated = {at: written[x.name] for at, x in enumerate(ports) if x.name in written}
        self.results = [*self.outputs, *self.mutated.values()]

    def varying(self) -> set[Node]:
        """The nodes that depend on an input."""
        found = set(self._inputs)
        for node in self.graph.nodes:
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found


def _wide_body(argument: Any) -> Any:
    if not isinstance(argument, GraphModule):
        return argument
    return SimpleNamespace(forward=lambda *inputs: _Widening(argument, wide=True).run(*inputs))


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def eager_outputs(exported: Exported, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Calls the source itself, which may write to `inputs`, and then restores its state."""
    program = exported.program
    if exported.call is None:
        run = ReferenceRun(exported, inputs)
        for position, new in run.mutated.items():
            inputs[position].copy_(new)
        return run.outputs
    copies = [x.clone() for x in inputs]
    objects = [(x, x._state()) for x in map(custom_object, tensors_of(program).values()) if x]
    with torch.no_grad(), Rehearsal(allows_effects=True).undone():
        try:
            outputs = [_as_tensor(x).clone() for x in exported.call(*copies)]
        finally:
            for custom, state in objects:
                custom._rewind(state)
    for given, copy in zip(inputs, copies, strict=True):
        given.copy_(copy)
    return outputs
