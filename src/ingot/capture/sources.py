"""Turns each kind of source into a functional exported program, with its Python interface."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node

from ingot.capture import dynamic, steering, structure
from ingot.capture.dynamic import Axis, Dims
from ingot.capture.functional import functionalized, remove_simple_effects
from ingot.capture.interface import Arguments, BoundExamples, bind_examples
from ingot.capture.lost_gradients import lost_gradients
from ingot.capture.lost_state import undoing_assignments
from ingot.capture.modules import modules_of
from ingot.capture.rebinding import refusing_unseen_buffers, watch_buffers
from ingot.capture.stand_ins import faithful_in_export
from ingot.capture.steering import Setting
from ingot.capture.structure import Structure
from ingot.capture.training import training_effects
from ingot.errors import IngotError, UnsupportedError
from ingot.frontend import origins, torch_private
from ingot.frontend.diagnostics import INPUTS, Problem, explained, needs_values
from ingot.runtime import Model


@dataclass(frozen=True)
class Exported:
    program: ExportedProgram
    """It mutates nothing: new values of inputs and buffers are among its results."""
    arguments: Arguments
    result: Structure
    is_port: tuple[bool, ...]
    """For each of the program's own outputs, whether it is a leaf of `result` or is frozen."""
    dims: Dims
    guards: tuple[str, ...]
    guard_paths: tuple[structure.Path, ...]
    """What the guards call each input port."""
    ranges: Mapping[Any, Any]
    """The range of each sympy symbol."""
    is_adopted: bool = False
    """Whether the user exported it, so that `dims` can only narrow its ranges."""
    examples: tuple[Any, ...] | None = None
    """One for each input port. A saved program may have none."""
    call: Callable[..., tuple[Any, ...]] | None = None
    """The source itself, from flat inputs to flat outputs, unless that was a program."""
    training: frozenset[str] = frozenset()
    """What it does only because it was left in training mode."""
    lost_gradients: Mapping[str, Problem] = dataclasses.field(default_factory=dict)
    """By the name of a placeholder, why `program` would give it another gradient than eager."""


def export_source(source: Any, examples: Any, dynamic_shapes: Any) -> Exported:
    """It traces in the caller's grad mode. Only with gradients does `no_grad` leave a mark."""
    with torch_private.own_shape_rules(), torch_private.plain_mutation():
        if isinstance(source, ExportedProgram):
            return _adopt(source, dynamic_shapes)
        if isinstance(source, Model):
            raise IngotError("the source is compiled already; pass what it was compiled from")
        if isinstance(source, type):
            raise IngotError(
                f"the source must be a module, not its class; pass {source.__name__}(...).eval()"
            )
        if not callable(source):
            raise IngotError(
                "the source must be a module, a function, an ExportedProgram, TorchScript, the "
                f"path of a file, hf:org/name, or a dict of those, not {type(source).__name__}"
            )
        return _export(source, examples, dynamic_shapes)


