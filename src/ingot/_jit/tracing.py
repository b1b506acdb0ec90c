"""Runs a function on fake tensors under an observer: to survey it, and then for AOTAutograd."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot._jit import effects
from ingot._jit.effects import Carried, Replay
from ingot._jit.inputs import Inputs, replaced
from ingot.capture import structure
from ingot.capture.fakes import uncaught_failures
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import PLAIN, ContainerContents, Place
from ingot.capture.python.purity import Effect
from ingot.capture.rehearsal import draws
from ingot.capture.state import skeletons
from ingot.errors import UnsupportedError
from ingot.lower import origins
from ingot.lower.arguments import leaves

_GUARDED = (Effect.ENVIRONMENT,)
"""It is a dict like any other."""

_QUESTIONS = frozenset(
    """
    size shape stride dim ndim ndimension numel nelement dtype device layout requires_grad type
    element_size itemsize nbytes get_device storage_offset dim_order names has_names is_contiguous
    is_floating_point is_complex is_signed is_conj is_neg is_nested is_sparse is_sparse_csr
    is_quantized is_mkldnn is_meta is_cpu is_cuda is_mps is_xpu is_xla is_same_size is_nonzero item
    tolist equal allclose __len__ __bool__ __int__ __float__ __index__ __contains__ __setitem__
    __iter__ unbind split chunk
    """.split()  # noqa: SIM905
)
"""The methods of a tensor that may give no tensor. The guards cover what they tell."""
_ELSEWHERE = "do that outside it"
_REFUSED = {
    "backward": (
        "calls backward()",
        "call that on its result, or give a checkpoint use_reentrant=False",
    ),
    "grad": ("uses .grad", "pass the gradient as an argument"),
    "numpy": ("converts a tensor to NumPy", "use PyTorch's operators"),
    "__array__": ("converts a tensor to NumPy", "use PyTorch's operators"),
    "data_ptr": ("reads a tensor's address", "use a custom operator"),
    "register_hook": ("registers a hook on a tensor", _ELSEWHERE),
    **{x: (f"uses a tensor's {x}", _ELSEWHERE) for x in ("_base", "_grad", "share_memory_")},
}
"""These give a tensor, or fail, or deserve a remedy of their own."""


@dataclass(frozen=True)
class JitCall:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    given: Inputs
    admits_tracing: bool = False

    def observer(self, carried: Sequence[Place] = (), is_eager: bool = False) -> Observer:
        """One that holds all that the call starts with."""
        observer = Observer(_GUARDED, carried, self.admits_tracing, is_eager)
        for path, value in {"self": self.function, **self.given.objects}.items():
            observer.take(value, path)
        return observer


class Fakes(TorchFunctionMode):
    """Hands operators a fake for each real tensor, so the user's modules stay as they are."""

    def __init__(
        self, observer: Observer, fakes: dict[int, Any], make: Callable[[Tensor], Tensor] | None
    ) -> None:
        """`fakes` is by the identity of the real tensors. It grows by `make`, if there is one."""
        super().__init__()
        self.fakes, self._observer, self._make = fakes, observer, make
        self.differentiates = False

    def replace(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.replace, value))
        if not isinstance(value, Tensor) or torch_compat.is_stand_in(value):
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
        if torch.compiler.is_dynamo_compiling():  # As for the bodies of `torch.cond`.
            return func(*args, **kwargs or {})
        name, assigns = torch_compat.tensor_attribute(func)
        args, kwargs = (
            self.replace(tuple(args)),
            {k: self.replace(x) for k, x in (kwargs or {}).items()},
        )
        is_given = bool(args) and any(args[0] is x for x in self.fakes.values()) if name else False
        if func is torch.autograd.backward or name in _REFUSED:
            self._observer.refuse(*_REFUSED[name or "backward"])
        if is_given and (assigns or name in ("requires_grad_", "detach_")):
            self._observer.refuse(
                "changes whether a tensor that it was given has a gradient", _ELSEWHERE
            )
        self.differentiates |= func is torch.autograd.grad
        result = func(*args, **kwargs)
        if name and name not in _QUESTIONS and not any(map(torch.is_tensor, leaves(result))):
            self._observer.refuse(f"uses a tensor's {name}", _ELSEWHERE)
        return result


@dataclass
class Survey:
    """What a function takes and changes, besides its arguments."""

    observer: Observer
    tensors: dict[int, Tensor]
    """Those that it hands to operators, returns or keeps, by identity."""
    carried: Carried
    is_steady: bool
    """Whether it leaves its state in the form in which it found that."""
    differentiates: bool
    is_random: bool


