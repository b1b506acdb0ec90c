"""Traces and compiles a function for a call, and checks the trace against eager."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ingot import torch_compat
from ingot._jit.autograd import CompiledFunction, compile_function, is_training
from ingot._jit.dependencies import Dependencies
from ingot._jit.effects import Replay
from ingot._jit.graphs import GraphCompiler
from ingot._jit.guards import Guard, Reads, SizeGuard
from ingot._jit.hazards import Hazards
from ingot._jit.tracing import FlatFunction, JitCall, Survey, survey
from ingot.capture import rehearsal, structure
from ingot.capture.flow.nesting import nest_regions
from ingot.capture.flow.signals import FailedPath, RetraceStop, StagingStop
from ingot.capture.python.observer import Observer
from ingot.errors import IngotError, UnsupportedError
from ingot.ir.convention import Leaf
from ingot.lower.diagnostics import explain_trace
from ingot.torch_compat import facts


@dataclass
class Specialization:
    """One compiled form of a jitted function."""

    kind: str
    """'static', or 'dynamic' if the sizes of its arguments are symbolic."""
    signature: str
    hits: int = 0
    failures: dict[str, int] = field(default_factory=dict)
    """Why its guards failed on the calls that no specialization could serve, and how often."""
    _guard: Guard = field(init=False, repr=False)
    _compiled: CompiledFunction = field(init=False, repr=False)
    _hazards: Hazards | None = field(init=False, repr=False)
    _result: Callable[[Sequence[Any]], Any] = field(init=False, repr=False)
    _replay: tuple[Replay, Sequence[int]] | None = field(init=False, repr=False)
    """Its side effects, and the positions of their variables among its inputs and outputs."""
    _is_random: bool = field(init=False, repr=False)
    _is_direct: bool = field(init=False, repr=False)
    """Whether a call that passes the guard has no hazards, side effects or random numbers."""

    @property
    def graphs(self) -> tuple[str, ...]:
        """'inference'; or 'forward' and, once it has run, 'backward'."""
        return tuple(self._compiled.graphs)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """Each call that is left to PyTorch, with the reason."""
        graphs = self._compiled.graphs.values()
        return tuple(f"{x.origin}: {x.reason}" for graph in graphs for x in graph.fallbacks)


def specialize(
    kind: str, call: JitCall, compiler: GraphCompiler, is_wanted: Callable[[Survey], bool]
) -> Specialization | None:
    """Surveys a call and, if `is_wanted`, compiles it. The user's objects end unchanged."""
    while True:
        observers: list[Observer] = []
        try:
            with torch_compat.without_saved_tensor_hooks(), facts.unbound_offsets():
                found = _survey(call, observers)
                return _specialize(kind, call, found, compiler) if is_wanted(found) else None
        except RetraceStop:
            pass
        except (UnsupportedError, StagingStop, FailedPath) as failure:
            cause = failure.unwrapped() if isinstance(failure, FailedPath) else failure
            # Code that asks whether it is traced may then avoid what failed, so say yes to it.
            if not call.admits_tracing and any(x.asked_if_traced for x in observers):
                call = replace(call, admits_tracing=True)
            elif not call.conversion.learn(cause := cause.__cause__ or cause):
                explained = call.conversion.explained(cause)
                if isinstance(explained, UnsupportedError):
                    raise explained from None
                raise (
                    failure if isinstance(failure, UnsupportedError) else explain_trace(cause)
                ) from None


def _survey(call: JitCall, observers: list[Observer]) -> Survey:
    tracer = torch_compat.Tracer()
    try:
        with (
            call.conversion.installed(),
            tracer.context(),
            torch_compat.own_shape_rules(data_sizes=False),
            tracer.faking(),
        ):
            observers.append(call.observer())
            found = survey(call, lambda tensor: _fake(tracer, tensor, None), observers[0])
    except IngotError:
        raise
    except Exception as error:  # The user's code and PyTorch's tracer may raise anything.
        raise explain_trace(error) from error
    tensors = (*call.given.tensors.values(), *found.tensors.values())
    if found.is_staged and (found.differentiates or is_training(tensors)):
        raise UnsupportedError(
            "it tests the values in a tensor, and gradients do not pass that yet; "
            "call it under torch.no_grad(), or choose with torch.where"
        )
    return found


