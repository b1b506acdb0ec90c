"""Runs a function on fake tensors under an observer, twice.

The *survey* finds which tensors it uses and which places it changes. With those as inputs and
outputs, AOTAutograd then traces it.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ingot import torch_compat
from ingot._jit import effects
from ingot._jit.absent_gradients import tie_functions
from ingot._jit.arguments import ArgumentGradient, CurrentArguments
from ingot._jit.effects import CarriedState, Replay
from ingot._jit.hyperparameters import Hyperparameters
from ingot._jit.inputs import CallInputs, replaced
from ingot._jit.operands import FakeOperandMode
from ingot.capture import structure
from ingot.capture.autograd import WithAutograd
from ingot.capture.fakes import uncaught_failures
from ingot.capture.flow.choice import OptionalStaging
from ingot.capture.flow.conversion import Conversion
from ingot.capture.flow.derivatives import is_users
from ingot.capture.flow.regions import Regions
from ingot.capture.python.heap import Heap, Restoring
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import PLAIN, ContainerContents, Gradient, Place
from ingot.capture.python.purity import Effect
from ingot.capture.state import skeletons
from ingot.errors import UnsupportedError
from ingot.lower import origins
from ingot.lower.arguments import leaves
from ingot.torch_compat import torchscript

_TOLERATED_EFFECTS = (Effect.ENVIRONMENT,)
"""The environment can be guarded like any other dict."""


@dataclass(frozen=True)
class JitCall:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    given: CallInputs
    hyperparameters: Hyperparameters
    conversion: Conversion = field(default_factory=lambda: Conversion(OptionalStaging()))
    admits_tracing: bool = False
    """Whether the user's code is told the truth when it asks if it is being traced."""
    differentiates: bool = False
    """Whether its branches and loops on data must let gradients pass."""

    def observer(self, carried: Sequence[Place] = (), is_eager: bool = False) -> Observer:
        """Returns an observer that knows the function and the objects among its arguments."""
        restores = Restoring.AUTOGRAD if is_eager else Restoring.NOTHING
        observer = Observer(_TOLERATED_EFFECTS, carried, self.admits_tracing, is_eager, restores)
        observer.listener = None if is_eager else self.conversion
        for path, value in {"self": self.function, **self.given.objects}.items():
            observer.take(value, path)
        return observer


@dataclass
class Survey:
    """What a function takes and changes, besides its arguments."""

    observer: Observer
    tensors: dict[int, Tensor]
    """The tensors that the function passes to operators, returns or stores, by id."""
    carried: CarriedState
    is_steady: bool
    """Whether the call leaves the form of its state unchanged."""
    differentiates: bool
    """Whether it takes a gradient through a tensor that it was given."""
    accumulates: bool
    """Whether it calls `backward`. Then no gradient passes through the call as a whole."""
    uses_autograd: bool
    marked: list[int]
    """The ids of the arguments that it makes need gradients."""
    has_history: bool
    """Whether a gradient may later pass through the call as a whole."""
    is_random: bool
    is_staged: bool
    same_versions: set[int]
    """The ids of the tensors whose versions eager keeps, even if a norm or `.data` writes them."""


def survey(call: JitCall, fake_of: Callable[[Tensor], Tensor], observer: Observer) -> Survey:
    arguments = {id(x): fake_of(x) for x in call.given.tensors.values()}
    mode = FakeOperandMode(observer, arguments, fake_of)
    heap, operators, tensors = observer.heap, set[Any](), list(call.given.tensors.values())
    autograd = _autograd(call, observer, mode, CurrentArguments(tensors))

    counted: set[int] = set()

    def record_operator(target: Any, args: Any, kwargs: Any) -> Any:
        operators.add(target)
        for tensor in torch_compat.written_arguments(target, args, kwargs, only_counted=True):
            if observer.data_aliases.keys().isdisjoint(
                map(id, (tensor, torch_compat.base_of(tensor)))
            ):
                counted.add(torch_compat.memory_id(tensor))
        if any(id(x) in heap.tensors for x in leaves([args, list(kwargs.values())])):
            observer.refuse("hands a tensor to code that Ingot cannot follow", "pass a clone()")
        return target(*args, **kwargs)

    with observer.undoing():
        with torch_compat.intercepted(record_operator):
            _, results, regions = _run(call, observer, mode, autograd)
        changes = effects.possible_changes(heap)
        kept = skeletons.Splitter(lambda x: not heap.knows(x))
        for place in changes:
            if place.key in (np.ndarray, bytearray, ContextVar):
                what = "array" if place.key is np.ndarray else place.key.__name__
                raise UnsupportedError(f"it changes the {what} {place.path}; use a tensor")
            only_grew = place not in heap.reads and isinstance(place, ContainerContents)
            if only_grew:
                kept.split(place.get()[len(changes[place]) :], place.path)
            else:
                kept.place(place)
        final_forms = {x: effects.StateForm.of(x) for x in changes if x in heap.reads}
        outputs = observer.run(mode.replace, [*results, *kept.variables])
        if autograd.accumulates:
            _require_spent(autograd, outputs)
            _require_no_written_history(mode.fakes.values(), counted)
        # The backward of an `autograd.Function` may read something that the forward does not.
        nodes = torch_compat.graph_behind([*outputs, *mode.fakes.values()])
        # Without its dependences, a branch or a loop cuts its results' histories.
        has_history = any(x.requires_grad for x in mode.fakes.values()) and torch.is_grad_enabled()
        nodes = [] if autograd.accumulates else nodes
        for node in filter(is_users, nodes):
            with mode:
                observer.run(torch_compat.run_formula, node)
        if unexpected := heap.effects().keys() - changes.keys():
            path = unexpected.pop().path
            raise UnsupportedError(f"its backward changes {path}; do that in a hook outside it")
    carried, is_steady = effects.carried_by(heap, changes, final_forms, call.hyperparameters)
    _require_one_place(
        [x for x in (*heap.reads, *changes) if isinstance(x, Gradient)], heap, carried
    )
    return Survey(
        observer,
        {k: heap.tensors[k] for k in mode.fakes if k in heap.tensors},
        carried,
        is_steady,
        autograd.differentiates,
        autograd.accumulates,
        autograd.has_run,
        [id(x) for x in tensors if mode.fakes[id(x)].requires_grad and not x.requires_grad],
        has_history,
        any(map(torch_compat.draws, operators)),
        bool(regions),
        {k for k, x in mode.fakes.items() if torch_compat.memory_id(x) not in counted},
    )


