"""The entry points that the `gradients` option adds, with which a C program can train a model."""

import itertools
from collections.abc import Collection, Container, Mapping, Sequence

import torch
from torch.export.graph_signature import InputKind

from ingot.capture import structure
from ingot.capture.entries import Callee, EntryBuilder, Shared, convention_of, output_names
from ingot.capture.exported import Exported, example_of, placeholders, user_outputs
from ingot.capture.products import VectorJacobian, has_cotangent, with_cotangents_as_inputs
from ingot.capture.sizes.symbols import DynamicSizes
from ingot.errors import IngotError, did_you_mean
from ingot.ir.builder import Builder
from ingot.ir.convention import Convention, Leaf
from ingot.ir.dtypes import DType
from ingot.ir.graph import TensorType, Weight
from ingot.ir.program import Entry, Signature
from ingot.lower.origins import user_path

_GROUPS = _INPUTS, _PARAMETERS = "inputs", "parameters"


def differentiable(exported: Exported, weights: Container[object]) -> dict[str, dict[str, int]]:
    """The positions of the placeholders that can have a gradient, by group and name."""
    program, ports = exported.program, iter(exported.arguments.ports)
    found: dict[str, dict[str, int]] = {group: {} for group in _GROUPS}
    for at, (spec, node) in enumerate(placeholders(program)):
        if not isinstance(example := node.meta.get("val"), torch.Tensor):
            continue
        if spec.kind is InputKind.USER_INPUT:
            group, name, trains = _INPUTS, next(ports), True
        elif spec.kind is InputKind.PARAMETER and spec.target and spec.target in weights:
            group, name = _PARAMETERS, user_path(spec.target)
            trains = program.state_dict[spec.target].requires_grad
        else:
            continue
        if trains and example.is_floating_point():
            found[group][name] = at
    return found


def select(
    available: Mapping[str, Mapping[str, Mapping[str, int]]], wanted: Collection[str]
) -> dict[str, dict[str, dict[str, int]]]:
    """Keeps, for each entry point, what `wanted` names: groups, tensors or their modules."""

    def chooses(choice: str, group: str, name: str) -> bool:
        return choice in (group, name) or name.startswith(f"{choice}.")

    every = [
        (group, name) for found in available.values() for group in found for name in found[group]
    ]
    for choice in wanted:
        if choice not in _GROUPS and not any(chooses(choice, *each) for each in every):
            close = did_you_mean(choice, [*_GROUPS, *(name for _, name in every)])
            raise IngotError(
                f"gradients names '{choice}', which is no floating-point input and no trainable "
                f"parameter{close}"
            )
    if not any(chooses(choice, *each) for choice in wanted for each in every):
        raise IngotError(
            f"the model has no floating-point {' or trainable '.join(wanted)} to differentiate"
        )
    return {
        entry: {
            group: {k: at for k, at in names.items() if any(chooses(x, group, k) for x in wanted)}
            for group, names in found.items()
        }
        for entry, found in available.items()
    }


def import_vjp(
    name: str,
    traces: Sequence[Exported],
    dynamic: DynamicSizes,
    chosen: Mapping[str, Mapping[str, int]],
    shared: Shared,
) -> Callee | None:
    """Imports the vector-Jacobian product, which runs the model again and changes no state."""
    forward, subject = traces[0], f"the entry point {name}"
    ports, specs = forward.arguments.ports, forward.program.graph_signature.input_specs
    if len(traces) > 1:
        why = "the model's state changes its form from call to call; make it before the first"
        shared.report(subject, why)
    if any(spec.kind is InputKind.TOKEN for spec in specs):
        why = "it would call an operator with an effect once more; build without `gradients`"
        shared.report(subject, why)
    if shared.problems:
        return None
    # A tied parameter has a placeholder for each of its names, but one gradient.
    paths: dict[Weight, str] = {}
    for path, at in chosen[_PARAMETERS].items():
        paths.setdefault(shared.used[forward][specs[at].target or ""], path)
    product = VectorJacobian(tuple(map(ports.index, chosen[_INPUTS])), tuple(paths.values()))
    assert forward.with_product is not None
    shared.register(exported := forward.with_product(product))
    shared.products[name] = exported
    module, vectors = with_cotangents_as_inputs(exported.program.graph_module)
    entry = EntryBuilder([exported], dynamic, shared, vectors)
    arguments = [*entry.arguments(exported, entry.builder), *entry.more_inputs]
    results = entry.run(module, entry.tables[exported], arguments, entry.builder)
    if entry.draws.state:
        why = "it would draw other random numbers than the call that it differentiates; call eval()"
        shared.report(subject, why)
    if results is None or shared.problems:
        return None
    result = _result({_INPUTS: chosen[_INPUTS], _PARAMETERS: product.parameters})
    outputs = itertools.compress(user_outputs(forward.program), forward.is_port)
    named = zip(output_names(forward.result, ports), outputs, strict=True)
    cotangents = [f"grad_{port}" for port, x in named if has_cotangent(example_of(x))]
    names = structure.port_names(
        [*((x,) for x in (*ports, *cotangents)), *(("grad", x[-1]) for x in result.paths)]
    )
    inputs, count = convention_of(forward, forward.result), len(ports) + len(cotangents)
    parameters = (*inputs.parameters, *((port, Leaf()) for port in names[len(ports) : count]))
    positional = (
        len(parameters) if inputs.positional == len(inputs.parameters) else inputs.positional
    )
    gradients = results[len(results) - len(result.paths) :]
    finished = entry.finish(
        name, names[:count], dict(zip(names[count:], gradients, strict=True)), {}
    )
    return Callee(
        finished, Convention(parameters, positional, result.tree), result, entry.assumptions
    )


def _result(groups: Mapping[str, Collection[str]]) -> structure.Structure:
    example = {group: dict.fromkeys(names, torch.empty(0)) for group, names in groups.items()}
    return structure.flatten(example, "output")[0]


def training_entries(parameters: Mapping[str, Weight]) -> dict[str, Callee]:
    """Builds `update`, a step of gradient descent, and `parameters`, which reads the result."""
    state, ports = tuple(parameters.values()), structure.port_names([(x,) for x in parameters])
    listing = structure.flatten(dict.fromkeys(parameters, torch.empty(0)), "output")[0]

    reader = Builder()
    read = reader.finish([reader.param(weight.type) for weight in state])
    builder = Builder()
    gradients = [builder.param(weight.type) for weight in state]
    rate = builder.param(TensorType(DType.float64, ()))
    stepped = []
    for gradient, weight in zip(gradients, state, strict=True):
        wide = DType.float64 if weight.dtype is DType.float64 else DType.float32
        step = builder.pointwise("mul", builder.cast(gradient, wide), builder.cast(rate, wide))
        old = builder.cast(builder.param(weight.type), wide)
        stepped.append(builder.cast(builder.pointwise("sub", old, step), weight.dtype))
    inputs = (*(f"grad_{port}" for port in ports), "rate")
    updated = tuple(range(len(inputs), len(builder.params)))
    nothing = structure.flatten(None, "output")[0]
    return {
        "update": Callee(
            Entry(Signature("update", inputs, (), state, updated), builder.finish(stepped)),
            Convention((("gradients", listing.tree), ("rate", Leaf(scalar=True))), 2, nothing.tree),
            nothing,
        ),
        "parameters": Callee(
            Entry(Signature("parameters", (), ports, state), read),
            Convention((), 0, listing.tree),
            listing,
        ),
    }
