"""Traces and compiles a function for a call, and checks the trace against eager."""

import contextlib
import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ingot import torch_compat
from ingot._jit.autograd import CompiledFunction, compile_function
from ingot._jit.dependencies import Dependencies
from ingot._jit.effects import Replay
from ingot._jit.graphs import GraphCompiler
from ingot._jit.guards import Guard, Reads
from ingot._jit.hazards import Hazards
from ingot._jit.higher_order import Differentiable, Extend, Recompile
from ingot._jit.inner_results import guarding_inner_results
from ingot._jit.inputs import CallInputs, replaced
from ingot._jit.layouts import TensorLayout
from ingot._jit.partition import tensors_of
from ingot._jit.recycling import is_large
from ingot._jit.symbols import FakeInputs, fake_like
from ingot._jit.tracing import FlatFunction, InputRoles, JitCall, Survey, survey
from ingot._jit.updates import keeping_versions
from ingot.capture import rehearsal, structure
from ingot.capture.flow import markers
from ingot.capture.flow.nesting import nest_regions
from ingot.capture.flow.signals import FailedPath, RetraceStop, StagingStop
from ingot.capture.program import tracing_alone
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import Gradient, Place
from ingot.capture.state.skeletons import Variable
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
    _run: Callable[..., Sequence[Any]] = field(init=False, repr=False)
    _marked: Sequence[int] = field(init=False, repr=False)
    """The positions of the inputs that a call makes need gradients."""
    _released: Sequence[tuple[Place, int]] = field(init=False, repr=False)
    """The gradients that a call replaces unread, with their positions among its inputs."""
    _hazards: Hazards | None = field(init=False, repr=False)
    _result: Callable[[Sequence[Any]], Any] = field(init=False, repr=False)
    _replay: tuple[Replay, Sequence[int]] | None = field(init=False, repr=False)
    """Its side effects, and the positions of their variables among its inputs and outputs."""
    _is_random: bool = field(init=False, repr=False)
    _is_direct: bool = field(init=False, repr=False)
    """Whether a call that passes the guard has no hazards, side effects or random numbers."""

    def _call(self, inputs: Any) -> Any:
        """Runs the code, with the call's side effects."""
        state = self._replay and self._replay[0].containers()
        for at in self._marked:
            inputs[at].requires_grad_()
        for place, at in self._released:  # With state, the guard gives a list.
            inputs[at] = None
            place.set(None)
        outputs = self._run(*inputs)
        self.hits += 1
        if self._replay:
            (replay, sources), values = self._replay, (*inputs, *outputs)
            replay.run([values[at] for at in sources], state or [])
        return self._result(outputs)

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
                needs_gradients = found.uses_autograd or found.has_history
                if found.is_staged and needs_gradients and not call.differentiates:
                    call = replace(call, differentiates=True)
                    continue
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
            warnings.catch_warnings(),
        ):
            # A survey that meets a gradient through a marker is made again, to let that pass.
            warnings.filterwarnings("ignore", f"{markers.NAMESPACE}::")
            observers.append(call.observer())
            found = survey(call, lambda tensor: fake_like(tracer, tensor, None), observers[0])
    except IngotError:
        raise
    except Exception as error:  # The user's code and PyTorch's tracer may raise anything.
        raise explain_trace(error) from error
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
    position = {id(x): at for at, x in enumerate(tensors)}
    next_counter = itertools.count(len(tensors))
    variables = [position[id(x)] if isinstance(x, Tensor) else next(next_counter) for x in state[0]]
    dynamic = frozenset(range(len(varying)) if kind == "dynamic" else ())
    fakes, marked = FakeInputs([*tensors, *numbers], dynamic), [position[x] for x in found.marked]
    for at in marked:
        fakes.values[at].requires_grad_()
    leaves = [at for at, x in enumerate(fakes.tensors) if x.requires_grad]
    for at in leaves if found.accumulates else ():
        fakes.values[at] = fakes.values[at].detach()
    roles = InputRoles(carried, variables, marked, leaves if found.accumulates else None)
    traced = FlatFunction(call, roles, position)
    compiled = _compile(call, traced, lambda x: x, fakes, compiler, found.uses_autograd)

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
    guard = Guard(call.given, reads, fakes.guard(implications), tensors)
    described = zip(guard.distinct, fakes.tensors, strict=True)
    made = Specialization(
        kind, ", ".join(_describe(guard.names[at], x) for at, x in described if at < guard.arity)
    )
    uses_offsets = not {"as_strided", "storage_offset"}.isdisjoint(reads.names)
    offsets = dict.fromkeys(range(len(tensors)), 0) if uses_offsets else {}
    made._guard, made._compiled, made._run, made._marked = guard, compiled, compiled.run, marked
    if "forward" in compiled.graphs:
        recompile = _recompiler(call, roles, guard, compiler)
        made._run = Differentiable(compiled, recompile, dynamic, found.is_random).run
        if feeding := {k: x for k, x in traced.feeding.items() if k in compiled.interface.own}:
            made._run = guarding_inner_results(made._run, feeding, compiled.interface)
    if uncounted := [at for at in compiled.mutated if id(tensors[at]) in found.same_versions]:
        made._run = keeping_versions(made._run, uncounted)
    made._released = _released(roles, traced, compiled, [*tensors, *numbers])
    made._hazards = (
        Hazards(compiled.mutated, offsets, leaves if found.differentiates else ()) or None
    )
    made._result = operator.itemgetter(0) if traced.result.tree == Leaf() else traced.result.rebuild
    made._replay = (traced.replay, traced.sources) if carried.places else None
    made._is_random = found.is_random
    made._is_direct = not (made._hazards or made._replay or made._is_random or marked)
    is_safe = not (
        found.differentiates or marked or (made._hazards and made._hazards.found_in(tensors))
    )
    is_compared = is_safe and _compare_with_eager(call, traced, compiled, [*tensors, *numbers])
    # Failing eager, compare with the survey, which had concrete sizes and counters.
    if not is_compared and not traced.observers[-1].took_same_path(found.observer):
        raise traced.observers[-1].divergence(found.observer)
    return made


