"""Captures a source as a Program, with what Python needs in order to call its entry points."""

import contextlib
import itertools
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from ingot.capture import gradients, hub, script, sources
from ingot.capture.dynamic import AxisRanges
from ingot.capture.entries import Callee, Shared, import_entry
from ingot.capture.file_kinds import is_on_hub
from ingot.capture.files import load_files
from ingot.capture.sources import Exported
from ingot.capture.structure import Structure
from ingot.capture.training import warn_of_training
from ingot.errors import IngotError, UnsupportedError
from ingot.frontend import torch_private
from ingot.frontend.decisions import Decision
from ingot.frontend.diagnostics import Problem, quiet, unsupported
from ingot.frontend.lowering import RefusedError
from ingot.frontend.objects import custom_object
from ingot.frontend.origins import user_path
from ingot.frontend.rule import Chooser
from ingot.frontend.tensors import claim, tensors_of
from ingot.ir.convention import Convention
from ingot.ir.graph import Origin, Weight
from ingot.ir.program import Program
from ingot.ir.sizes import Symbol

ONLY_ENTRY = "forward"
"""The name of the entry point of a source that is not a dict."""

_ENTRY_NAME = re.compile(r"[A-Za-z_]\w*(::[\w.]+(\([ -~]*)?)?", re.ASCII)
_STATE_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
ONE_TRACE_AT_A_TIME: Any = threading.RLock()
"""PyTorch's tracers change its global tables while they run."""
os.register_at_fork(after_in_child=ONE_TRACE_AT_A_TIME._at_fork_reinit)


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    with ONE_TRACE_AT_A_TIME, torch_private.outside_traces():
        yield


@dataclass(frozen=True)
class Capture:
    """Its weights share memory with the source's, so they are not yet frozen."""

    program: Program
    conventions: Mapping[str, Convention]
    results: Mapping[str, Structure]
    """For each entry point, what turns its flat outputs into the source's own types."""
    decisions: tuple[Decision, ...]
    exports: Mapping[str, Exported]
    example_sizes: Mapping[str, Mapping[Symbol, int]]
    values: Mapping[str, Mapping[Node, Any]]
    """For each entry point, what each node of PyTorch's graph became."""

    @property
    def schemas(self) -> dict[str, str]:
        """Of its operators, by the names that origins give them."""
        operators = {decision.operator for decision in self.decisions}
        return {str(operator): torch_private.schema(operator) for operator in operators}

    def warn_of_training(self) -> None:
        warn_of_training(effect for x in self.exports.values() for effect in x.training)


def _ignore(name: str, program: ExportedProgram) -> None:
    """Shows no graph."""


def capture(
    source: Any,
    example_inputs: Any,
    dynamic_shapes: Any,
    chooser: Chooser,
    show_graph: Callable[[str, ExportedProgram], None] = _ignore,
    differentiated: Collection[str] = (),
) -> Capture:
    """`show_graph` sees the ATen graph of each entry point before that is imported."""
    captured, problems = try_capture(
        source, example_inputs, dynamic_shapes, chooser, show_graph, differentiated
    )
    if problems:
        raise unsupported(problems)
    return captured


def try_capture(
    source: Any,
    example_inputs: Any,
    dynamic_shapes: Any,
    chooser: Chooser,
    show_graph: Callable[[str, ExportedProgram], None] = _ignore,
    differentiated: Collection[str] = (),
) -> tuple[Capture, list[Problem]]:
    """Also the problems, for which `capture` would raise. With any, entry points are missing."""
    shared = Shared(chooser)
    # In the caller's inference mode autograd would record nothing, and every gradient be zero.
    mode = torch.inference_mode(False) if differentiated else contextlib.nullcontext()
    with ONE_TRACE_AT_A_TIME, quiet(), mode:
        with torch.set_grad_enabled(bool(differentiated)):
            exports = _export(source, example_inputs, dynamic_shapes, bool(differentiated))
        for name, exported in exports.items():
            show_graph(name, exported.program)
        callees = {name: x for name, x in _import(exports, differentiated, shared) if x}
    captured = Capture(
        Program(tuple(callee.entry for callee in callees.values())),
        {name: callee.convention for name, callee in callees.items()},
        {name: callee.result for name, callee in callees.items()},
        tuple(shared.decisions),
        exports,
        shared.example_sizes,
        shared.values,
    )
    return captured, shared.problems


def _export(
    source: Any, example_inputs: Any, dynamic_shapes: Any, differentiates: bool
) -> dict[str, Exported]:
    if is_on_hub(source):
        name = os.fspath(source)
        return hub.export_entries(name, example_inputs, dynamic_shapes, not differentiates)
    ranges = dynamic_shapes if isinstance(dynamic_shapes, AxisRanges) else None
    if ranges and isinstance(source, Mapping):
        dynamic_shapes = dict.fromkeys(source, replace(ranges, is_shared=True))
    requests = _requests(source, example_inputs, dynamic_shapes)
    exports = {name: _export_one(*request) for name, request in requests.items()}
    if ranges and not ranges.is_shared:
        ranges.require_among({port: None for x in exports.values() for port in x.arguments.ports})
    return exports


