"""Makes a staged branch or loop one node of autograd's graph.

Autograd cannot run backward through a region, whose values exist only on its own path. So the
older tensors that a region reads are tagged, its results hang from those, and a backward pass only
leaves markers. `pullbacks` later turns them into branches and loops.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow import markers
from ingot.capture.flow.signals import Site, refuse
from ingot.capture.python.observer import unobserved


def is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


@dataclass(eq=False)
class Dependence:
    """What the results of one branch, loop or pullback depend on."""

    number: int
    started: int
    """The time from which tensors are its own."""
    site: Site
    transforms: int = field(default_factory=torch_compat.transform_depth)
    """How many transforms of `torch.func` are around it."""
    tags: dict[Tensor, int] = field(default_factory=dict)
    """For each older tensor, its position among the `arguments`."""
    arguments: list[Tensor] = field(default_factory=list)
    """For each, a tensor with the history that it had when it was first read, if it had any."""
    obstacle: str | None = None
    """What the region does that its graph would not show, as in 'the model ...'."""
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    """By result, for the backward pass under way."""

    @property
    def needs_gradient(self) -> bool:
        return any(map(torch_compat.needs_gradient, self.arguments))


# Under `torch.func` each of these is applied once for each level, with that level's inputs.
class _Snapshot(torch.autograd.Function):
    """Keeps a tensor's history, which a later write would replace."""

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(context: Any, _inputs: Any, _output: Tensor) -> None:
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Hub(torch.autograd.Function):
    """Stands between the arguments and the results. It runs once those have their cotangents."""

    @staticmethod
    def forward(_backward: Callable[..., Sequence[Any]], *_: Tensor) -> Tensor:
        return torch.empty(0)

    @staticmethod
    def setup_context(context: Any, inputs: Any, _output: Tensor) -> None:
        context.set_materialize_grads(False)
        context.run, *context.arguments = inputs

    @staticmethod
    def backward(context: Any, _: None) -> tuple[Any, ...]:
        return None, *context.run(context.arguments, context.needs_input_grad[1:])


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(_note: Callable[..., None], value: Tensor, _hub: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, _output: Tensor) -> None:
        context.set_materialize_grads(False)
        context.note = inputs[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            context.note(gradient)
        return None, None, None


_snapshot: Any = _Snapshot.apply
_hub: Any = _Hub.apply
_result: Any = _Result.apply


class Derivatives:
    def __init__(self, mark: Callable[..., Any], numbers: "itertools.count[int]") -> None:
        """`mark` adds a marker to the trace. `numbers` also gives those of the regions."""
        self._mark, self._numbers = mark, numbers
        self._hubs: dict[Dependence, Tensor] = {}

    def tag(self, dependence: Dependence, tensor: Tensor) -> None:
        if tensor not in dependence.tags:
            dependence.tags[tensor] = len(dependence.arguments)
            with torch.enable_grad():
                kept = _snapshot(tensor) if torch_compat.needs_gradient(tensor) else torch.empty(0)
            dependence.arguments.append(kept)
        with torch.no_grad():
            self._mark(markers.TAG, dependence.number, dependence.tags[tensor], tensor)

    @unobserved
    def result(self, dependence: Dependence, position: int, make: Callable[[], Tensor]) -> Any:
        """Calls `make`, which must add a marker, and gives that its history."""
        with torch.no_grad():
            value = make()
        if not dependence.needs_gradient:
            return value
        with torch.enable_grad():
            if dependence not in self._hubs:
                backward = unobserved(functools.partial(self._backward, dependence))
                self._hubs[dependence] = _hub(backward, *dependence.arguments)
            hub = self._hubs[dependence]
            return _result(lambda x: dependence.cotangents.update({position: x}), value, hub)

    @unobserved
    def parameter(self, site: Site, initial: Tensor, make: Callable[[], Tensor]) -> Any:
        def refusal(_: Tensor) -> None:
            action = "takes a gradient through earlier rounds, within a loop on data"
            refuse(action, "detach() what the loop passes on", str(site))

        with torch.no_grad():
            value = make()
        with torch.enable_grad():
            return _result(refusal, value, initial)

    def _backward(
        self, of: Dependence, arguments: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        cotangents, of.cotangents = of.cotangents, {}
        if not cotangents:
            return [None] * len(of.arguments)

        def pull_back(vectors: Iterable[Tensor], is_batched: bool = True) -> list[Tensor | None]:
            by_result = dict(zip(cotangents, vectors, strict=True))
            return self._pull_back(of, arguments, wanted, by_result, is_batched)

        if torch_compat.is_mapping():
            return torch_compat.on_whole_batches(pull_back, cotangents.values())
        return pull_back(cotangents.values(), is_batched=False)

    def _pull_back(
        self,
        of: Dependence,
        arguments: Sequence[Tensor],
        wanted: Sequence[bool],
        cotangents: Mapping[int, Tensor],
        is_batched: bool,
    ) -> list[Tensor | None]:
        if torch_compat.transforms_other_than_grad():
            action = "takes a gradient through a branch or loop on data under two vmaps, or a jvp"
            refuse(action, "use torch.func.grad or jacrev alone", str(of.site))
        if of.obstacle:
            action = f"{of.obstacle} in a branch or loop on data that a gradient passes"
            refuse(action, "do that before or after it", str(of.site))
        own = Dependence(next(self._numbers), of.started, of.site)
        own.arguments = [*arguments, *cotangents.values()] if torch.is_grad_enabled() else []
        with torch.no_grad():
            given = list(cotangents), list(cotangents.values())
            self._mark(
                markers.PULLBACK, own.number, of.number, len(of.arguments), *given, is_batched
            )
        batch = given[1][0].shape[:1] if is_batched else ()

        def gradient(at: int, like: Tensor) -> Any:
            return self._mark(markers.GRADIENT, own.number, at, [*batch, *like.shape], like.dtype)

        return [
            self.result(own, at, functools.partial(gradient, at, x)) if wanted[at] else None
            for at, x in enumerate(arguments)
        ]


def obstacle_in(
    dependence: Dependence, function: Any, written: Iterable[tuple[Tensor, Tensor]]
) -> str | None:
    """Why a call's gradient is not that of its operators. `written` has each with its base."""
    is_nested = torch_compat.transform_depth() > dependence.transforms
    if is_nested and dependence.transforms:
        action = "uses torch.func both around and within a branch or loop on data"
        refuse(action, "use autograd.grad around it", str(dependence.site))
    if function in torch_compat.RUNS_BACKWARD or (is_nested and torch_compat.is_differentiating()):
        return "takes a gradient"
    if torch_compat.is_in_custom_function():
        return "uses an autograd.Function"
    if function is Tensor.register_hook:
        return "registers a hook"
    is_seen = torch.is_grad_enabled()
    if any(base.requires_grad and not (is_seen and x.requires_grad) for x, base in written):
        return "writes to a tensor where autograd does not see it"
    return None