def _require_one_place(gradients: Sequence[Gradient], heap: Heap, carried: CarriedState) -> None:
    """A gradient's place names its tensor, which must therefore be the same on each call."""
    variables = set(map(id, (carried.match() or ((), ()))[0]))
    for place in gradients:
        if id(place.tensor) in (heap.tensors if isinstance(place, ArgumentGradient) else variables):
            raise UnsupportedError(
                f"it uses {place.path}, whose tensor it replaces or also has by another name; "
                "use autograd.grad"
            )


def _require_spent(autograd: WithAutograd, outputs: Sequence[Any]) -> None:
    if any(torch.is_tensor(x) and x.requires_grad and not autograd.is_spent(x) for x in outputs):
        raise UnsupportedError(
            "it calls backward(), and also gives a tensor that can still be differentiated; "
            "detach() that one"
        )


def _require_no_written_history(given: Iterable[Tensor], written: Set[int]) -> None:
    if any(x.grad_fn and torch_compat.memory_id(x) in written for x in given):
        raise UnsupportedError(
            "it calls backward(), and also writes a history into a tensor, as `total += loss` "
            "does; write `loss.detach()` there"
        )


def _autograd(
    call: JitCall, observer: Observer, mode: FakeOperandMode, arguments: CurrentArguments | None
) -> WithAutograd:
    def place_of(fake: Tensor) -> Gradient | None:
        real = next((k for k, x in mode.fakes.items() if x is fake), None)
        if real in observer.heap.tensors:
            tensor = observer.heap.tensors[real]
            return Gradient(tensor, f"{observer.heap.path_of(tensor)}.grad")
        for position, (path, tensor) in enumerate(call.given.tensors.items()):
            if id(tensor) == real and arguments:
                return ArgumentGradient(arguments, f"{path}.grad", position)
        return None

    return WithAutograd(observer, mode.fake_of, place_of)


@dataclass(frozen=True)
class InputRoles:
    """What the inputs of a `FlatFunction` stand for, by their positions."""

    carried: CarriedState
    variables: Sequence[int]
    """The position of each carried variable."""
    marked: Sequence[int]
    """The arguments that need gradients only from when the function says so."""
    leaves: Sequence[int] | None
    """If the function calls `backward`, the inputs that need gradients only within it."""


