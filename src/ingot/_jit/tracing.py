"""Runs a function on fake tensors under an observer, twice.

The *survey* finds which tensors it uses and which places it changes. With those as inputs and
outputs, AOTAutograd then traces it.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot._jit import effects
from ingot._jit.effects import CarriedState, Replay
from ingot._jit.inputs import CallInputs, replaced
from ingot.capture import structure
from ingot.capture.fakes import uncaught_failures
from ingot.capture.flow.choice import OptionalStaging
from ingot.capture.flow.conversion import Conversion
from ingot.capture.flow.regions import Regions
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import PLAIN, ContainerContents, Place
from ingot.capture.python.purity import Effect
from ingot.capture.rehearsal import draws
from ingot.capture.state import skeletons
from ingot.errors import UnsupportedError
from ingot.lower import origins
from ingot.lower.arguments import leaves

_TOLERATED_EFFECTS = (Effect.ENVIRONMENT,)
"""The environment can be guarded like any other dict."""

_GUARDED_QUERIES = frozenset(
    """
    size shape stride dim ndim ndimension numel nelement dtype device layout requires_grad type
    element_size itemsize nbytes get_device storage_offset dim_order names has_names is_contiguous
    is_floating_point is_complex is_signed is_conj is_neg is_nested is_sparse is_sparse_csr
    is_quantized is_mkldnn is_meta is_cpu is_cuda is_mps is_xpu is_xla is_same_size is_nonzero item
    tolist equal allclose __len__ __bool__ __int__ __float__ __index__ __contains__ __setitem__
    __iter__ unbind split chunk
    """.split()  # noqa: SIM905
)
"""The attributes of a tensor that need not return a tensor. The guards cover their results."""
_DO_IT_OUTSIDE = "do that outside it"
_REFUSED = {
    "backward": (
        "calls backward()",
        "call that on its result, or give a checkpoint use_reentrant=False",
    ),
    "grad": ("uses .grad", "pass the gradient as an argument"),
    "numpy": ("converts a tensor to NumPy", "use PyTorch's operators"),
    "__array__": ("converts a tensor to NumPy", "use PyTorch's operators"),
    "data_ptr": ("reads a tensor's address", "use a custom operator"),
    "register_hook": ("registers a hook on a tensor", _DO_IT_OUTSIDE),
    **{x: (f"uses a tensor's {x}", _DO_IT_OUTSIDE) for x in ("_base", "_grad", "share_memory_")},
}
"""Refused by name, with a remedy: the check of results would miss them, or explain them badly."""


@dataclass(frozen=True)
class JitCall:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    given: CallInputs
    conversion: Conversion = field(default_factory=lambda: Conversion(OptionalStaging()))
    admits_tracing: bool = False
    """Whether the user's code is told the truth when it asks if it is being traced."""

    def observer(self, carried: Sequence[Place] = (), is_eager: bool = False) -> Observer:
        """Returns an observer that knows the function and the objects among its arguments."""
        observer = Observer(_TOLERATED_EFFECTS, carried, self.admits_tracing, is_eager)
        observer.listener = None if is_eager else self.conversion
        for path, value in {"self": self.function, **self.given.objects}.items():
            observer.take(value, path)
        return observer


