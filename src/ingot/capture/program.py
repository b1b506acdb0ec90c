"""Captures a source as a Program, with what Python needs in order to call its entry points."""

import contextlib
import functools
import itertools
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ingot import host, torch_compat
from ingot.capture import gradients, sources
from ingot.capture.entries import Callee, Shared, import_entry
from ingot.capture.exported import Exported
from ingot.capture.file_kinds import is_on_hub
from ingot.capture.files import load_files
from ingot.capture.flow.choice import OptionalStaging
from ingot.capture.given_inputs import port_tensors
from ingot.capture.hf.exporting import export_entries
from ingot.capture.modules import modules_of
from ingot.capture.quantized.substitution import emulating_quantization
from ingot.capture.sizes.dynamic import AxisRanges
from ingot.capture.sizes.small_sizes import Case, find_cases, may_need_specialization
from ingot.capture.sizes.symbols import DynamicSizes, bind_sizes
from ingot.capture.state.model_state import StateMachine
from ingot.capture.structure import Structure
from ingot.capture.torchscript.conversion import export_script
from ingot.capture.torchscript.mirrors import Mirrors
from ingot.capture.training import warn_of_training
from ingot.errors import IngotError, UnsupportedError, warn_user
from ingot.ir.convention import Convention
from ingot.ir.graph import Weight
from ingot.ir.program import Program, general_name
from ingot.ir.sizes import Symbol
from ingot.lower.decisions import Decision
from ingot.lower.diagnostics import Problem, quiet, unsupported
from ingot.lower.rule import Chooser
from ingot.lower.tensors import claim
from ingot.torch_compat import torchscript

ONLY_ENTRY = "forward"
"""The name of the entry point of a source that is not a dict."""

_ENTRY_NAME = re.compile(r"[A-Za-z_]\w*(::[\w.]+(\([ -~]*)?)?", re.ASCII)
ONE_TRACE_AT_A_TIME: Any = threading.RLock()
"""PyTorch's tracers change its global tables while they run."""
host.after_fork(lambda: ONE_TRACE_AT_A_TIME._at_fork_reinit())


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    with ONE_TRACE_AT_A_TIME, torch_compat.outside_traces():
        yield


@dataclass(frozen=True)
class Capture:
    """An imported source. The weights still share memory with the source's tensors."""

    program: Program
    conventions: Mapping[str, Convention]
    results: Mapping[str, Structure]
    """For each entry point, the structure that rebuilds the source's types from flat outputs."""
    decisions: tuple[Decision, ...]
    exports: Mapping[str, Exported]
    """The trace of each entry point's first call."""
    traces: Mapping[str, Sequence[Exported]]
    """For each entry point and specialization, its trace in every phase of the state."""
    example_sizes: Mapping[str, Mapping[Symbol, int]]
    values: Mapping[str, Mapping[Node, Any]]
    """For each entry point, the value that each FX node was imported as."""
    has_entries: bool
    """Whether the source is a dict of entry points."""
    products: Mapping[str, Exported]
    """The trace of each vector-Jacobian product. Its `call` also takes the cotangents."""

    @property
    def schemas(self) -> dict[str, str]:
        """The schema of each operator that the model uses, by the name that origins give it."""
        operators = {decision.operator for decision in self.decisions}
        return {str(operator): torch_compat.schema(operator) for operator in operators}

    def serving(self, name: str, shapes: Sequence[Sequence[int]]) -> str:
        """The specialization of `name` that the runtime picks for inputs of these shapes."""
        entries = (x for x in self.program.entries if general_name(x.signature.name) == name)
        return next((x.signature.name for x in entries if x.accepts(shapes)), name)

    def flattened(self, given: Any) -> dict[str, list[torch.Tensor]]:
        """Converts inputs from the form of `example_inputs` to a tensor for each port."""
        if not self.has_entries:
            given = {ONLY_ENTRY: given}
        elif not isinstance(given, Mapping) or not set(given) <= set(self.exports):
            raise IngotError(f"inputs must be dicts by entry point: {', '.join(self.exports)}")
        return {name: port_tensors(self.conventions[name], x) for name, x in given.items()}

    def warn_of_training(self) -> None:
        warn_of_training(effect for x in self.exports.values() for effect in x.training)