def _specialize(kind: str, call: JitCall, found: Survey, compiler: GraphCompiler) -> Specialization:
    carried, arguments = found.carried, list(call.given.tensors.values())
    if (state := carried.match()) is None:
        raise UnsupportedError("it counts beyond 2**40; keep that count in a tensor")
    numbers = [x for x in state[0] if not isinstance(x, Tensor)]
    varying = {id(x): x for x in (*arguments, *state[0]) if isinstance(x, Tensor)}
    heap = found.observer.heap
    # If the code compares tensors with `is`, all that it saw become inputs, to guard their aliases.
    used = heap.tensors if found.observer.identity_test else found.tensors
    live = Dependencies([heap], used, carried).live
    tensors = list((varying | {id(x.get()): x.get() for x in live}).values())
    tracer = torch_compat.Tracer()
    fakes = [
        _fake(tracer, tensor, f"size{at}" if kind == "dynamic" and at < len(varying) else None)
        for at, tensor in enumerate(tensors)
    ]
    counters = [tracer.number(f"counter{at}", x) for at, x in enumerate(numbers)]
    shapes = [list(map(_formula, x.shape)) for x in fakes]
    strides = [list(map(_formula, x.stride())) for x in fakes]
    symbols = list(map(_formula, counters))
    position = {id(x): at for at, x in enumerate(tensors)}
    next_counter = itertools.count(len(tensors))
    variables = [position[id(x)] if isinstance(x, Tensor) else next(next_counter) for x in state[0]]
    traced, trace_ended = FlatFunction(call, [*tensors, *numbers], carried, variables), False

    def end_trace(module: GraphModule) -> None:
        nonlocal trace_ended
        trace_ended = True
        if traced.regions:
            tracer.add_checks(module)
            nest_regions(module, traced.regions)

    try:
        with call.conversion.installed(), tracer.context():
            compiled = compile_function(traced, [*fakes, *counters], compiler, end_trace)
    except Exception as error:  # As in `_survey`. An error after the trace is Ingot's own.
        if trace_ended or isinstance(error, IngotError):
            raise
        raise explain_trace(error) from error

    observers = [found.observer, *traced.observers]
    reads = Reads(
        Dependencies([x.heap for x in observers], position, carried),
        carried,
        {query: None for x in observers for query in x.queries}
        | {cache.cache_is_intact: None for cache in observers[0].heap.caches},
        {name for x in observers for name in x.names},
        {name for x in observers for name in x.names_on_tensors},
    )
    for name in sorted(reads.names_on_tensors):
        if any(hasattr(tensor, name) for tensor in varying.values()):
            raise UnsupportedError(
                f"it reads the attribute {name} of a tensor; pass that by itself"
            )
    implications = traced.regions.facts.implications if traced.regions else []
    size_guard = SizeGuard(shapes, strides, symbols, [*tracer.assumptions(), *implications])
    guard = Guard(call.given, reads, size_guard, tensors)
    described = zip(guard.distinct, fakes, strict=True)
    made = Specialization(
        kind, ", ".join(_describe(guard.names[at], x) for at, x in described if at < guard.arity)
    )
    uses_offsets = not {"as_strided", "storage_offset"}.isdisjoint(reads.names)
    offsets = dict.fromkeys(range(len(tensors)), 0) if uses_offsets else {}
    made._guard, made._compiled = guard, compiled
    made._hazards = Hazards(compiled.mutated, offsets, found.differentiates) or None
    made._result = operator.itemgetter(0) if traced.result.tree == Leaf() else traced.result.rebuild
    made._replay = (traced.replay, traced.sources) if carried.places else None
    made._is_random = found.is_random
    made._is_direct = not (made._hazards or made._replay or made._is_random)
    is_safe = not (found.differentiates or (made._hazards and made._hazards.found_in(tensors)))
    is_compared = is_safe and _compare_with_eager(call, traced, compiled, [*tensors, *numbers])
    # Failing eager, compare with the survey, which had concrete sizes and counters.
    if not is_compared and not traced.observers[-1].took_same_path(found.observer):
        raise traced.observers[-1].divergence(found.observer)
    return made


