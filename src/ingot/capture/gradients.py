"""The entry points that the `gradients` option adds, with which a C program can train a model."""

import itertools
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from ingot import torch_compat
from ingot.capture import structure
from ingot.capture.entries import Callee, EntryBuilder, Shared, convention_of, output_names
from ingot.capture.exported import Exported, example_of, placeholders
from ingot.capture.sizes.symbols import DynamicSizes
from ingot.errors import IngotError, did_you_mean
from ingot.ir.builder import Builder
from ingot.ir.convention import Convention, Leaf
from ingot.ir.dtypes import DType
from ingot.ir.graph import TensorType, Weight
from ingot.ir.program import Entry, Signature
from ingot.lower import tracing
from ingot.lower.lowering import DeclinedError, RefusedError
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


class _DifferentiableCopies(torch.overrides.TorchFunctionMode):
    """Makes `aten.copy` differentiable. Functional graphs express slice assignment with it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy.default:
            return torch.empty_like(args[0]).copy_(args[1])
        return func(*args, **kwargs or {})


def import_vjp(
    name: str,
    traces: Sequence[Exported],
    dynamic: DynamicSizes,
    chosen: Mapping[str, Mapping[str, int]],
    shared: Shared,
) -> Callee | None:
    """Imports the vector-Jacobian product, which runs the model again and changes no state."""
    exported = traces[0]
    program, ports = exported.program, exported.arguments.ports
    subject = f"the entry point {name}"
    specs, results = program.graph_signature.output_specs, program.graph.output_node().args[0]
    returned = (at for at, spec in enumerate(specs) if spec.kind is OutputKind.USER_OUTPUT)
    outputs = zip(
        output_names(exported.result, ports),
        itertools.compress(returned, exported.is_port),
        strict=True,
    )
    examples = {f"grad_{port}": (at, example_of(results[at])) for port, at in outputs}
    cotangents = {
        k: x
        for k, x in examples.items()
        if isinstance(x[1], torch.Tensor) and x[1].is_floating_point()
    }
    entry = EntryBuilder(
        [exported], dynamic, shared, [example for _, example in cotangents.values()]
    )
    arguments = entry.arguments(exported, entry.builder)
    if len(traces) > 1:
        why = "the model's state changes its form from call to call; make it before the first"
        shared.report(subject, why)
    if any(spec.kind is InputKind.TOKEN for spec in program.graph_signature.input_specs):
        why = "it would call an operator with an effect once more; build without `gradients`"
        shared.report(subject, why)
    nodes = program.graph.find_nodes(op="placeholder")
    lost = (
        exported.lost_gradients.get(nodes[at].name) for x in chosen.values() for at in x.values()
    )
    shared.problems += filter(None, lost)
    if shared.problems:
        return None
    # A tied parameter has a placeholder for each of its names, but one Value and one gradient.
    operands = list(dict.fromkeys(x for x in arguments if tracing.is_operand(x)))
    targets: dict[str, dict[Any, str]] = {group: {} for group in chosen}
    for group, positions in chosen.items():
        for path, at in positions.items():
            targets[group].setdefault(arguments[at], path)
    wanted = [value for group in targets.values() for value in group]

    def vjp(*fakes: torch.Tensor) -> Sequence[torch.Tensor]:
        given = dict(zip(operands, fakes, strict=False))
        given.update({value: given[value].detach().requires_grad_() for value in wanted})
        with torch.enable_grad(), _DifferentiableCopies():
            computed = program.graph_module(
                *(given.get(x, x) if tracing.is_operand(x) else x for x in arguments)
            )
        pairs = zip(cotangents.values(), fakes[len(operands) :], strict=True)
        live = [(computed[at], vector) for (at, _), vector in pairs if computed[at].requires_grad]
        leaves = [given[value] for value in wanted]
        if not live or not leaves:
            return list(map(torch.zeros_like, leaves))
        roots, vectors = zip(*live, strict=True)
        with torch.autograd.set_detect_anomaly(False):  # Anomaly detection reads tensor data.
            found = torch.autograd.grad(roots, leaves, vectors, allow_unused=True)
        return [torch.zeros_like(x) if y is None else y for x, y in zip(leaves, found, strict=True)]

    try:
        with torch_compat.without_faulty_rules():
            trace = tracing.trace_function(
                vjp, [*operands, *entry.more_inputs], entry.dynamic.examples, whole=False
            )
    except (DeclinedError, RefusedError) as error:
        shared.report(subject, error)
        return None
    for condition in trace.conditions:
        entry.builder.demand(condition.margin, condition.text)
    gradients = entry.run(trace.module, trace.sizes, [*operands, *entry.more_inputs], entry.builder)
    if entry.draws.state:
        why = "it would draw other random numbers than the call that it differentiates; call eval()"
        shared.report(subject, why)
    if gradients is None or shared.problems:
        return None
    result = _result({group: names.values() for group, names in targets.items()})
    names = structure.port_names(
        [*((x,) for x in (*ports, *cotangents)), *(("grad", x[-1]) for x in result.paths)]
    )
    inputs, count = convention_of(exported, exported.result), len(ports) + len(cotangents)
    parameters = (*inputs.parameters, *((port, Leaf()) for port in names[len(ports) : count]))
    positional = (
        len(parameters) if inputs.positional == len(inputs.parameters) else inputs.positional
    )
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
