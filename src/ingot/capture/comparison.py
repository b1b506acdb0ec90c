"""Compares the traces of an entry point with eager, since code can tell that it is being traced."""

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
from ingot.lower.diagnostics import described
from ingot.lower.tensors import changes_operators, tensors_of

_MOST_CALLS = 8


def compare_with_eager(
    source: Invocation, traces: Sequence[Exported], seen: Observer, changes: bool
) -> bool:
    """Raises if they differ, and gives False if they cannot be compared.

    `seen` observed the first trace. One that `changes` any Python gets several calls.
    """
    if any(changes_operators(type(x)) for x in tensors_of(traces[0].program).values()):
        return True  # Such a weight is refused later, by its name.
    calls = min(len(traces) + 2, _MOST_CALLS) if changes else 1
    if (eager := source.rehearse(Shapes(traces[0]).at({}), calls)) is None:
        return False
    eager.rehearsal.require_no_write_to_arrays()
    if (found := _results(traces, eager.inputs, calls)) is None:
        return False
    # An operator's parts may draw other numbers than it does itself.
    is_explained = eager.rehearsal.has_drawn and eager.observer.path[: len(seen.path)] == seen.path
    if not is_explained and not all(map(rehearsal.agree, found, eager.results)):
        raise seen.divergence(eager.observer)
    if not eager.rehearsal.has_drawn and (test := eager.observer.identity_test):
        _require_indifference_to_twins(source, traces, described(test), eager.inputs, calls)
    return True


def _require_indifference_to_twins(
    source: Invocation,
    traces: Sequence[Exported],
    place: str,
    inputs: Sequence[Tensor],
    calls: int,
) -> None:
    """A compiled model sees only values, so it cannot tell when two inputs are one tensor."""
    ports, program = source.bound.arguments.ports, traces[0].program
    written = {spec.target for x in traces for spec in x.program.graph_signature.output_specs}
    # An input that is written to is checked for overlap on each call.
    free = [at for at, node in enumerate(input_nodes(program)) if node.name not in written]
    cases: dict[str, tuple[Sequence[int], bool]] = {
        f"{ports[left]} is {ports[right]}": ((left, right), False)
        for left, right in itertools.combinations(free, 2)
        if (inputs[left].dtype, inputs[left].shape) == (inputs[right].dtype, inputs[right].shape)
    }
    if calls > 1 and len(free) == len(inputs):
        cases["an input is the tensor of an earlier call"] = (), True
    for question, (twins, reuses_inputs) in cases.items():
        eager = source.rehearse([x.shape for x in inputs], calls, twins, reuses_inputs)
        found = eager and _results(traces, eager.inputs, calls)
        if eager and found and not all(map(rehearsal.agree, found, eager.results)):
            raise UnsupportedError(
                f"the model asks whether {question}{place}, which a compiled model cannot tell; "
                "make an entry point for each case"
            )


def sizes_unlike_eager(source: Invocation, traces: Sequence[Exported]) -> list[Any]:
    """Claims that a size is not 0 or 1, where the trace then does not give what eager does.

    A model can learn of such a size without asking, as from the rank that `squeeze` gives.
    """
    shapes, claims = Shapes(traces[0]), []
    small = (x for x in shapes.traced if shapes.lowest(x) == 1)
    for symbol, value in itertools.product(small, (1, 0)):
        if any(torch_compat.excludes(x, symbol, value) for x in traces[0].answers):
            continue  # It is traced again there anyway.
        eager = source.rehearse(shapes.at({symbol: value}))
        if eager and not eager.rehearsal.has_drawn:
            found = _results(traces, eager.inputs, 1)
            if found is None or not rehearsal.agree(found[0], eager.results[0]):
                claims.append(torch_compat.differs(symbol, value))
    return claims


def _results(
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
    except Exception:  # Then so does the compiled model.
        return None
    return results


def _call(exported: Exported, inputs: Sequence[Tensor], state: dict[int, Any]) -> list[Any]:
    """`state` has the current value of each changed tensor, by the identity of its first."""
    program, writes = exported.program, exported.transition.writes
    tensors, returned = tensors_of(program), []
    arguments = program_arguments(exported, rehearsal.copied(inputs))
    # Calling the module itself would print a report of any failure.
    values = program.graph_module.forward(*(state.get(id(x), x) for x in arguments))
    for spec, value in zip(program.graph_signature.output_specs, values, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            returned.append(value)
        elif spec.target in tensors:
            state[id(tensors[spec.target])] = value
    for storage, value in zip(writes, returned[len(returned) - len(writes) :], strict=True):
        if storage:
            first = storage.tensor
            state[id(first)] = value if isinstance(value, Tensor) else first.new_tensor(value)
    return exported.result.with_constants(itertools.compress(returned, exported.is_port))
