"""Finds the first kernel that is to blame for a wrong result.

The NumPy interpreter is the arbiter. If it disagrees with PyTorch on a node of the imported Graph,
a lowering or a decomposition is wrong. If it disagrees with a kernel on that kernel's own operands,
the kernel's C is wrong. If its results change across a pass, that pass is wrong.
"""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ingot.ir.dtypes import Array, DType, storage
from ingot.ir.graph import Graph, InvalidIRError, Origin, Value
from ingot.ir.interpret import interpret, interpret_each
from ingot.ir.plan import Call, Kernel
from ingot.ir.primitives import Pointwise, concrete
from ingot.ir.program import general_name
from ingot.ir.sizes import Symbol
from ingot.lower.arguments import leaves
from ingot.lower.origins import origin_of
from ingot.lower.rule import Rule
from ingot.lower.tensors import array_of, torch_dtype
from ingot.pipeline import optimized
from ingot.runtime.model import entries_of
from ingot.tools import work
from ingot.tools.subject import Subject, sizes_of
from ingot.tools.verify.reference import ReferenceRun
from ingot.tools.verify.report import Divergence
from ingot.tools.verify.tolerances import error_of, limit_for

_NOT_INTERPRETED = InvalidIRError, IndexError, ValueError, ZeroDivisionError


def locate(
    subject: Subject, name: str, inputs: Sequence[Tensor], run: ReferenceRun
) -> tuple[Divergence, set[str]]:
    """Returns the cause and the names of its FX nodes. `run` must have kept its values."""
    calls, suspects = subject.procedures[name].calls, list[tuple[int, Origin, str]]()
    if (faulty := _faulty_call(subject, name, inputs, run)) is not None:
        position = next(at for at, call in enumerate(calls) if call is faulty)
        cause = "a kernel's C does not compute what the kernel stands for"
        suspects.append((position, work.main_origin(faulty), cause))
    if (origin := _faulty_operator(subject, name, inputs, run)) is not None:
        position = _call_position(origin, calls, [node.name for node in run.graph.nodes])
        suspects.append((position, origin, _blame(subject, origin)))
    if not suspects:
        return Divergence(_faulty_pass(subject, name, inputs)), set()
    position, origin, cause = min(suspects, key=lambda suspect: suspect[0])
    call = calls[position]
    operators = tuple(dict.fromkeys((origin.operator, *work.operators(call))))
    found = Divergence(
        cause, subject.kernel_names[call.kernel], operators, origin.module, origin.line
    )
    return found, {x.node for x in (origin, *call.origins)}


def _call_position(origin: Origin, calls: Sequence[Call], nodes: Sequence[str]) -> int:
    """The position of the call that computes `origin`, or if that was folded the next node."""
    positions = {x.node: at for at, call in reversed(list(enumerate(calls))) for x in call.origins}
    return next((positions[x] for x in nodes[nodes.index(origin.node) :] if x in positions), -1)


def _blame(subject: Subject, origin: Origin) -> str:
    choices = [x.choice for x in subject.captured.decisions if x.origin == origin]
    rules = sorted((x for x in choices if isinstance(x, Rule)), key=lambda x: x.source != "user")
    if not rules:
        return f"the lowering of {origin.operator} is wrong"
    place = f"; it is at {rules[0].place}" if rules[0].place else ""
    return f"the decomposition of {origin.operator} is wrong{place}"


def _as_tensor(array: Array, dtype: DType) -> Tensor:
    return torch.from_numpy(np.array(array)).view(torch_dtype(dtype))


def _arguments(
    subject: Subject, name: str, inputs: Sequence[Tensor]
) -> tuple[list[Array], dict[Symbol, int]]:
    signature = subject.procedures[name].signature
    arrays = [*map(array_of, inputs), *(x.array for x in signature.state)]
    return arrays, sizes_of(signature, inputs)


def _faulty_operator(
    subject: Subject, name: str, inputs: Sequence[Tensor], run: ReferenceRun
) -> Origin | None:
    """Finds the first operator on which the interpreter disagrees with PyTorch."""
    wide = ReferenceRun(subject.captured.traces[name][0], inputs, wide=True, keep=True)
    graph = next(x.graph for x in subject.captured.program.entries if x.signature.name == name)
    nodes: dict[Value, Any] = {}
    for node, held in subject.captured.values[name].items():
        if isinstance(held, Value) and node.op == "call_function":
            nodes.setdefault(held, node)

    def from_eager(value: Value) -> Array | None:
        return array_of(run.env[nodes[value]]) if value in nodes else None

    with suppress(*_NOT_INTERPRETED):
        for value, array in interpret_each(graph, *_arguments(subject, name, inputs), from_eager):
            if value in nodes:
                node = nodes[value]
                ours, eager, exact = _as_tensor(array, value.dtype), run.env[node], wide.env[node]
                limit = limit_for(ours.dtype, error_of(eager, exact))
                if error_of(ours, exact) > limit and error_of(ours, eager) > limit_for(ours.dtype):
                    return value.node.origin if value.node else origin_of(node)
    return None