def _compare_with_eager(
    call: JitCall, traced: FlatFunction, compiled: CompiledFunction, inputs: Sequence[Any]
) -> bool:
    """Raises if the trace took another path than eager, and its results differ or cannot tell.

    Code can detect that it is traced. Returns False if the eager run could not be rehearsed.
    """
    eager, trace = call.observer(is_eager=True), traced.observers[-1]
    run = rehearsal.Rehearsal(eager)
    # A write under autograd would change the history of the user's tensors for good.
    mode = torch.no_grad() if compiled.mutated else contextlib.nullcontext()
    attributes = {id(x): set(vars(x)) for x in inputs if isinstance(x, Tensor)}
    try:
        with mode, run.undone():
            for tensor in call.given.tensors.values():
                eager.take(tensor, "an argument")
            returned = eager.run(call.function, *call.args, **call.kwargs)
            result, outputs = structure.flatten(returned, "output", is_result=True)
            expected = rehearsal.copied(result.with_constants(outputs))
            for tensor in filter(torch.is_tensor, (*outputs, *inputs)):
                if set(vars(tensor)) != attributes.get(id(tensor), set()):
                    raise UnsupportedError("it sets an attribute on a tensor; return that value")
    except UnsupportedError:
        raise
    except Exception:  # The user's code cannot be rehearsed, or rejects these inputs a second time.
        return False
    run.require_no_write_to_arrays()
    if eager.path == trace.path:
        return True
    results_are_conclusive = not (run.has_drawn or traced.replay.carried.places)
    if not (results_are_conclusive or call.admits_tracing or trace.took_same_path(eager)):
        raise trace.divergence(eager)
    if not run.has_drawn:
        with mode, rehearsal.Rehearsal().undone():
            outputs = list(compiled.run(*inputs))[: len(traced.result.paths)]
            if not rehearsal.agree(traced.result.with_constants(outputs), expected):
                raise trace.divergence(eager)
    return True


def _fake(tracer: torch_compat.Tracer, tensor: Tensor, name: str | None) -> Tensor:
    """Returns a fake tensor like `tensor`. With a `name`, its sizes are symbols.

    Sizes of 0 and 1 stay concrete, since PyTorch branches on them.
    """
    if not torch_compat.is_ordinary(tensor) or tensor.layout != torch.strided:
        raise UnsupportedError(f"it uses a {type(tensor).__name__} of layout {tensor.layout}")
    strides = list[Any](tensor.stride())
    if name is None:
        return tracer.like(tensor, list(tensor.shape), strides)
    shape: list[Any] = [
        tracer.size(f"{name}_size{axis}", size) if size > 1 else size
        for axis, size in enumerate(tensor.shape)
    ]
    order = sorted(range(tensor.ndim), key=lambda axis: (strides[axis], tensor.shape[axis] != 1))
    # The stride that the next axis has if the tensor is dense, as a number and as a formula.
    dense, formula = 1, 1
    for axis in order:
        if tensor.stride(axis) == dense:
            strides[axis] = formula
            dense, formula = dense * tensor.shape[axis], formula * shape[axis]
        elif tensor.stride(axis) > 1 and tensor.shape[axis] > 1:
            strides[axis] = tracer.size(f"{name}_stride{axis}", tensor.stride(axis))
    return tracer.like(tensor, shape, strides)


def _formula(size: Any) -> Any:
    return size if isinstance(size, int) else torch_compat.expression(size)


def _describe(name: str, tensor: Tensor) -> str:
    return f"{name}: {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
