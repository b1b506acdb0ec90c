"""Captures a source as a Program, with what Python needs in order to call its entry points."""

import itertools
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec, OutputKind
from torch.fx import Node

from ingot.errors import IngotError, UnsupportedError
from ingot.frontend import arithmetic, complex_values, guards, sources, structure
from ingot.frontend.complex_values import stored_type
from ingot.frontend.decisions import Decision
from ingot.frontend.diagnostics import Problem, quiet, unsupported
from ingot.frontend.draws import STATE
from ingot.frontend.frames import MISSING
from ingot.frontend.importer import Importer
from ingot.frontend.lowering import RefusedError
from ingot.frontend.origins import user_path
from ingot.frontend.rule import Chooser
from ingot.frontend.sources import Exported
from ingot.frontend.structure import Structure
from ingot.frontend.symbols import bind_sizes
from ingot.frontend.tensors import WeightTable, array_of
from ingot.ir.builder import Builder
from ingot.ir.convention import Convention
from ingot.ir.graph import Origin, Value, Weight
from ingot.ir.program import Entry, Program, Signature

ONLY_ENTRY = "forward"
"""The name of the entry point of a source that is not a dict."""

_STATE_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_ONE_AT_A_TIME = threading.RLock()
"""Export changes PyTorch's global tables while it runs."""


@dataclass(frozen=True)
class Capture:
    """Its weights share memory with the source's, so they are not yet frozen."""

    program: Program
    conventions: Mapping[str, Convention]
    results: Mapping[str, Structure]
    """For each entry point, what turns its flat outputs into the source's own types."""
    decisions: tuple[Decision, ...]


@dataclass
class _Shared:
    """What the entry points of a source have in common."""

    chooser: Chooser
    table: WeightTable = field(default_factory=WeightTable)
    state: set[Weight] = field(default_factory=set)
    generator: Weight = field(
        default_factory=lambda: Weight("random generator", STATE.dtype, np.zeros((), np.uint64))
    )
    problems: list[Problem] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)


def _ignore(name: str, program: ExportedProgram) -> None:
    """Shows no graph."""


def capture(
    source: Any,
    example_inputs: Any,
    dynamic_shapes: Any,
    chooser: Chooser,
    show_graph: Callable[[str, ExportedProgram], None] = _ignore,
) -> Capture:
    """`show_graph` sees the ATen graph of each entry point before that is imported."""
    exports, entries, shared = _import_source(
        source, example_inputs, dynamic_shapes, chooser, show_graph
    )
    if shared.problems:
        raise unsupported(shared.problems)
    return Capture(
        Program(tuple(entry for entry in entries if entry)),
        {name: _convention(exported) for name, exported in exports.items()},
        {name: exported.result for name, exported in exports.items()},
        tuple(shared.decisions),
    )


def survey(
    source: Any, example_inputs: Any, dynamic_shapes: Any, chooser: Chooser
) -> tuple[list[Decision], list[Problem]]:
    """How each call would be compiled, and all that stands in the way, which is no error here."""
    shared = _import_source(source, example_inputs, dynamic_shapes, chooser, _ignore)[2]
    return shared.decisions, shared.problems


def _import_source(
    source: Any,
    example_inputs: Any,
    dynamic_shapes: Any,
    chooser: Chooser,
    show_graph: Callable[[str, ExportedProgram], None],
) -> tuple[dict[str, Exported], list[Entry | None], _Shared]:
    with _ONE_AT_A_TIME, quiet():
        requests = _requests(source, example_inputs, dynamic_shapes)
        exports = {name: sources.export_source(*request) for name, request in requests.items()}
        for name, exported in exports.items():
            show_graph(name, exported.program)
        shared = _Shared(chooser)
        weights = {name: _weights(x.program, shared) for name, x in exports.items()}
        shared.state.update(
            weights[name][spec.target]
            for name, exported in exports.items()
            for spec in exported.program.graph_signature.output_specs
            if spec.kind in _STATE_UPDATES and spec.target in weights[name]
        )
        _require_own_memory(shared.state, {x for used in weights.values() for x in used.values()})
        entries = [_import_entry(name, x, weights[name], shared) for name, x in exports.items()]
    return exports, entries, shared


def _requests(source: Any, examples: Any, dynamic_shapes: Any) -> dict[str, tuple[Any, Any, Any]]:
    if not isinstance(source, Mapping):
        source, examples = {ONLY_ENTRY: source}, {ONLY_ENTRY: examples}
        dynamic_shapes = {ONLY_ENTRY: dynamic_shapes}
    if not source:
        raise IngotError("the dict of entry points is empty")
    for name in source:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise IngotError(f"the entry point {name!r} needs a name that is a C identifier")
    for what, given in (("example_inputs", examples), ("dynamic_shapes", dynamic_shapes)):
        if given is not None and not (isinstance(given, Mapping) and set(given) <= set(source)):
            raise IngotError(f"{what} must be a dict by entry point: {', '.join(source)}")
    files = {
        n: sources.load_program(x) for n, x in source.items() if isinstance(x, str | os.PathLike)
    }
    for first, second in itertools.combinations(files.values(), 2):
        _share_if_one_module(first, second)
    return {
        name: (files.get(name, entry), (examples or {}).get(name), (dynamic_shapes or {}).get(name))
        for name, entry in source.items()
    }


def _tensors(program: ExportedProgram) -> dict[str, Any]:
    return {**program.state_dict, **program.constants}


