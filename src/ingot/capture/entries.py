"""Imports the traces of an entry point as one Graph."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import GraphModule, Node

from ingot import torch_compat
from ingot.capture import structure
from ingot.capture.exported import Exported, Storage, input_nodes, input_tensors, placeholders
from ingot.capture.sizes import saved_guards
from ingot.capture.sizes.symbols import DynamicSizes
from ingot.capture.structure import Structure
from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.convention import Convention, Leaf
from ingot.ir.dtypes import DType
from ingot.ir.graph import Origin, TensorType, Value, Weight
from ingot.ir.program import Condition, Entry, Signature
from ingot.ir.sizes import Symbol
from ingot.lower import arithmetic, complex_values
from ingot.lower.control_flow import fitted
from ingot.lower.decisions import Decision
from ingot.lower.diagnostics import Problem
from ingot.lower.draws import STATE, RandomStream
from ingot.lower.frames import MISSING
from ingot.lower.importer import Importer
from ingot.lower.lowering import RefusedError
from ingot.lower.objects import custom_object
from ingot.lower.ops.creation.random import OWN_GENERATOR
from ingot.lower.origins import user_path
from ingot.lower.rule import Chooser
from ingot.lower.staged_import import Arm, branch_of
from ingot.lower.symbolic import SizeTable
from ingot.lower.tensors import WeightTable, tensors_of
from ingot.runtime import trees

_STATE_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass
class Shared:
    """The weights and state that a source's entry points share, and what the importer found."""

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
    used: dict[Exported, dict[str | Storage, Weight]] = field(default_factory=dict)
    """The weights that each trace reads or writes, keyed by their name in it or their Storage."""
    products: dict[str, Exported] = field(default_factory=dict)
    """The trace of each vector-Jacobian product, by the name of its entry point."""

    def register(self, exported: Exported) -> None:
        """Records a trace's weights. Register all traces first, as any may mutate a weight."""
        if exported in self.used:
            return
        program, transition = exported.program, exported.transition
        used, tensors = self.used.setdefault(exported, {}), tensors_of(program)
        updated = {
            x.target for x in program.graph_signature.output_specs if x.kind in _STATE_UPDATES
        }
        for spec, node in placeholders(program):
            if (target := spec.target) is not None and (node.users or target in updated):
                variable = transition.reads.get(target)
                name = variable.name if variable else user_path(target)
                if weight := self._weight(name, tensors[target]):
                    used[target] = weight
                    if target in updated:
                        self.state.add(weight)
        for storage in filter(None, (*transition.writes, transition.phase)):
            if weight := self._weight(storage.name, storage.tensor):
                used[storage] = weight
                self.state.add(weight)

    def report(self, subject: str, reason: object) -> None:
        self.problems.append(Problem(Origin(subject), str(reason)))

    def _weight(self, name: str, tensor: Any) -> Weight | None:
        try:
            if custom := custom_object(tensor):
                self.state.add(self.weights.instance(custom))
                return self.weights.instance(custom)
            if isinstance(tensor, torch.Tensor):
                return self.weights.weight(name, tensor)
            if isinstance(tensor, torch.Generator):
                raise RefusedError(OWN_GENERATOR)
            raise RefusedError("its class is not one of an ingot.Library; define it there")
        except RefusedError as error:
            self.report(f"the weight '{name}'", error)
            return None


@dataclass(frozen=True)
class Callee:
    """An entry point, with what Python needs in order to call it."""

    entry: Entry
    convention: Convention
    result: Structure
    assumptions: tuple[Condition, ...] = ()
    """What the traces assumed of the sizes. `Case.guarded` adds these to the entry's conditions."""