def survey(call: JitCall, fake_of: Callable[[Tensor], Tensor], observer: Observer) -> Survey:
    mode = Fakes(observer, {id(x): fake_of(x) for x in call.given.tensors.values()}, fake_of)
    heap, operators = observer.heap, set[Any]()

    def note(target: Any, args: Any, kwargs: Any) -> Any:
        operators.add(target)
        if any(id(x) in heap.tensors for x in leaves([args, list(kwargs.values())])):
            observer.refuse("hands a tensor to code that Ingot cannot follow", "pass a clone()")
        return target(*args, **kwargs)

    with observer.undoing():
        with torch_compat.intercepted(note):
            results = _run(call, observer, mode)[1]
        changes, kept = (
            effects.possible_changes(heap),
            skeletons.Splitter(lambda x: not heap.knows(x)),
        )
        for place in changes:
            if place.key in (np.ndarray, bytearray, ContextVar):
                what = "array" if place.key is np.ndarray else place.key.__name__
                raise UnsupportedError(f"it changes the {what} {place.path}; use a tensor")
            only_grew = place not in heap.reads and isinstance(place, ContainerContents)
            kept.split(place.get()[len(changes[place]) :] if only_grew else place.get(), place.path)
        left = {place: effects.Form.of(place) for place in changes if place in heap.reads}
        outputs = observer.run(mode.replace, [*results, *kept.variables])
        # The backward of an `autograd.Function` may be alone in reading something.
        for node in filter(
            torch_compat.custom_backward,
            torch_compat.graph_behind([*outputs, *mode.fakes.values()]),
        ):
            with mode:
                observer.run(torch_compat.run_formula, node)
        for place in heap.effects().keys() - changes.keys():
            raise UnsupportedError(
                f"its backward changes {place.path}; do that in a hook outside it"
            )
    tensors = {k: heap.tensors[k] for k in mode.fakes if k in heap.tensors}
    carried, is_steady = effects.carried_by(heap, changes, left)
    is_random = any(map(draws, operators))
    return Survey(observer, tensors, carried, is_steady, mode.differentiates, is_random)


class Traced(torch.nn.Module):
    """The function, from a flat list of distinct inputs to its results and then its variables."""

    def __init__(
        self, call: JitCall, inputs: Sequence[Any], carried: Carried, state: Sequence[int]
    ) -> None:
        """`state` has the position among the `inputs` of each variable that it carries."""
        super().__init__()
        # In a tuple, a module is not taken for a submodule, whose weights AOTAutograd would lift.
        self._given = call, carried, state
        self._identities = [id(x) if isinstance(x, Tensor) else None for x in inputs]
        self.observers: list[Observer] = []
        self.result: structure.Structure
        self.replay: Replay
        self.sources: list[int]
        """For each variable of the replay, its position among the inputs and then the outputs."""

    def forward(self, *fakes: Any) -> list[Any]:
        call, carried, state = self._given
        torch_compat.record_frames(origins.frames_to_record)
        lengths = [len(place.owner) for place in carried.appended]
        with carried.installed([fakes[at] for at in state]) as containers:
            self.observers.append(observer := call.observer(carried.read))
            by_identity = {k: x for k, x in zip(self._identities, fakes, strict=True) if k}
            mode = Fakes(observer, by_identity, None)
            with observer.undoing():
                for referent in skeletons.referents(carried.before):
                    observer.take(referent, "its state")
                self.result, results = _run(call, observer, mode)
                self.replay, variables = effects.replay_of(
                    carried, observer.heap, containers, lengths
                )
                count, values = len(results), observer.run(mode.replace, [*results, *variables])
        outputs, self.sources = values[:count], []
        for value in values[count:]:
            known = [*fakes, *outputs]
            self.sources.append(next((at for at, x in enumerate(known) if x is value), len(known)))
            outputs += [value] * (self.sources[-1] == len(known))
        for node in torch_compat.graph_behind([*outputs, *fakes]):
            _prepare_backward(node, Fakes(observer, by_identity, None))
        return list(outputs)


def _run(call: JitCall, observer: Observer, mode: Fakes) -> tuple[structure.Structure, list[Any]]:
    args, kwargs = replaced((tuple(call.args), dict(call.kwargs)), mode.replace)
    given = Inputs.of((), args, kwargs)
    with (
        uncaught_failures(),
        mode,
        torch_compat.custom_function_arguments(mode.replace),
        torch_compat.concrete_keys(sizes_too=True),
    ):
        returned = observer.run(call.function, *args, **kwargs)
    after = Inputs.of((), args, kwargs)
    same_tensors = map(operator.is_, after.tensors.values(), given.tensors.values())
    if after.key != given.key or not all(same_tensors):
        raise UnsupportedError("it changes a container among its arguments; return the new one")
    theirs = {id(x) for x in _mutable_parts((*args, *kwargs.values()))}
    for part in _mutable_parts(returned):
        if observer.heap.knows(part) or id(part) in theirs:
            raise UnsupportedError(
                f"it returns a {type(part).__name__} that it did not make; return a copy"
            )
    result, results = structure.flatten(returned, "output", is_result=True)
    if not all(isinstance(x, Tensor | torch_compat.Symbolic) for x in results):
        raise UnsupportedError("it returns a NumPy array; convert the result outside it")
    return result, results


def _mutable_parts(value: Any) -> Iterator[Any]:
    pending, seen = [value], {}
    for part in pending:
        if id(part) not in seen and not isinstance(part, (*PLAIN, Tensor, torch_compat.Symbolic)):
            seen[id(part)] = part
            if opened := structure.result_children(part):
                yield from () if isinstance(part, tuple) else [part]
                pending += (item for _, item in opened[0])


def _prepare_backward(node: Any, mode: Any) -> None:
    """A real tensor in the backward graph would lose its gradient, or be frozen."""
    if torch_compat.custom_backward(node):
        node.register_prehook(lambda _: mode.__enter__() and None)
        node.register_hook(lambda *_: mode.__exit__(None, None, None))
    elif hasattr(node, "variable") and not torch_compat.is_stand_in(node.variable):
        raise UnsupportedError(
            "it hands a weight to an autograd.Function whose apply was kept under another name; "
            "write Function.apply(...) in the call"
        )