class FlatFunction(torch.nn.Module):
    """The function as AOTAutograd sees it: distinct inputs in, results and new state out."""

    def __init__(self, call: JitCall, roles: InputRoles, positions: Mapping[int, int]) -> None:
        """`positions` has the position among the inputs of each real tensor, by its `id`."""
        super().__init__()
        # In a tuple, a module is not taken for a submodule, whose weights AOTAutograd would lift.
        self._context = call, roles, positions
        self.observers: list[Observer] = []
        self.result: structure.Structure
        self.regions: Regions | None
        self.replay: Replay
        self.sources: list[int]
        """For each variable of the replay, its position among the inputs and then the outputs."""
        self.feeding: dict[int, set[int]] = {}
        """For each output through which gradients of others flow, those others."""

    def forward(self, *fakes: Any) -> list[Any]:
        call, roles, positions = self._context
        torch_compat.record_frames(origins.frames_to_record)
        carried, leaves = roles.carried, roles.leaves or ()
        fakes = tuple(
            x.detach().requires_grad_() if at in leaves else x for at, x in enumerate(fakes)
        )
        lengths = [len(place.owner) for place in carried.appended]
        with carried.installed(given := [fakes[at] for at in roles.variables]) as containers:
            observer = call.observer(carried.read)
            self.observers.append(observer)
            by_identity = {k: fakes[at] for k, at in positions.items()}
            mode = FakeOperandMode(observer, by_identity, None)
            mode.unmarked = {id(fakes[at]): fakes[at].detach() for at in roles.marked}
            autograd = _autograd(call, observer, mode, carried.arguments)
            with observer.undoing():
                for referent in skeletons.referents(carried.before):
                    observer.take(referent, "its state")
                self.result, results, self.regions = _run(call, observer, mode, autograd)
                self.replay, variables = effects.replay_of(
                    carried, observer.heap, given, containers, lengths
                )
                count, values = len(results), observer.run(mode.replace, [*results, *variables])
        outputs, self.sources = values[:count], []
        for value in values[count:]:
            known = [*fakes, *outputs]
            position = next((at for at, x in enumerate(known) if x is value), len(known))
            self.sources.append(position)
            if position == len(known):
                outputs.append(value)
        if roles.leaves is not None:
            return [x.detach() if torch.is_tensor(x) and x.requires_grad else x for x in outputs]
        self.feeding = _feeding_others(outputs)
        tie_functions(outputs)
        for node in torch_compat.graph_behind([*outputs, *fakes]):
            _prepare_backward(node, FakeOperandMode(observer, by_identity, None))
        return list(outputs)


def _run(
    call: JitCall, observer: Observer, mode: FakeOperandMode, autograd: WithAutograd
) -> tuple[structure.Structure, list[Any], Regions | None]:
    """Calls the function on fake arguments. Returns its result's structure and leaves, and what
    it has staged.
    """
    args, kwargs = replaced((tuple(call.args), dict(call.kwargs)), mode.fake_of)
    given = CallInputs.of((), args, kwargs)
    mode.markable = set(map(id, given.tensors.values()))
    with (
        uncaught_failures(),
        call.conversion.staging(observer.heap, mode.replace, call.differentiates) as stager,
        mode,
        autograd,
        torch_compat.custom_function_arguments(mode.replace),
        torch_compat.transform_arguments(mode.replace),
        torch_compat.recomputing_under(mode),
        torch_compat.concrete_keys(sizes_too=True),
        torchscript.taking_symbols(),
    ):
        returned = observer.run(call.function, *args, **kwargs)
    after = CallInputs.of((), args, kwargs)
    same_tensors = map(operator.is_, after.tensors.values(), given.tensors.values())
    if after.key != given.key or not all(same_tensors):
        raise UnsupportedError("it changes a container among its arguments; return the new one")
    argument_ids = {id(x) for x in _mutable_parts((*args, *kwargs.values()))}
    for part in _mutable_parts(returned):
        if observer.heap.knows(part) or id(part) in argument_ids:
            raise UnsupportedError(
                f"it returns a {type(part).__name__} that it did not make; return a copy"
            )
    result, results = structure.flatten(returned, "output", is_result=True)
    if not all(isinstance(x, Tensor | torch_compat.Symbolic) for x in results):
        raise UnsupportedError("it returns a NumPy array; convert the result outside it")
    stager.log.require_fresh(results)
    return result, results, stager.marked_regions


def _feeding_others(outputs: Sequence[Any]) -> dict[int, set[int]]:
    """A view of another output gets its history from that, as in eager, and does not count."""
    tensors = {at: x for at, x in enumerate(outputs) if torch.is_tensor(x) and x.grad_fn}
    positions, found = (
        {(x.grad_fn, x.output_nr): at for at, x in tensors.items()},
        dict[int, set[int]](),
    )
    for at, tensor in tensors.items():
        if not any(torch_compat.base_of(tensor) is x for x in tensors.values()):
            edges = (x for node in torch_compat.graph_behind([tensor]) for x in node.next_functions)
            for edge in positions.keys() & edges:
                found.setdefault(positions[edge], set()).add(at)
    return found


def _mutable_parts(value: Any) -> Iterator[Any]:
    """Yields each container within a value, other than tuples."""
    pending, seen = [value], {}
    for part in pending:
        if id(part) not in seen and not isinstance(part, (*PLAIN, Tensor, torch_compat.Symbolic)):
            seen[id(part)] = part
            if flattened := structure.result_children(part):
                if not isinstance(part, tuple):
                    yield part
                pending += (item for _, item in flattened[0])


def _prepare_backward(node: Any, mode: Any) -> None:
    """Keeps real tensors out of the backward graph, which would freeze them or lose gradients."""
    if is_users(node):
        # A hook must return None, or its result would replace the gradients.
        node.register_prehook(lambda _: mode.__enter__() and None)
        node.register_hook(lambda *_: mode.__exit__(None, None, None))
    elif hasattr(node, "variable") and not torch_compat.is_fake(node.variable):
        raise UnsupportedError(
            "it hands a weight to an autograd.Function whose apply was kept under another name; "
            "write Function.apply(...) in the call"
        )