def capture(
    source: Any,
    example_inputs: Any,
    dynamic_shapes: Any,
    chooser: Chooser,
    show_graph: Callable[[str, ExportedProgram], None] | None = None,
    differentiated: Collection[str] = (),
) -> Capture:
    """Traces and imports a source. `show_graph` sees each ATen graph before it is imported."""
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
    show_graph: Callable[[str, ExportedProgram], None] | None = None,
    differentiated: Collection[str] = (),
) -> tuple[Capture, list[Problem]]:
    """Like `capture`, but returns the problems. If there are any, entry points are missing."""
    attempt = functools.partial(
        _attempt, source, example_inputs, dynamic_shapes, chooser, show_graph, differentiated
    )
    optional = OptionalStaging(is_allowed=not differentiated)
    try:
        captured, problems = attempt(optional)
        if not (problems and optional.was_used):
            return captured, problems
    except IngotError:
        if not optional.was_used:
            raise
    return attempt(OptionalStaging())


def _attempt(
    source: Any,
    example_inputs: Any,
    dynamic_shapes: Any,
    chooser: Chooser,
    show_graph: Callable[[str, ExportedProgram], None] | None,
    differentiated: Collection[str],
    optional: OptionalStaging,
) -> tuple[Capture, list[Problem]]:
    # In the caller's inference mode autograd would record nothing, and every gradient be zero.
    mode = torch.inference_mode(False) if differentiated else contextlib.nullcontext()
    mirrors, entries = Mirrors(), source.values() if isinstance(source, Mapping) else [source]
    modules = [x for entry in entries for x in modules_of(entry)]
    with (
        ONE_TRACE_AT_A_TIME,
        quiet(),
        mode,
        torch.set_grad_enabled(bool(differentiated)),
        emulating_quantization(modules),
        mirrors.in_place_of_scripts(modules if optional.is_allowed else ()) as has_scripts,
    ):
        optional.was_used |= has_scripts
        exports = _export(
            source, example_inputs, dynamic_shapes, bool(differentiated), optional, mirrors
        )
        cases = {name: [Case({}, _phases(x))] for name, x in exports.items()}
        if show_graph:
            for name, (case,) in cases.items():
                show_graph(name, case.traces[0].program)
        dynamic = {name: bind_sizes(case.traces[0]) for name, (case,) in cases.items()}
        shared = Shared(chooser)
        callees = _import(cases, dynamic, differentiated, shared)
        if not shared.problems and any(map(may_need_specialization, callees.values())):
            cases, shared = _with_small_sizes(exports, dynamic, chooser), Shared(chooser)
            callees = _import(cases, dynamic, differentiated, shared)
    for omission in (text for x in exports.values() for text in x.omissions):
        warn_user(omission)
    general = {name: x for name, x in callees.items() if general_name(name) == name}
    captured = Capture(
        Program(tuple(callee.entry for callee in (general | callees).values())),
        {name: callee.convention for name, callee in general.items()},
        {name: callee.result for name, callee in general.items()},
        tuple(shared.decisions),
        {name: replace(cases[name][0].traces[0], call=x.call) for name, x in exports.items()},
        {case.name(name): case.traces for name in cases for case in cases[name]},
        shared.example_sizes,
        shared.values,
        isinstance(source, Mapping),
        shared.products,
    )
    return captured, shared.problems


def _phases(exported: Exported) -> list[Exported]:
    assert exported.phases is not None
    return exported.phases(frozenset())


def _with_small_sizes(
    exports: Mapping[str, Exported], dynamic: Mapping[str, DynamicSizes], chooser: Chooser
) -> dict[str, list[Case]]:
    def cases_of(name: str) -> list[Case]:
        def imported(traces: Sequence[Exported], sizes: DynamicSizes) -> Callee | None:
            scratch.problems.clear()
            for exported in traces:
                scratch.register(exported)
            return import_entry(name, traces, sizes, _phases(exports[name])[0].result, scratch)

        return find_cases(exports[name], dynamic[name], imported)

    while True:  # A trace at another size may find more state, which invalidates all the others.
        before, scratch = list(map(_phases, exports.values())), Shared(chooser)
        cases = {name: cases_of(name) for name in exports}
        if before == list(map(_phases, exports.values())):
            return cases