class EntryBuilder:
    """Builds an entry point, whose parameters are the inputs, `more_inputs` and the state."""

    def __init__(
        self,
        traces: Sequence[Exported],
        dynamic: DynamicSizes,
        shared: Shared,
        more_inputs: Sequence[torch.Tensor] = (),
    ) -> None:
        self.builder, self.dynamic, self._shared = Builder(), dynamic, shared
        self.draws = RandomStream(self.builder, lambda: self.builder.param(STATE))
        self._assumptions: list[Condition] = []
        self._values: dict[Node, Any] = {}
        self.tables = {x: dynamic.table_for(x, self.builder) for x in traces}
        first, table = traces[0], self.tables[traces[0]]
        ports = zip(
            first.arguments.ports, input_tensors(first.program), dynamic.shapes, strict=True
        )
        self.inputs = [
            self._param(f"the input '{port}'", x, table, shape) for port, x, shape in ports
        ]
        self.more_inputs = [self._param("an output", x, table) for x in more_inputs]
        weights = dict.fromkeys(weight for x in traces for weight in shared.used[x].values())
        self.state = tuple(weight for weight in weights if weight in shared.state)
        self.stored = {
            x: self.builder.param(x.type) if x in shared.state else self.builder.constant(x)
            for x in weights
        }
        for exported in traces:
            self._add_assumptions(exported)

    def _param(
        self, what: str, example: torch.Tensor, table: SizeTable, shape: sizes.Shape | None = None
    ) -> Any:
        try:
            type = table.type(example)
        except RefusedError as error:
            self._shared.report(what, error)
            return MISSING
        kind: Any = type.__class__
        return self.builder.param(complex_values.stored_type(kind(type.dtype, shape or type.shape)))

    def _add_assumptions(self, exported: Exported) -> None:
        table = self.tables[exported]
        by_path = dict(zip(exported.guard_paths, input_tensors(exported.program), strict=True))
        for code in exported.guards:
            try:
                self._assumptions.append(table.condition(saved_guards.parse_guard(code, by_path)))
            except RefusedError as error:
                self._shared.report("a condition on the inputs", error)
        for answer in exported.answers:
            try:
                self._assumptions += _conditions_for(answer, table)
            except RefusedError as error:
                self._shared.report("a condition on the inputs", error)

    @property
    def assumptions(self) -> tuple[Condition, ...]:
        unproven = (x for x in self._assumptions if not sizes.at_most(0, x.margin))
        return tuple(dict.fromkeys(unproven))

    def arguments(self, exported: Exported, builder: Builder) -> list[Any]:
        """The value of each of a program's placeholders."""
        inputs, table = iter(self.inputs), self.tables[exported]

        def argument(spec: InputSpec, node: Node) -> Any:
            example = node.meta.get("val")
            if spec.kind is InputKind.TOKEN:
                return builder.full((0,), 0, DType.float32)
            if spec.kind is not InputKind.USER_INPUT:
                weight = self._shared.used[exported].get(spec.target or "")
                value = self.stored[weight] if weight else MISSING
            elif not isinstance(example, torch.Tensor):
                return example
            elif (value := next(inputs)) is not MISSING:
                value = _fitted(builder, value, complex_values.stored_type(table.type(example)))
            is_complex = (
                isinstance(value, Value) and torch.is_tensor(example) and example.is_complex()
            )
            return complex_values.loaded(builder, value, is_complex)

        return [argument(*x) for x in placeholders(exported.program)]

    def run(
        self, module: GraphModule, table: SizeTable, arguments: Sequence[Any], builder: Builder
    ) -> list[Any] | None:
        """Imports a graph and returns its results; None if any entry point so far has a problem."""
        shared = self._shared
        importer = Importer(builder, shared.chooser, shared.weights, self.dynamic.examples)
        is_outermost = builder is self.builder
        importer.draws = self.draws if is_outermost else RandomStream(builder, self.draws.key)
        importer.assumptions = self._assumptions
        results = importer.run(module, table, arguments)
        shared.problems += importer.problems.values()
        shared.decisions += importer.decisions
        self._values = self._values or importer.values
        return None if shared.problems else results

    def finish(
        self,
        name: str,
        inputs: tuple[str, ...],
        outputs: Mapping[str, Any],
        updates: Mapping[Value, Value],
    ) -> Entry:
        self._shared.example_sizes[name] = self.dynamic.examples
        self._shared.values[name] = self._values
        builder, draws, state = self.builder, self.draws, self.state
        results = [arithmetic.in_memory(builder, x) for x in outputs.values()]
        if draws.state:
            state = (*state, self._shared.generator)
            updates = {**updates, draws.state: draws.advanced()}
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


@dataclass
class _PhaseResult:
    """The outputs of one trace, and the new values of the parameters that it mutates."""

    builder: Builder
    outputs: list[Value]
    updates: dict[Value, Value]


def import_entry(
    name: str, traces: Sequence[Exported], dynamic: DynamicSizes, result: Structure, shared: Shared
) -> Callee | None:
    """Imports one trace for each phase of the state. The results of all must fit `result`."""
    entry, first = EntryBuilder(traces, dynamic, shared), traces[0]
    builders = [Builder(entry.builder) for _ in traces] if len(traces) > 1 else [entry.builder]
    try:
        calls = [
            _import_phase(entry, x, at, result, shared)
            for x, at in zip(traces, builders, strict=True)
        ]
        if not all(calls):
            return None
        call = calls[0]
        if storage := first.transition.phase:
            call = _branch_on_phase(entry.builder, entry.stored[shared.used[first][storage]], calls)
    except RefusedError as error:
        shared.report(f"the entry point {name}", error)
        return None
    assert call is not None
    ports = first.arguments.ports
    outputs = dict(zip(output_names(result, ports), call.outputs, strict=True))
    finished = entry.finish(name, ports, outputs, call.updates)
    return Callee(finished, convention_of(first, result), result, entry.assumptions)


