"""Turns each kind of source into a functional exported program, with its Python interface."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from ingot import torch_compat
from ingot.capture import structure
from ingot.capture.exported import (
    Exported,
    FixedSizes,
    example_of,
    input_nodes,
    input_tensors,
    user_inputs,
    user_outputs,
)
from ingot.capture.exporting import PythonEntry, make_exported
from ingot.capture.flow.choice import OptionalStaging
from ingot.capture.interface import Arguments, BoundExamples, bind_examples
from ingot.capture.products import VectorJacobian, require_no_custom_function
from ingot.capture.sizes import dynamic
from ingot.capture.sizes.dynamic import Axis, Dims
from ingot.capture.state.model_state import StateMachine
from ingot.capture.training import training_effects
from ingot.errors import IngotError, UnsupportedError
from ingot.lower.diagnostics import explained
from ingot.runtime import Model


def export_source(
    source: Any,
    examples: Any,
    dynamic_shapes: Any,
    state: StateMachine | None = None,
    optional: OptionalStaging | None = None,
) -> Exported:
    """Exports a source in the caller's grad mode, or with gradients on if it differentiates.

    Entry points that are given the same `state` share their Python state.
    """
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
    return _export(
        source, examples, dynamic_shapes, state or StateMachine(), optional or OptionalStaging()
    )


def _adopt(program: ExportedProgram, dynamic_shapes: Any) -> Exported:
    inputs = [example_of(node) for node in user_inputs(program)]
    args, kwargs = torch_compat.unflatten(inputs, program.call_spec.in_spec)
    signature = program.module_call_graph[0].signature
    names = (signature.forward_arg_names if signature else None) or []
    names = [*names[: len(args)], *(f"args_{at}" for at in range(len(names), len(args)))]
    arguments = Arguments.of({**dict(zip(names, args, strict=True)), **kwargs}, len(args))
    for path, example in zip(arguments.paths, arguments.tensors, strict=True):
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError(
                f"the input {structure.format_path(path)} is a dynamic number; pass it as a tensor"
            )
    outputs = list(map(example_of, user_outputs(program)))
    returned = torch_compat.unflatten(outputs, program.call_spec.out_spec)
    result, _ = structure.flatten(returned, "output", is_result=True)
    dims = dynamic.read_dims(dynamic_shapes, arguments, {})
    with (
        torch_compat.own_shape_rules(),
        torch_compat.plain_mutation(),
        explained(arguments.ports),
    ):
        is_port = [isinstance(x, torch.Tensor | torch_compat.Symbolic) for x in outputs]
        exported = make_exported(program, arguments, result, is_port, dims, arguments.paths)

    @functools.cache
    def phases(fixed: FixedSizes) -> list[Exported]:
        return _specialized(program, arguments, fixed) if fixed else [adopted]

    @functools.cache
    def with_product(product: VectorJacobian) -> Exported:
        require_no_custom_function(program, product, input_nodes(program))
        (retraced,) = _specialized(program, arguments, frozenset())
        assert retraced.with_product is not None
        return retraced.with_product(product)

    adopted = dataclasses.replace(
        exported,
        phases=phases,
        is_adopted=True,
        examples=_saved_examples(program, arguments),
        training=training_effects(program),
        with_product=with_product,
    )
    return adopted


def _specialized(program: ExportedProgram, given: Arguments, fixed: FixedSizes) -> list[Exported]:
    """Traces a program again at fixed sizes, where some operators give other shapes."""
    dims, examples = {}, []
    for port, fake in enumerate(given.tensors):
        axes = (axis for axis, size in enumerate(fake.shape) if not isinstance(size, int))
        dims.update({(port, axis): Dim.AUTO for axis in axes})
        shape = [x if isinstance(x, int) else torch_compat.example_size(x) for x in fake.shape]
        examples.append(torch.zeros([2 if x is None else x for x in shape], dtype=fake.dtype))
    values = dict(zip(given.values, given.rebuild(examples), strict=True))
    bound = BoundExamples(Arguments.of(values, given.positional), given.positional, {})
    entry = PythonEntry(program.module(check_guards=False), bound, dims, {}, OptionalStaging())
    return StateMachine().traces(entry.with_sizes(fixed))


def _saved_examples(program: ExportedProgram, arguments: Arguments) -> tuple[Any, ...] | None:
    if program.example_inputs is None:
        return None
    args, kwargs = program.example_inputs
    given = dict(zip(arguments.values, args, strict=False)) | dict(kwargs)
    return Arguments.of({name: given[name] for name in arguments.values}, len(args)).tensors


def _export(
    source: Callable[..., Any],
    examples: Any,
    dynamic_shapes: Any,
    state: StateMachine,
    optional: OptionalStaging,
) -> Exported:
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
            exported = _in_all_phases(source, bound, dims, widened, state, optional)
            if _are_independent(exported.program, widened):
                return exported
    return _in_all_phases(source, bound, dims, required, state, optional)


def _in_all_phases(
    source: Callable[..., Any],
    bound: BoundExamples,
    dims: Dims,
    widened: Mapping[Axis, int],
    state: StateMachine,
    optional: OptionalStaging,
) -> Exported:
    """Returns the first call's trace. Its `phases` gives every phase's trace, this one first."""
    entry = functools.cache(PythonEntry(source, bound, dims, widened, optional).with_sizes)

    def phases(fixed: FixedSizes) -> list[Exported]:
        return entry(fixed).checked(state.traces(entry(fixed)))

    return dataclasses.replace(phases(frozenset())[0], phases=phases)


def _are_independent(program: ExportedProgram, widened: Mapping[Axis, int]) -> bool:
    """Whether each widened axis is dynamic, and shares no symbol with an axis that is not."""
    symbols = {
        (port, axis): torch_compat.expression(size).free_symbols
        for port, tensor in enumerate(input_tensors(program))
        for axis, size in enumerate(tensor.shape)
    }
    others = {symbol for at, found in symbols.items() if at not in widened for symbol in found}
    return all(symbols[at] and not symbols[at] & others for at in widened)