def placeholders(program: ExportedProgram) -> list[tuple[InputSpec, Node]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return list(zip(program.graph_signature.input_specs, nodes, strict=True))


def user_inputs(program: ExportedProgram) -> list[Node]:
    return [node for spec, node in placeholders(program) if spec.kind is InputKind.USER_INPUT]


def example_of(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def _adopt(program: ExportedProgram, dynamic_shapes: Any) -> Exported:
    inputs = [example_of(node) for node in user_inputs(program)]
    args, kwargs = torch_private.unflatten(inputs, program.call_spec.in_spec)
    signature = program.module_call_graph[0].signature
    names = (signature.forward_arg_names if signature else None) or []
    names = [*names[: len(args)], *(f"args_{at}" for at in range(len(names), len(args)))]
    arguments = Arguments.of({**dict(zip(names, args, strict=True)), **kwargs}, len(args))
    for path, example in zip(arguments.paths, arguments.tensors, strict=True):
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError(
                f"the input {structure.spell(path)} is a dynamic number; pass it as a tensor"
            )
    pairs = zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    )
    outputs = [example_of(x) for spec, x in pairs if spec.kind is OutputKind.USER_OUTPUT]
    returned = torch_private.unflatten(outputs, program.call_spec.out_spec)
    result, _ = structure.flatten(returned, "output", is_result=True)
    dims = dynamic.read_dims(dynamic_shapes, arguments, {})
    with explained(arguments.ports):
        is_port = [isinstance(x, torch.Tensor | torch_private.Symbolic) for x in outputs]
        exported = _functional(program, arguments, result, is_port, dims, arguments.paths)
    return dataclasses.replace(
        exported,
        is_adopted=True,
        examples=_saved_examples(program, arguments),
        training=training_effects(program),
        lost_gradients=lost_gradients(program) if torch.is_grad_enabled() else {},
    )


def _saved_examples(program: ExportedProgram, arguments: Arguments) -> tuple[Any, ...] | None:
    if program.example_inputs is None:
        return None
    args, kwargs = program.example_inputs
    given = dict(zip(arguments.values, args, strict=False)) | dict(kwargs)
    return Arguments.of({name: given[name] for name in arguments.values}, len(args)).tensors


class _Flat(nn.Module):
    """Calls a source with flat tensors, so that export need not understand its interface."""

    def __init__(
        self, source: Callable[..., Any], bound: BoundExamples, settings: Sequence[Setting]
    ) -> None:
        super().__init__()
        self.results: list[Structure] = []
        modules = modules_of(source)
        for number, module in enumerate(modules):
            self.add_module(f"{origins.ROOT}{number}", module)
        # Export puts attributes back after it has traced, so the result leaves by a closure.
        record = self.results.append

        def call(*tensors: torch.Tensor) -> tuple[Any, ...]:
            torch_private.record_frames(origins.frames_to_record)
            values, unnamed = bound.arguments.rebuild(tensors), bound.unnamed
            keywords = zip(list(bound.arguments.values)[unnamed:], values[unnamed:], strict=True)
            write_back = watch_buffers(modules)
            with steering.as_literals(settings), refusing_unseen_buffers():
                returned = source(*values[:unnamed], **dict(keywords))
            result, leaves = structure.flatten(returned, "output", is_result=True)
            record(result)
            return tuple(write_back(leaves))

        self.call = call

    def forward(self, *ingot_inputs: torch.Tensor) -> tuple[Any, ...]:
        with undoing_assignments(list(self.children())), faithful_in_export():
            return self.call(*ingot_inputs)


def _export(source: Callable[..., Any], examples: Any, dynamic_shapes: Any) -> Exported:
    function = source.forward if isinstance(source, nn.Module) else source
    bound = bind_examples(function, examples)
    arguments = bound.arguments
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        values = list(arguments.values.items())
        args, kwargs = tuple(x for _, x in values[: bound.unnamed]), dict(values[bound.unnamed :])
        with explained(arguments.ports):
            infer: Callable[..., Any] = dynamic_shapes.dynamic_shapes
            dynamic_shapes = infer(function, args, kwargs)
    dims = dynamic.read_dims(dynamic_shapes, arguments, bound.groups)
    widened = dynamic.widened_sizes(arguments, dims)
    requests = dynamic.requests(dims)
    required = {axis: size for axis, size in widened.items() if not requests[axis].optional}
    if required != widened:
        # `Dim.AUTO` on an axis of size 1 may mean a batch, or an axis that broadcasts.
        with contextlib.suppress(IngotError):
            exported = _export_widened(source, bound, dims, widened)
            if _vary_alone(exported.program, widened):
                return exported
    return _export_widened(source, bound, dims, required)


def _export_widened(
    source: Callable[..., Any], bound: BoundExamples, dims: Dims, widened: Mapping[Axis, int]
) -> Exported:
    def of_port(table: Mapping[Axis, Any], port: int) -> dict[int, Any]:
        return {axis: entry for (owner, axis), entry in table.items() if owner == port}

    def trace(settings: Sequence[Setting]) -> tuple[ExportedProgram, Structure]:
        flat = _Flat(source, bound, settings)
        results = flat.results
        program = torch.export.export(
            flat,
            inputs,
            dynamic_shapes=(shapes,) if dims else None,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
        return program, results[-1]

    arguments = bound.arguments
    with explained(arguments.ports, arguments.values):
        shapes = tuple(of_port(dims, port) for port in range(len(arguments.tensors)))
        inputs = tuple(
            dynamic.stand_in(example, of_port(widened, port), dynamic=bool(shapes[port]))
            for port, example in enumerate(arguments.tensors)
        )
        try:
            program, result = trace(())
        except Exception as error:
            settings = steering.settings_of(modules_of(source)) if needs_values(error) else ()
            if not settings:
                raise
            program, result = trace(settings)
        # A model in eval mode that still drops values means to.
        trains = any(x.training for root in modules_of(source) for x in root.modules())
        training = training_effects(program) if trains else frozenset()
        lost = lost_gradients(program) if torch.is_grad_enabled() else {}
        remove_simple_effects(program.graph_module)
        paths = [(INPUTS, port) for port in range(len(inputs))]
        exported = _functional(program, arguments, result, [True] * len(result.paths), dims, paths)
    return dataclasses.replace(
        exported,
        examples=arguments.tensors,
        call=_Flat(source, bound, ()).call,
        training=training,
        lost_gradients=lost,
    )


def _vary_alone(program: ExportedProgram, widened: Mapping[Axis, int]) -> bool:
    """Whether the widened axes can go back to the example's sizes while the others stay."""
    symbols = {
        (port, axis): torch_private.expression(size).free_symbols
        for port, node in enumerate(user_inputs(program))
        for axis, size in enumerate(node.meta["val"].shape)
    }
    others = {symbol for at, found in symbols.items() if at not in widened for symbol in found}
    return all(symbols[at] and not symbols[at] & others for at in widened)


def _functional(
    program: ExportedProgram,
    arguments: Arguments,
    result: Structure,
    is_port: list[bool],
    dims: Dims,
    paths: list[Any],
) -> Exported:
    functional = functionalized(program)
    guards = (*torch_private.guards_code(program), *torch_private.guards_code(functional))
    ranges = {**functional.range_constraints, **program.range_constraints}
    return Exported(
        functional,
        arguments,
        result,
        tuple(is_port),
        dims,
        tuple(dict.fromkeys(guards)),
        tuple(paths),
        ranges,
    )