class FakeOperandMode(TorchFunctionMode):
    """Replaces real operands by fake tensors, so that the user's modules need not be changed."""

    def __init__(
        self, observer: Observer, fakes: dict[int, Any], make: Callable[[Tensor], Tensor] | None
    ) -> None:
        """`fakes` is keyed by the ids of the real tensors. `make`, if given, adds missing ones."""
        super().__init__()
        self.fakes, self._observer, self._make = fakes, observer, make
        self.differentiates = False

    def replace(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.replace, value))
        if not isinstance(value, Tensor) or torch_compat.is_fake(value):
            return value
        if id(value) not in self.fakes:
            if self._make is None or id(value) not in self._observer.heap.tensors:
                self._observer.refuse(
                    "uses a tensor that Ingot cannot find again",
                    "pass it as an argument, or keep it in a module, a global or a closure",
                )
            with torch_compat.without_function_modes():
                self.fakes[id(value)] = self._make(value)
        return self.fakes[id(value)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo traces the bodies of `torch.cond`.
            return func(*args, **kwargs or {})
        name, assigns = torch_compat.tensor_attribute(func)
        args = self.replace(tuple(args))
        kwargs = {key: self.replace(value) for key, value in (kwargs or {}).items()}
        if func is torch.autograd.backward or name in _REFUSED:
            self._observer.refuse(*_REFUSED[name or "backward"])
        changes_tensor = name and (assigns or name in ("requires_grad_", "detach_"))
        if changes_tensor and args and any(args[0] is fake for fake in self.fakes.values()):
            self._observer.refuse(
                "changes whether a tensor that it was given has a gradient", _DO_IT_OUTSIDE
            )
        if func is torch.autograd.grad:
            wanted = filter(torch.is_tensor, leaves(args[1]))
            self.differentiates |= not all(map(torch_compat.belongs_to_transform, wanted))
        result = func(*args, **kwargs)
        if name and name not in _GUARDED_QUERIES and not any(map(torch.is_tensor, leaves(result))):
            self._observer.refuse(f"uses a tensor's {name}", _DO_IT_OUTSIDE)
        return result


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
    is_random: bool
    is_staged: bool


def survey(call: JitCall, fake_of: Callable[[Tensor], Tensor], observer: Observer) -> Survey:
    arguments = {id(x): fake_of(x) for x in call.given.tensors.values()}
    mode = FakeOperandMode(observer, arguments, fake_of)
    heap, operators = observer.heap, set[Any]()

    def record_operator(target: Any, args: Any, kwargs: Any) -> Any:
        operators.add(target)
        if any(id(x) in heap.tensors for x in leaves([args, list(kwargs.values())])):
            observer.refuse("hands a tensor to code that Ingot cannot follow", "pass a clone()")
        return target(*args, **kwargs)

    with observer.undoing():
        with torch_compat.intercepted(record_operator):
            _, results, regions = _run(call, observer, mode)
        changes = effects.possible_changes(heap)
        kept = skeletons.Splitter(lambda x: not heap.knows(x))
        for place in changes:
            if place.key in (np.ndarray, bytearray, ContextVar):
                what = "array" if place.key is np.ndarray else place.key.__name__
                raise UnsupportedError(f"it changes the {what} {place.path}; use a tensor")
            only_grew = place not in heap.reads and isinstance(place, ContainerContents)
            kept.split(place.get()[len(changes[place]) :] if only_grew else place.get(), place.path)
        final_forms = {x: effects.StateForm.of(x) for x in changes if x in heap.reads}
        outputs = observer.run(mode.replace, [*results, *kept.variables])
        # The backward of an `autograd.Function` may read something that the forward does not.
        nodes = torch_compat.graph_behind([*outputs, *mode.fakes.values()])
        for node in filter(torch_compat.custom_backward, nodes):
            with mode:
                observer.run(torch_compat.run_formula, node)
        if unexpected := heap.effects().keys() - changes.keys():
            path = unexpected.pop().path
            raise UnsupportedError(f"its backward changes {path}; do that in a hook outside it")
    tensors = {k: heap.tensors[k] for k in mode.fakes if k in heap.tensors}
    carried, is_steady = effects.carried_by(heap, changes, final_forms)
    is_random = any(map(draws, operators))
    return Survey(
        observer, tensors, carried, is_steady, mode.differentiates, is_random, bool(regions)
    )


class FlatFunction(torch.nn.Module):
    """The function as AOTAutograd sees it: distinct inputs in, results and new state out."""

    def __init__(
        self, call: JitCall, inputs: Sequence[Any], carried: CarriedState, state: Sequence[int]
    ) -> None:
        """`state` has the position among the `inputs` of each carried variable."""
        super().__init__()
        # In a tuple, a module is not taken for a submodule, whose weights AOTAutograd would lift.
        self._context = call, carried, state
        self._identities = [id(x) if isinstance(x, Tensor) else None for x in inputs]
        self.observers: list[Observer] = []
        self.result: structure.Structure
        self.regions: Regions | None
        self.replay: Replay
        self.sources: list[int]
        """For each variable of the replay, its position among the inputs and then the outputs."""

    def forward(self, *fakes: Any) -> list[Any]:
        call, carried, state = self._context
        torch_compat.record_frames(origins.frames_to_record)
        lengths = [len(place.owner) for place in carried.appended]
        with carried.installed([fakes[at] for at in state]) as containers:
            observer = call.observer(carried.read)
            self.observers.append(observer)
            by_identity = {k: x for k, x in zip(self._identities, fakes, strict=True) if k}
            mode = FakeOperandMode(observer, by_identity, None)
            with observer.undoing():
                for referent in skeletons.referents(carried.before):
                    observer.take(referent, "its state")
                self.result, results, self.regions = _run(call, observer, mode)
                self.replay, variables = effects.replay_of(
                    carried, observer.heap, containers, lengths
                )
                count, values = len(results), observer.run(mode.replace, [*results, *variables])
        outputs, self.sources = values[:count], []
        for value in values[count:]:
            known = [*fakes, *outputs]
            position = next((at for at, x in enumerate(known) if x is value), len(known))
            self.sources.append(position)
            if position == len(known):
                outputs.append(value)
        for node in torch_compat.graph_behind([*outputs, *fakes]):
            _prepare_backward(node, FakeOperandMode(observer, by_identity, None))
        return list(outputs)


def _run(
    call: JitCall, observer: Observer, mode: FakeOperandMode
) -> tuple[structure.Structure, list[Any], Regions | None]:
    """Calls the function on fake arguments. Returns its result's structure and leaves, and what
    it has staged.
    """
    args, kwargs = replaced((tuple(call.args), dict(call.kwargs)), mode.replace)
    given = CallInputs.of((), args, kwargs)
    with (
        uncaught_failures(),
        call.conversion.staging(observer.heap, mode.replace) as stager,
        mode,
        torch_compat.custom_function_arguments(mode.replace),
        torch_compat.concrete_keys(sizes_too=True),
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
    if torch_compat.custom_backward(node):
        # A hook must return None, or its result would replace the gradients.
        node.register_prehook(lambda _: mode.__enter__() and None)
        node.register_hook(lambda *_: mode.__exit__(None, None, None))
    elif hasattr(node, "variable") and not torch_compat.is_fake(node.variable):
        raise UnsupportedError(
            "it hands a weight to an autograd.Function whose apply was kept under another name; "
            "write Function.apply(...) in the call"
        )