def _export(
    source: Any,
    example_inputs: Any,
    dynamic_shapes: Any,
    differentiates: bool,
    optional: OptionalStaging,
    mirrors: Mirrors,
) -> dict[str, Exported]:
    if is_on_hub(source):
        name = os.fspath(source)
        return export_entries(name, example_inputs, dynamic_shapes, with_cache=not differentiates)
    ranges = dynamic_shapes if isinstance(dynamic_shapes, AxisRanges) else None
    if ranges and isinstance(source, Mapping):
        dynamic_shapes = dict.fromkeys(source, replace(ranges, is_shared=True))
    requests = _requests(source, example_inputs, dynamic_shapes)
    state = StateMachine()
    exports = {
        name: _export_one(*request, state, optional, mirrors) for name, request in requests.items()
    }
    if ranges and not ranges.is_shared:
        ranges.require_among({port: None for x in exports.values() for port in x.arguments.ports})
    return exports


def _export_one(
    source: Any,
    examples: Any,
    dynamic_shapes: Any,
    state: StateMachine,
    optional: OptionalStaging,
    mirrors: Mirrors,
) -> Exported:
    def export(python: Any) -> Exported:
        return sources.export_source(python, examples, dynamic_shapes, state, optional)

    if is_on_hub(source):
        entries = export_entries(os.fspath(source), examples, dynamic_shapes, with_cache=False)
        return entries[ONLY_ENTRY]
    if torchscript.is_script(source):
        return export_script(source, examples, mirrors, export)
    return export(source)


def _import(
    cases: Mapping[str, Sequence[Case]],
    dynamic: Mapping[str, DynamicSizes],
    differentiated: Collection[str],
    shared: Shared,
) -> dict[str, Callee]:
    every = {case.name(name): (name, case) for name in cases for case in cases[name]}
    for exported in (x for _, case in every.values() for x in case.traces):
        shared.register(exported)
    chosen, trained = {}, dict[Weight, str]()
    firsts = {name: case.traces[0] for name, (_, case) in every.items()}
    if differentiated:
        available = {k: gradients.differentiable(x, shared.used[x]) for k, x in firsts.items()}
        chosen = gradients.select(available, differentiated)
    for name, groups in chosen.items():
        specs = firsts[name].program.graph_signature.input_specs
        for path, at in groups["parameters"].items():
            trained.setdefault(shared.used[firsts[name]][specs[at].target or ""], path)
    shared.state.update(trained)
    _require_own_memory(shared.state, {x for used in shared.used.values() for x in used.values()})
    callees, added = {}, {}
    for name, (general, case) in every.items():
        sizes, result = dynamic[general].narrowed(case.values), firsts[general].result
        if callee := import_entry(name, case.traces, sizes, result, shared):
            callees[name] = case.guarded(callee)
    for name, (general, case) in every.items():
        if name not in chosen:
            continue
        sizes, product = dynamic[general].narrowed(case.values), f"{name}_vjp"
        if callee := gradients.import_vjp(product, case.traces, sizes, chosen[name], shared):
            added[product] = case.guarded(callee)
    if trained:
        taken: set[str] = set()
        added |= gradients.training_entries({claim(x, taken): w for w, x in trained.items()})
    if taken_twice := [name for name in added if name in cases]:
        raise IngotError(f"gradients adds an entry point '{taken_twice[0]}'; rename yours")
    return callees | added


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


def _require_own_memory(state: set[Weight], weights: set[Weight]) -> None:
    for changed, other in itertools.product(state, weights):
        if changed is not other and np.shares_memory(changed.array, other.array):
            raise UnsupportedError(
                f"the model changes '{changed.name}', which shares memory with '{other.name}'; "
                "keep one buffer, and take views of it in forward"
            )