def _export_one(source: Any, examples: Any, dynamic_shapes: Any) -> Exported:
    if is_on_hub(source):
        return hub.export_entries(os.fspath(source), examples, dynamic_shapes, False)[ONLY_ENTRY]
    export = script.export_script if script.is_script(source) else sources.export_source
    return export(source, examples, dynamic_shapes)


def _import(
    exports: Mapping[str, Exported], differentiated: Collection[str], shared: Shared
) -> list[tuple[str, Callee | None]]:
    weights = {name: _weights(x.program, shared) for name, x in exports.items()}
    chosen, trained = {}, dict[Weight, str]()
    if differentiated:
        available = {k: gradients.differentiable(x, weights[k]) for k, x in exports.items()}
        chosen = gradients.select(available, differentiated)
    for name, exported in exports.items():
        signature = exported.program.graph_signature
        updates = (x.target for x in signature.output_specs if x.kind in _STATE_UPDATES)
        shared.state.update(weights[name][x] for x in updates if x in weights[name])
        for path, at in chosen[name]["parameters"].items() if chosen else ():
            trained.setdefault(weights[name][signature.input_specs[at].target or ""], path)
    shared.state.update(trained)
    _require_own_memory(shared.state, {x for used in weights.values() for x in used.values()})
    callees = [(name, import_entry(name, x, weights[name], shared)) for name, x in exports.items()]
    for name in chosen:
        product = f"{name}_vjp"
        made = gradients.import_product(product, exports[name], weights[name], chosen[name], shared)
        callees.append((product, made))
    if trained:
        taken: set[str] = set()
        callees += gradients.training_entries(
            {claim(x, taken): w for w, x in trained.items()}
        ).items()
    if taken_twice := [name for name, _ in callees[len(exports) :] if name in exports]:
        raise IngotError(f"gradients adds an entry point '{taken_twice[0]}'; rename yours")
    return callees


def _requests(source: Any, examples: Any, dynamic_shapes: Any) -> dict[str, tuple[Any, Any, Any]]:
    if not isinstance(source, Mapping):
        source, examples = {ONLY_ENTRY: source}, {ONLY_ENTRY: examples}
        dynamic_shapes = {ONLY_ENTRY: dynamic_shapes}
    if not source:
        raise IngotError("the dict of entry points is empty")
    if any(isinstance(entry, torch.Tensor) for entry in source.values()):
        raise IngotError(
            "the source is a state_dict, without the model's code; "
            "make the module, call its load_state_dict, and pass the module"
        )
    for name in source:
        if not (isinstance(name, str) and _ENTRY_NAME.fullmatch(name)):
            raise IngotError(
                f"the entry point {name!r} needs a name that is a C identifier, or a schema"
            )
    for what, given in (("example_inputs", examples), ("dynamic_shapes", dynamic_shapes)):
        if given is not None and not (isinstance(given, Mapping) and set(given) <= set(source)):
            raise IngotError(f"{what} must be a dict by entry point: {', '.join(source)}")
    paths = {n: x for n, x in source.items() if isinstance(x, str | os.PathLike)}
    files = load_files({name: path for name, path in paths.items() if not is_on_hub(path)})
    return {
        name: (files.get(name, entry), (examples or {}).get(name), (dynamic_shapes or {}).get(name))
        for name, entry in source.items()
    }


def _weights(program: ExportedProgram, shared: Shared) -> dict[str, Weight]:
    """The weights that the program reads or writes, by their names in it."""
    signature, tensors, weights = program.graph_signature, tensors_of(program), {}
    written = {spec.target for spec in signature.output_specs if spec.kind in _STATE_UPDATES}
    for spec, node in sources.placeholders(program):
        if spec.target is not None and (node.users or spec.target in written):
            name, tensor = user_path(spec.target), tensors[spec.target]
            try:
                if custom := custom_object(tensor):
                    weights[spec.target] = shared.weights.instance(custom)
                    shared.state.add(weights[spec.target])
                elif isinstance(tensor, torch.Tensor):
                    weights[spec.target] = shared.weights.weight(name, tensor)
                else:
                    raise RefusedError("its class is not one of an ingot.Library; define it there")
            except RefusedError as error:
                shared.problems.append(Problem(Origin(f"the weight '{name}'"), str(error)))
    return weights


def _require_own_memory(state: set[Weight], weights: set[Weight]) -> None:
    for changed, other in itertools.product(state, weights):
        if changed is not other and np.shares_memory(changed.array, other.array):
            raise UnsupportedError(
                f"the model changes '{changed.name}', which shares memory with '{other.name}'; "
                "keep one buffer, and take views of it in forward"
            )