def _faulty_call(
    subject: Subject, name: str, inputs: Sequence[Tensor], run: ReferenceRun
) -> Call | None:
    """Finds the first call whose C disagrees with the interpreter on the same operands."""
    (model, observer), symbols = subject.observed, subject.procedures[name].symbols
    expected: list[Array] = []
    found: list[Call] = []
    by_name = {node.name: held for node, held in run.env.items()}

    def evaluate(call: Call, operands: list[Array], known: dict[Symbol, int]) -> list[Array]:
        """Interprets a kernel. What NumPy cannot compute, such as custom C, comes from eager."""
        body = call.kernel.body
        origins = dict(zip(body.nodes, call.origins, strict=True))

        def from_eager(value: Value) -> Array | None:
            assert value.node is not None
            eager = leaves(by_name.get(origins[value.node].node))
            if len(eager) != len(value.node.outputs):
                return None
            tensor = eager[value.node.outputs.index(value)]
            fits = isinstance(tensor, Tensor) and tensor.shape == concrete(value.shape, known)
            is_custom = not isinstance(value.op, Pointwise) or value.op.function.definition
            return array_of(tensor) if fits and is_custom else None

        values = dict(interpret_each(body, operands, known, from_eager))
        return [np.array(values[result]) for result in body.results]

    def watch(number: int, is_done: bool, addresses: Any, values: Any) -> None:
        call = subject.calls[number]
        if found:
            return
        known = {symbol: values[subject.artifact.slots[symbol.name]] for symbol in symbols}
        operands = list(_operands(call.kernel, addresses, known))
        reads, writes = operands[: len(call.reads)], operands[len(call.reads) :]
        if not is_done:
            try:
                expected[:] = evaluate(call, reads, known)
            except _NOT_INTERPRETED:
                expected.clear()
            return
        for buffer, ours, wanted in zip(call.writes, writes, expected, strict=False):
            pair = [_as_tensor(x, buffer.type.dtype) for x in (ours, wanted)]
            if error_of(*pair) > limit_for(pair[0].dtype):
                found.append(call)

    model.reset()
    with observer.watching(watch):
        entries_of(model)[general_name(name)].run([x.clone() for x in inputs])
    return found[0] if found else None


def _operands(kernel: Kernel, addresses: Any, known: Mapping[Symbol, int]) -> Iterator[Array]:
    """Wraps the memory of each of the kernel's operands as an array, with no copy."""
    for position, value in enumerate(kernel.body.params + kernel.body.results):
        shape, dtype = concrete(value.shape, known), storage(value.dtype)
        order = kernel.orders[value]
        order = (*(axis for axis in range(value.rank) if axis not in order), *order)
        count = int(np.prod(shape)) * dtype.itemsize
        memory: Any = (ctypes.c_char * count).from_address(addresses[position]) if count else b""
        stored = np.frombuffer(memory, dtype).reshape([shape[x] for x in order])
        yield stored.transpose(np.argsort(order))


def _faulty_pass(subject: Subject, name: str, inputs: Sequence[Tensor]) -> str:
    """Names, in a sentence, the first pass that changes the interpreter's results."""

    def results(graph: Graph) -> list[Tensor]:
        arrays = interpret(graph, *_arguments(subject, name, inputs))
        return [_as_tensor(x, value.dtype) for x, value in zip(arrays, graph.results, strict=True)]

    position, program = list(subject.procedures).index(name), subject.captured.program
    with suppress(*_NOT_INTERPRETED):
        before = results(program.entries[position].graph)
        for stage, changed in optimized(program):
            after = results(changed.entries[position].graph)
            if any(error_of(x, y) > limit_for(x.dtype) for x, y in zip(after, before, strict=True)):
                return f"the compiler's pass {stage} changes the result"
            before = after
    return "no kernel is wrong on its own operands, so small errors add up, or buffers overlap"