def _share_if_one_module(first: ExportedProgram, second: ExportedProgram) -> None:
    """Files do not say which tensors were shared. All were, if all names and values agree."""

    def named(program: ExportedProgram) -> dict[str, torch.Tensor]:
        signature, tensors = program.graph_signature, _tensors(program)
        return {name: tensors[name] for name in (*signature.parameters, *signature.buffers)}

    def equal(left: torch.Tensor, right: torch.Tensor) -> bool:
        alike = (left.dtype, left.shape) == (right.dtype, right.shape)
        return alike and array_of(left).tobytes() == array_of(right).tobytes()

    ours, theirs = named(first), named(second)
    if ours.keys() == theirs.keys() and all(equal(ours[name], theirs[name]) for name in ours):
        for name, tensor in ours.items():
            (second.state_dict if name in second.state_dict else second.constants)[name] = tensor


def _weights(program: ExportedProgram, shared: _Shared) -> dict[str, Weight]:
    """The weights that the program reads or writes, by their names in it."""
    signature, tensors, weights = program.graph_signature, _tensors(program), {}
    written = {spec.target for spec in signature.output_specs if spec.kind in _STATE_UPDATES}
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(signature.input_specs, placeholders, strict=True):
        if spec.target is not None and (node.users or spec.target in written):
            name, tensor = user_path(spec.target), tensors[spec.target]
            try:
                if not isinstance(tensor, torch.Tensor):
                    raise RefusedError("it is an object of a custom class; use tensors")
                weights[spec.target] = shared.table.weight(name, tensor)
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


def _import_entry(
    name: str,
    exported: Exported,
    weights: Mapping[str, Weight],
    shared: _Shared,
) -> Entry | None:
    state, problems = shared.state, shared.problems
    program, ports, builder = exported.program, exported.arguments.ports, Builder()
    nodes = sources.user_inputs(program)
    examples = {n.name: x for n in nodes if isinstance(x := n.meta.get("val"), torch.Tensor)}
    dynamic = bind_sizes(exported, list(examples.values()))
    held: dict[str | Weight, Any] = {node.name: node.meta.get("val") for node in nodes}
    for port, (placeholder, example) in zip(ports, examples.items(), strict=True):
        try:
            held[placeholder] = builder.param(stored_type(dynamic.table.type(example)))
        except RefusedError as error:
            held[placeholder] = MISSING
            problems.append(Problem(Origin(f"the input '{port}'"), str(error)))
    own_state = tuple(dict.fromkeys(weight for weight in weights.values() if weight in state))
    for weight in dict.fromkeys(weights.values()):
        held[weight] = builder.param(weight.type) if weight in state else builder.constant(weight)

    by_path = dict(zip(exported.guard_paths, examples.values(), strict=True))
    for code in exported.guards:
        try:
            condition = dynamic.table.condition(guards.parse_guard(code, by_path))
            builder.demand(condition.margin, condition.text)
        except RefusedError as error:
            problems.append(Problem(Origin("a condition on the inputs"), str(error)))

    def operand(target: str | None) -> Any:
        return held.get(weights.get(target or "", target or ""), MISSING)

    def argument(spec: InputSpec, node: Node) -> Any:
        value, example = operand(spec.target or spec.arg.name), node.meta.get("val")
        is_complex = isinstance(value, Value) and example is not None and example.is_complex()
        return complex_values.loaded(builder, value, is_complex)

    importer = Importer(builder, shared.chooser, shared.table, dynamic.examples)
    specs = program.graph_signature
    arguments = map(argument, specs.input_specs, program.graph.find_nodes(op="placeholder"))
    results = importer.run(program.graph_module, dynamic.table, list(arguments))
    problems += importer.problems.values()
    shared.decisions += importer.decisions
    if problems:
        return None

    returned, updates = [], {}
    for spec, result in zip(specs.output_specs, results, strict=True):
        if spec.kind is not OutputKind.USER_OUTPUT:
            param, new = operand(spec.target), arithmetic.in_memory(builder, result)
            new = builder.broadcast(builder.cast(new, param.dtype), param.shape)
            updates[builder.params.index(param)] = new
        else:
            returned.append(result)
    outputs = [
        arithmetic.in_memory(builder, x) for x in itertools.compress(returned, exported.is_port)
    ]
    generator = shared.generator if importer.draws.state else None
    if generator:
        own_state += (generator,)
        updates[len(builder.params) - 1] = importer.draws.advanced()
    updated = tuple(sorted(updates))
    graph = builder.finish([*outputs, *(updates[position] for position in updated)])
    signature = Signature(
        name,
        ports,
        _output_names(exported.result, ports),
        own_state,
        updated,
        tuple(dynamic.bindings),
        tuple(builder.conditions),
        generator,
    )
    return Entry(signature, graph)


def _output_names(result: Structure, inputs: tuple[str, ...]) -> tuple[str, ...]:
    """A named field lends its name, without the prefix. No output is named like an input."""
    paths = [p[1:] if len(p) > 1 and isinstance(p[1], str) else p for p in result.paths]
    return structure.port_names([*((name,) for name in inputs), *paths])[len(inputs) :]


def _convention(exported: Exported) -> Convention:
    arguments = exported.arguments
    trees = (argument.tree for argument in arguments.structures)
    parameters = tuple(zip(arguments.values, trees, strict=True))
    return Convention(parameters, arguments.positional, exported.result.tree)
