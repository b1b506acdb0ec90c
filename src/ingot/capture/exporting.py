"""Traces a module or a function with `torch.export`, under an observer."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Node

from ingot import torch_compat
from ingot.capture import comparison
from ingot.capture.exported import (
    Exported,
    FixedSizes,
    Transition,
    placeholders,
)
from ingot.capture.fakes import faithful_in_export
from ingot.capture.functional import functionalized, remove_simple_effects
from ingot.capture.interface import Arguments, BoundExamples
from ingot.capture.invocation import Invocation, Shapes
from ingot.capture.lost_gradients import as_differentiated, lost_gradients, marking_hooks
from ingot.capture.modules import modules_of
from ingot.capture.python.bytecode import holds_table
from ingot.capture.python.heap import Restoring
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import Place
from ingot.capture.sizes import dynamic
from ingot.capture.sizes.dynamic import Axis, Dims
from ingot.capture.state import caches, steering
from ingot.capture.state.phases import TOLERATED, PhaseRun
from ingot.capture.state.steering import Setting
from ingot.capture.structure import Structure
from ingot.capture.training import training_effects
from ingot.errors import IngotError, UnsupportedError
from ingot.lower import origins
from ingot.lower.diagnostics import INPUTS, explained, needs_values, place_of
from ingot.lower.tensors import tensors_of

_STORAGE = "ingot_state"
"""The attribute under which the storage of the state is handed to export, as buffers."""


@dataclass(frozen=True)
class _Concessions:
    """What a trace is allowed that eager has no need of. Each is granted once one has failed."""

    settings: Sequence[Setting] = ()
    admits_tracing: bool = False
    hashes_sizes: bool = False


class _Root(nn.Module):
    """Takes flat tensors, so that export need not understand the source's interface."""

    def __init__(
        self, modules: Sequence[nn.Module], storage: Sequence[Tensor], call: Callable[..., Any]
    ) -> None:
        super().__init__()
        for number, module in enumerate(modules):
            self.add_module(f"{origins.ROOT}{number}", module)
        self.add_module(_STORAGE, holder := nn.Module())
        for number, tensor in enumerate(storage):
            holder.register_buffer(str(number), tensor)
        self.call = call

    def forward(self, *ingot_inputs: Tensor) -> Any:
        return self.call(self, ingot_inputs)


