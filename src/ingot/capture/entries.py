"""Imports an exported program as an entry point, and what the entry points of a source share."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import GraphModule, Node

from ingot.capture import saved_guards, sources, structure
from ingot.capture.sources import Exported
from ingot.capture.structure import Structure
from ingot.capture.symbols import bind_sizes
from ingot.frontend import arithmetic, complex_values
from ingot.frontend.decisions import Decision
from ingot.frontend.diagnostics import Problem
from ingot.frontend.draws import STATE
from ingot.frontend.frames import MISSING
from ingot.frontend.importer import Importer
from ingot.frontend.lowering import RefusedError
from ingot.frontend.rule import Chooser
from ingot.frontend.symbolic import SizeTable
from ingot.frontend.tensors import WeightTable
from ingot.ir.builder import Builder
from ingot.ir.convention import Convention
from ingot.ir.dtypes import DType
from ingot.ir.graph import Origin, TensorType, Value, Weight
from ingot.ir.program import Entry, Signature
from ingot.ir.sizes import Symbol


@dataclass
class Shared:
    """What the entry points of one source have in common, and what importing them has found."""

    chooser: Chooser
    weights: WeightTable = field(default_factory=WeightTable)
    state: set[Weight] = field(default_factory=set)
    generator: Weight = field(
        default_factory=lambda: Weight("random generator", STATE.dtype, np.zeros((), np.uint64))
    )
    problems: list[Problem] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    example_sizes: dict[str, Mapping[Symbol, int]] = field(default_factory=dict)
    values: dict[str, Mapping[Node, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Callee:
    """An entry point, with what Python needs in order to call it."""

    entry: Entry
    convention: Convention
    result: Structure


class EntryBuilder:
    """Builds an entry point. Its parameters are a program's inputs, any others, and the state."""

    def __init__(
        self,
        exported: Exported,
        weights: Mapping[str, Weight],
        shared: Shared,
        more_inputs: Sequence[torch.Tensor] = (),
    ) -> None:
        self.builder, self._shared, self._weights = Builder(), shared, weights
        nodes = sources.user_inputs(exported.program)
        examples = {n.name: x for n in nodes if isinstance(x := n.meta.get("val"), torch.Tensor)}
        self.dynamic = bind_sizes(exported, list(examples.values()))
        self._held: dict[str | Weight, Any] = {node.name: node.meta.get("val") for node in nodes}
        for port, (name, example) in zip(exported.arguments.ports, examples.items(), strict=True):
            self._held[name] = self._param(f"the input '{port}'", example)
        self.more_inputs = [self._param("an output", example) for example in more_inputs]
        self.state = tuple(dict.fromkeys(x for x in weights.values() if x in shared.state))
        for weight in dict.fromkeys(weights.values()):
            is_state = weight in shared.state
            self._held[weight] = (
                self.builder.param(weight.type) if is_state else self.builder.constant(weight)
            )
        by_path = dict(zip(exported.guard_paths, examples.values(), strict=True))
        for code in exported.guards:
            try:
                condition = self.dynamic.table.condition(saved_guards.parse_guard(code, by_path))
                self.builder.demand(condition.margin, condition.text)
            except RefusedError as error:
                shared.problems.append(Problem(Origin("a condition on the inputs"), str(error)))
        self.arguments = [self._argument(*x) for x in sources.placeholders(exported.program)]
        """One for each of the program's placeholders."""
        self.importer = Importer(
            self.builder, shared.chooser, shared.weights, self.dynamic.examples
        )

    def _param(self, what: str, example: torch.Tensor) -> Any:
        try:
            type: TensorType = self.dynamic.table.type(example)
        except RefusedError as error:
            self._shared.problems.append(Problem(Origin(what), str(error)))
            return MISSING
        return self.builder.param(complex_values.stored_type(type))

    def stored(self, target: str | None) -> Any:
        """The parameter or the constant for an input or a weight of the program."""
        return self._held.get(self._weights.get(target or "", target or ""), MISSING)

    def _argument(self, spec: InputSpec, node: Node) -> Any:
        value, example = self.stored(spec.target or spec.arg.name), node.meta.get("val")
        if spec.kind is InputKind.TOKEN:
            return self.builder.full((0,), 0, DType.float32)
        is_complex = isinstance(value, Value) and torch.is_tensor(example) and example.is_complex()
        return complex_values.loaded(self.builder, value, is_complex)

    def run(
        self, module: GraphModule, table: SizeTable, arguments: Sequence[Any]
    ) -> list[Any] | None:
        """None if this or any earlier entry point has a problem."""
        results = self.importer.run(module, table, arguments)
        self._shared.problems += self.importer.problems.values()
        self._shared.decisions += self.importer.decisions
        return None if self._shared.problems else results

    def finish(
        self,
        name: str,
        inputs: tuple[str, ...],
        outputs: Mapping[str, Any],
        updates: Mapping[Value, Value],
    ) -> Entry:
        self._shared.example_sizes[name] = self.dynamic.examples
        self._shared.values[name] = self.importer.values
        builder, draws, state = self.builder, self.importer.draws, self.state
        results = [arithmetic.in_memory(builder, x) for x in outputs.values()]
        if draws.state:
            state, updates = (
                (*state, self._shared.generator),
                {**updates, draws.state: draws.advanced()},
            )
        updated = tuple(at for at, param in enumerate(builder.params) if param in updates)
        graph = builder.finish([*results, *(updates[builder.params[at]] for at in updated)])
        signature = Signature(
            name,
            inputs,
            tuple(outputs),
            state,
            updated,
            tuple(self.dynamic.bindings),
            tuple(builder.conditions),
            self._shared.generator if draws.state else None,
        )
        return Entry(signature, graph)


def import_entry(
    name: str, exported: Exported, weights: Mapping[str, Weight], shared: Shared
) -> Callee | None:
    entry, program = EntryBuilder(exported, weights, shared), exported.program
    results = entry.run(program.graph_module, entry.dynamic.table, entry.arguments)
    if results is None:
        return None
    builder, returned, updates = entry.builder, [], {}
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            returned.append(result)
        elif spec.kind is not OutputKind.TOKEN:
            param, new = entry.stored(spec.target), arithmetic.in_memory(builder, result)
            updates[param] = builder.broadcast(builder.cast(new, param.dtype), param.shape)
    ports = exported.arguments.ports
    names = output_names(exported.result, ports)
    outputs = dict(zip(names, itertools.compress(returned, exported.is_port), strict=True))
    return Callee(
        entry.finish(name, ports, outputs, updates), convention_of(exported), exported.result
    )


def output_names(result: Structure, inputs: tuple[str, ...]) -> tuple[str, ...]:
    """A named field lends its name, without the prefix. No output is named like an input."""
    paths = [p[1:] if len(p) > 1 and isinstance(p[1], str) else p for p in result.paths]
    return structure.port_names([*((name,) for name in inputs), *paths])[len(inputs) :]


def convention_of(exported: Exported) -> Convention:
    arguments = exported.arguments
    trees = (argument.tree for argument in arguments.structures)
    parameters = tuple(zip(arguments.values, trees, strict=True))
    return Convention(parameters, arguments.positional, exported.result.tree)