def _import_phase(
    entry: EntryBuilder, exported: Exported, builder: Builder, result: Structure, shared: Shared
) -> _PhaseResult | None:
    program, transition, used = exported.program, exported.transition, shared.used[exported]
    arguments = entry.arguments(exported, builder)
    results = entry.run(program.graph_module, entry.tables[exported], arguments, builder)
    if results is None:
        return None
    names = (node.name for node in input_nodes(program))
    inputs, returned, updates = dict(zip(names, entry.inputs, strict=True)), [], {}

    def update(param: Value, new: Any) -> None:
        stored = builder.cast(arithmetic.in_memory(builder, new), param.dtype)
        updates[param] = builder.broadcast(stored, param.shape)

    for spec, value in zip(program.graph_signature.output_specs, results, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            returned.append(value)
        elif spec.kind is OutputKind.USER_INPUT_MUTATION:
            update(inputs[spec.target or ""], value)
        elif spec.kind is not OutputKind.TOKEN:
            update(entry.stored[used[spec.target or ""]], value)
    variables = returned[len(returned) - len(transition.writes) :]
    for storage, value in zip(transition.writes, variables, strict=True):
        if storage:
            update(entry.stored[used[storage]], value)
    if transition.phase:
        update(entry.stored[used[transition.phase]], transition.next_phase)
    ports = itertools.compress(returned, exported.is_port)
    outputs = [
        arithmetic.in_memory(builder, x) for x in _as_ports_of(result, exported.result, ports)
    ]
    return _PhaseResult(builder, outputs, updates)


def _as_ports_of(wanted: Structure, given: Structure, ports: Iterator[Any]) -> Iterator[Any]:
    """Yields a trace's outputs as `wanted` has them. One phase may fix a number that varies."""
    if trees.outline(wanted.tree) != trees.outline(given.tree):
        raise _phase_mismatch("are nested in another way")
    for want, leaf in zip(trees.leaves(wanted.tree), trees.leaves(given.tree), strict=True):
        constant = getattr(leaf, "value", None)
        if repr(want) == repr(leaf):
            if isinstance(leaf, Leaf):
                yield next(ports)
        elif want == Leaf(scalar=True) and isinstance(constant, int | float):
            yield constant
        else:
            raise _phase_mismatch("hold other Python values")


def _branch_on_phase(builder: Builder, phase: Value, calls: Sequence[Any]) -> _PhaseResult:
    """Joins the phases in a balanced tree of branches on the number of the current one."""
    params = list(dict.fromkeys(param for call in calls for param in call.updates))
    types = [value.type for value in (*calls[0].outputs, *params)]

    def arm(first: int, last: int) -> Arm:
        if first < last:
            return (inner := Builder(builder)), choose(inner, first, last)
        call = calls[first]
        values = [*call.outputs, *(call.updates.get(param, param) for param in params)]
        pairs = zip(values, types, strict=True)
        return call.builder, [_fitted(call.builder, x, _open_to(x, type)) for x, type in pairs]

    def choose(at: Builder, first: int, last: int) -> Sequence[Value]:
        middle = (first + last) // 2
        branch = branch_of(arm(first, middle), arm(middle + 1, last))
        return at.emit(branch, at.pointwise("le", phase, middle))

    results, count = choose(builder, 0, len(calls) - 1), len(calls[0].outputs)
    return _PhaseResult(
        builder, list(results[:count]), dict(zip(params, results[count:], strict=True))
    )


def _open_to(value: Value, type: TensorType) -> TensorType:
    """A type in which a value keeps its own size, where that or the type's comes from data."""
    if value.rank != len(type.shape):
        return type
    pairs = zip(value.shape, type.shape, strict=True)
    return TensorType(
        type.dtype, tuple(x if any(map(sizes.from_data, (x, y))) else y for x, y in pairs)
    )


def _fitted(builder: Builder, value: Value, type: TensorType) -> Value:
    try:
        return fitted(builder, value, type)
    except RefusedError:
        raise _phase_mismatch(f"have {value.type} in place of {type}") from None


def _phase_mismatch(how: str) -> RefusedError:
    return RefusedError(
        f"on a later call its results {how}, but a compiled model's have one form; "
        "give its state its full size from the start"
    )


def _conditions_for(answer: Any, table: SizeTable) -> list[Condition]:
    """Converts a sympy condition, or else requires sizes of 2 or more, as PyTorch assumed."""
    try:
        return [table.condition(answer)]
    except RefusedError:
        if torch_compat.is_dropped(answer):  # No node of the graph checks it either.
            raise
        return [
            table.condition(x >= 2) for x in sorted(answer.free_symbols, key=str) if table.knows(x)
        ]


def output_names(result: Structure, inputs: tuple[str, ...]) -> tuple[str, ...]:
    """Names the output ports. A field goes by its own name, and none clashes with an input."""
    paths = [p[1:] if len(p) > 1 and isinstance(p[1], str) else p for p in result.paths]
    return structure.port_names([*((name,) for name in inputs), *paths])[len(inputs) :]


def convention_of(exported: Exported, result: Structure) -> Convention:
    arguments = exported.arguments
    trees = (argument.tree for argument in arguments.structures)
    parameters = tuple(zip(arguments.values, trees, strict=True))
    return Convention(parameters, arguments.positional, result.tree, ordered=arguments.ordered)