class PythonEntry:
    """A source with its examples. `sizes` take the place of the examples' own."""

    def __init__(
        self,
        source: Callable[..., Any],
        bound: BoundExamples,
        dims: Dims,
        sizes: Mapping[Axis, int],
    ) -> None:
        self._source, self._bound, self._dims, self._sizes = source, bound, dims, sizes
        self._invocation, self._modules = Invocation(source, bound), modules_of(source)
        self._concessions = _Concessions()
        self._checked: dict[Exported, Exported] = {}
        self._runs: dict[ExportedProgram, PhaseRun] = {}

    def with_sizes(self, fixed: FixedSizes) -> "PythonEntry":
        if not fixed:
            return self
        dims = dict.fromkeys(self._dims.keys() - dict(fixed).keys(), Dim.AUTO)
        return PythonEntry(self._source, self._bound, dims, {**self._sizes, **dict(fixed)})

    def trace(self, run: PhaseRun) -> Exported:
        arguments = self._bound.arguments
        with (
            torch_compat.own_shape_rules(),
            torch_compat.plain_mutation(),
            explained(arguments.ports, arguments.values),
        ):
            program, result, answers = self._export_somehow(run)
            tensors = tensors_of(program)
            used = (spec.target for spec, node in placeholders(program) if node.users)
            run.used = [x for name in used if isinstance(x := tensors.get(name or ""), Tensor)]
            run.written = [
                x for name in _written(program) if isinstance(x := tensors[name], Tensor)
            ]
            # A model in eval mode that still drops values means to.
            trains = any(x.training for root in self._modules for x in root.modules())
            training = training_effects(program) if trains else frozenset()
            lost = lost_gradients(program) if torch.is_grad_enabled() else {}
            is_port = [True] * len(result.paths) + [False] * len(run.after.variables)
            paths = [(INPUTS, port) for port in range(len(arguments.tensors))]
            # Such a tensor is about to be made state, and until then it cannot be functional.
            is_stale = any(id(x) in run.observer.heap.holders for x in run.written)
            remove_simple_effects(program.graph_module)
            exported = functional(program, arguments, result, is_port, self._dims, paths, is_stale)
        self._runs[exported.program] = run
        return dataclasses.replace(
            exported,
            answers=answers,
            transition=Transition({f"{_STORAGE}.{at}": x for at, x in enumerate(run.storage)}),
            examples=arguments.tensors,
            call=lambda *inputs: self._invocation.eager_outputs(result, inputs),
            training=training,
            lost_gradients=lost,
        )

    def samples(self, exported: Exported) -> list[caches.Sample]:
        found = map(self._invocation.rehearse, Shapes(exported).spread())
        return [(self._invocation.leaves, each.inputs) for each in found if each]

    def name_of(self, place: Place) -> str | None:
        for path, module in (x for root in self._modules for x in root.named_modules()):
            if torch_compat.buffers_of(module) is place.owner:
                return f"{path}.{place.key}".removeprefix(".")
        return None

    def checked(self, traces: list[Exported]) -> list[Exported]:
        """The same traces once they have been compared with eager, with what that has shown."""
        first = traces[0]
        if first not in self._checked:
            run = self._runs[first.program]
            changes = bool(run.layout.places or run.changed)
            if not comparison.compare_with_eager(self._invocation, traces, run.observer, changes):
                self._require_like_static(run)
            claims = comparison.sizes_unlike_eager(self._invocation, traces)
            self._checked[first] = dataclasses.replace(first, answers=(*first.answers, *claims))
        return [self._checked[first], *traces[1:]]

    def _require_like_static(self, run: PhaseRun) -> None:
        """Where eager cannot be rehearsed, a trace with plain sizes is the next best thing."""
        if self._dims:
            static = PhaseRun(run.layout, run.phase, run.storage)
            entry = PythonEntry(self._source, self._bound, {}, self._sizes)
            entry._concessions = self._concessions
            try:
                entry.trace(static)
                has_failed = False
            except IngotError:  # Its path up to there may still show a difference.
                has_failed = True
            if not run.observer.goes_like(static.observer, is_cut_short=has_failed):
                raise run.observer.divergence(static.observer)

    def _export_somehow(self, run: PhaseRun) -> tuple[ExportedProgram, Structure, tuple[Any, ...]]:
        while True:
            try:
                return self._export(run, self._concessions)
            except Exception as error:
                if (more := self._concede(run, error)) == self._concessions:
                    raise
                self._concessions = more

    def _concede(self, run: PhaseRun, error: Exception) -> _Concessions:
        granted = self._concessions
        if torch_compat.hashed_a_size(error):
            return dataclasses.replace(granted, hashes_sizes=True)
        if run.observer.asked_if_traced and not granted.admits_tracing:
            return dataclasses.replace(granted, admits_tracing=True)
        if needs_values(error) and not granted.settings and not run.needs(error):
            return dataclasses.replace(granted, settings=(*steering.settings_of(self._modules),))
        return granted

    def _export(
        self, run: PhaseRun, granted: _Concessions
    ) -> tuple[ExportedProgram, Structure, tuple[Any, ...]]:
        results: list[Structure] = []

        def call(root: nn.Module, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
            torch_compat.record_frames(origins.frames_to_record)
            run.real = dict(zip(map(torch_compat.memory_id, _weights(root)), real, strict=False))
            observer = Observer(
                TOLERATED, run.layout.places, granted.admits_tracing, restores=Restoring.ELEMENTS
            )
            fakes = list(root.get_submodule(_STORAGE).buffers())
            with (
                steering.as_literals(granted.settings),
                faithful_in_export(observer),
                marking_hooks(),
                run.installed(observer, fakes),
            ):
                result, outputs = self._invocation.call(observer, inputs)
                variables = run.collect()
            results.append(result)
            return (*outputs, *variables)

        def of_port(table: Mapping[Axis, Any], port: int) -> dict[int, Any]:
            return {axis: entry for (owner, axis), entry in table.items() if owner == port}

        examples = self._bound.arguments.tensors
        shapes = tuple(of_port(self._dims, port) for port in range(len(examples)))
        inputs = tuple(
            dynamic.stand_in(example, of_port(self._sizes, port), dynamic=bool(shapes[port]))
            for port, example in enumerate(examples)
        )
        root = _Root(self._modules, [x.tensor for x in run.storage], call)
        real = _weights(root)
        hashing = (
            torch_compat.hashable_sizes() if granted.hashes_sizes else contextlib.nullcontext()
        )
        with (
            torch_compat.without_attribute_checks(),
            torch_compat.answers_about_sizes() as answers,
            torch_compat.concrete_keys(sizes_too=False),
            hashing as hashed,
        ):
            program = torch.export.export(
                root,
                as_differentiated(inputs, self._bound.arguments.ports),
                dynamic_shapes=(shapes,) if self._dims else None,
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        if hashed and (run.has_table_by_number() or any(holds_table(x.code) for x in hashed)):
            raise UnsupportedError(
                f"the model looks up a dynamic size in a dict or a set{place_of(hashed[0].stack)}; "
                "compare it with if, or make that axis static"
            )
        return program, results[-1], tuple(dict.fromkeys(answer() for answer in answers))


def functional(
    program: ExportedProgram,
    arguments: Arguments,
    result: Structure,
    is_port: Sequence[bool],
    dims: Dims,
    paths: Sequence[Any],
    is_stale: bool = False,
) -> Exported:
    made = program if is_stale else functionalized(program)
    guards = (*torch_compat.guards_code(program), *torch_compat.guards_code(made))
    ranges = {**made.range_constraints, **program.range_constraints}
    unique = tuple(dict.fromkeys(guards))
    return Exported(made, arguments, result, tuple(is_port), dims, unique, tuple(paths), ranges)


def _weights(root: nn.Module) -> list[Tensor]:
    named = (
        *root.named_parameters(remove_duplicate=False),
        *root.named_buffers(remove_duplicate=False),
    )
    return [tensor for _, tensor in named]


def _written(program: ExportedProgram) -> list[str]:
    """The names of the weights that a program writes to, before it is made functional."""
    weights = {node: spec.target for spec, node in placeholders(program) if spec.target}
    found: dict[str | None, None] = {}
    for node in program.graph.nodes:
        for target in torch_compat.written_arguments(node.target, node.args, node.kwargs):
            while isinstance(target, Node) and _is_alias(target):
                target = target.args[0]
            found[weights.get(target)] = None
    return [name for name in found if name]


def _is_alias(node: Node) -> bool:
    target = node.target
    is_view = torch_compat.returns_view(target) or torch_compat.mutates(target)
    return bool(node.args) and (is_view or target is operator.getitem)