def _compile(
    call: JitCall,
    traced: FlatFunction,
    extend: Extend,
    fakes: FakeInputs,
    compiler: GraphCompiler,
    differentiates: bool,
) -> CompiledFunction:
    trace_ended = False

    def end_trace(module: GraphModule) -> None:
        nonlocal trace_ended
        trace_ended = True
        if traced.regions:
            fakes.tracer.add_checks(module)
            nest_regions(module, traced.regions)
            _require_known_cotangents(module)

    try:
        with call.conversion.installed(), fakes.tracer.context():
            function = extend(traced)
            return compile_function(function, fakes.values, compiler, end_trace, differentiates)
    except Exception as error:  # As in `_survey`. An error after the trace is Ingot's own.
        if trace_ended or isinstance(error, IngotError):
            raise
        raise explain_trace(error) from error


def _require_known_cotangents(module: GraphModule) -> None:
    given = tensors_of(module.graph.find_nodes(op="placeholder"))
    if any(facts.is_from_data(size) for x in given for size in x.shape):
        raise UnsupportedError(
            "it tests the values in a tensor, and a result that needs a gradient has a size from "
            "data; pad that result, or take the gradient within it"
        )


def _recompiler(
    call: JitCall, roles: InputRoles, guard: Guard, compiler: GraphCompiler
) -> Recompile:
    """It keeps the call with empty tensors as arguments, since only their identities matter."""
    empty = {id(x): torch.empty(0) for x in call.given.tensors.values()}
    args, kwargs = replaced((tuple(call.args), dict(call.kwargs)), lambda x: empty[id(x)])
    call = replace(call, args=args, kwargs=kwargs, given=CallInputs.of((), args, kwargs))

    def recompile(extend: Extend, fakes: FakeInputs) -> CompiledFunction:
        with tracing_alone(), torch.enable_grad(), guard.autocast(), facts.unbound_offsets():
            traced = FlatFunction(call, roles, guard.positions(list(call.given.tensors.values())))
            return _compile(call, traced, extend, fakes, compiler, differentiates=True)

    return recompile


def _released(
    roles: InputRoles, traced: FlatFunction, compiled: CompiledFunction, inputs: Sequence[Any]
) -> list[tuple[Place, int]]:
    """As `zero_grad` does in eager, a call frees the large ones before it makes the new ones."""
    changed = {place for place, _ in traced.replay.after if isinstance(place, Gradient)}
    unread = {at for at in compiled.unused if at not in traced.sources and is_large(inputs[at])}
    return [
        (place, at)
        for place, skeleton in zip(roles.carried.read, roles.carried.before, strict=True)
        if place in changed and isinstance(skeleton, Variable)
        if (at := roles.variables[skeleton.index]) in unread
    ]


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
            copies = [_copy(x) if at in compiled.mutated else x for at, x in enumerate(inputs)]
            outputs = list(compiled.run(*copies))[: len(traced.result.paths)]
            if not rehearsal.agree(traced.result.with_constants(outputs), expected):
                raise trace.divergence(eager)
    return True


def _copy(tensor: Tensor) -> Tensor:
    """A rehearsal cannot undo what native code writes."""
    layout = TensorLayout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    return layout.copy_of(tensor)


def _describe(name: str, tensor: Tensor) -> str:
    return f"{name}: {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
