"""Checks traces against eager runs, since a model can behave differently when it is traced."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.export.graph_signature import OutputKind

from ingot import torch_compat
from ingot.capture import rehearsal
from ingot.capture.exported import Exported, input_nodes, program_arguments
from ingot.capture.invocation import Invocation, Shapes
from ingot.capture.python.observer import Observer
from ingot.capture.rehearsal import Rehearsal
from ingot.errors import UnsupportedError
from ingot.lower.diagnostics import format_frame
from ingot.lower.tensors import changes_operators, tensors_of

_MOST_CALLS = 8


def compare_with_eager(
    source: Invocation,
    traces: Sequence[Exported],
    tracing: Observer,
    has_effects: bool,
    is_rewritten: bool,
) -> bool:
    """Raises if the traces and eager disagree. Returns False if they cannot be compared.

    `tracing` is the observer of the first trace. A model that `has_effects` on Python objects is
    called several times, to exercise its state.
    """
    if any(changes_operators(type(x)) for x in tensors_of(traces[0].program).values()):
        return True  # A tensor subclass. The importer refuses that weight by name.
    calls = min(len(traces) + 2, _MOST_CALLS) if has_effects else 1
    if (eager := source.rehearse(Shapes(traces[0]).at({}), calls)) is None:
        return False
    eager.rehearsal.require_no_write_to_arrays()
    if (found := _run_traces(traces, eager.inputs, calls)) is None:
        return False
    # A decomposed operator may draw other random numbers, so then only the paths must agree.
    has_same_path = eager.observer.path[: len(tracing.path)] == tracing.path
    is_explained = eager.rehearsal.has_drawn and (has_same_path or is_rewritten)
    if not is_explained and not all(map(rehearsal.agree, found, eager.results)):
        again = source.rehearse([x.shape for x in eager.inputs], calls)
        if again and not all(map(rehearsal.agree, again.results, eager.results)):
            raise UnsupportedError(
                "eager gives other results each time for the examples, as `lstsq` does for a "
                "matrix of unclear rank, so the trace cannot be checked; give other examples"
            )
        raise tracing.divergence(eager.observer)
    if not eager.rehearsal.has_drawn and (test := eager.observer.identity_test):
        _require_same_results_if_aliased(source, traces, format_frame(test), eager.inputs, calls)
    return True


def _require_same_results_if_aliased(
    source: Invocation,
    traces: Sequence[Exported],
    place: str,
    inputs: Sequence[Tensor],
    calls: int,
) -> None:
    """Refuses a model whose results depend on `a is b`, since compiled code sees only values."""
    ports, program = source.bound.arguments.ports, traces[0].program
    written = {spec.target for x in traces for spec in x.program.graph_signature.output_specs}
    # An input that is written to is checked for overlap on each call.
    read_only = [at for at, node in enumerate(input_nodes(program)) if node.name not in written]
    cases: dict[str, tuple[Sequence[int], bool]] = {
        f"{ports[left]} is {ports[right]}": ((left, right), False)
        for left, right in itertools.combinations(read_only, 2)
        if (inputs[left].dtype, inputs[left].shape) == (inputs[right].dtype, inputs[right].shape)
    }
    if calls > 1 and len(read_only) == len(inputs):
        cases["an input is the tensor of an earlier call"] = (), True
    for question, (aliased, reuses_inputs) in cases.items():
        eager = source.rehearse([x.shape for x in inputs], calls, aliased, reuses_inputs)
        found = eager and _run_traces(traces, eager.inputs, calls)
        if eager and found and not all(map(rehearsal.agree, found, eager.results)):
            raise UnsupportedError(
                f"the model asks whether {question}{place}, which a compiled model cannot tell; "
                "make an entry point for each case"
            )


def sizes_unlike_eager(source: Invocation, traces: Sequence[Exported]) -> list[Any]:
    """Returns `size != 0` or `size != 1` for each such size at which trace and eager disagree.

    A model can notice such a size without a comparison, as from the rank that `squeeze` gives.
    """
    shapes, conditions, calls = Shapes(traces[0]), [], min(len(traces), _MOST_CALLS)
    small = (x for x in shapes.traced if shapes.lowest(x) == 1)
    for symbol, value in itertools.product(small, (1, 0)):
        if any(torch_compat.excludes(x, symbol, value) for x in traces[0].answers):
            continue  # That size already gets a trace of its own.
        eager = source.rehearse(shapes.at({symbol: value}), calls)
        if eager and not eager.rehearsal.has_drawn:
            found = _run_traces(traces, eager.inputs, calls)
            if found is None or not all(map(rehearsal.agree, found, eager.results)):
                conditions.append(torch_compat.differs(symbol, value))
    return conditions


def _run_traces(
    traces: Sequence[Exported], inputs: Sequence[Tensor], calls: int
) -> list[list[Any]] | None:
    """Runs the traces in PyTorch, as the compiled model will run them. None if that fails."""
    state: dict[int, Any] = {}
    phase, results = 0, []
    try:
        with Rehearsal().undone():
            for _ in range(calls):
                results.append(_call(traces[phase], inputs, state))
                phase = traces[phase].transition.next_phase
    except Exception:  # PyTorch's operators raise many types. The compiled model would fail too.
        return None
    return results


def _call(exported: Exported, inputs: Sequence[Tensor], state: dict[int, Any]) -> list[Any]:
    """Runs one trace. `state` maps the `id` of each initial tensor to its current value."""
    program, writes = exported.program, exported.transition.writes
    tensors, returned = tensors_of(program), []
    arguments = program_arguments(exported, rehearsal.copied(inputs))
    # Not `__call__`, which prints a report of any failure.
    values = program.graph_module.forward(*(state.get(id(x), x) for x in arguments))
    for spec, value in zip(program.graph_signature.output_specs, values, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            returned.append(value)
        elif spec.target in tensors:
            state[id(tensors[spec.target])] = value
    for storage, value in zip(writes, returned[len(returned) - len(writes) :], strict=True):
        if storage:
            old = storage.tensor
            state[id(old)] = value if isinstance(value, Tensor) else old.new_tensor(value)
    return exported.result.with_constants(itertools.compress(returned, exported.is_port))
