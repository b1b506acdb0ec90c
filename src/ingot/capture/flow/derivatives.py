"""Makes a staged branch or loop one node of autograd's graph.

Autograd cannot run backward through a region, whose values exist only on its own path. So the
older tensors that a region reads are tagged, its results hang from those, and a backward pass only
leaves markers. `pullbacks` later turns them into branches and loops.

A pullback is linear in its cotangents, so its own pullback gives the tangents of forward mode.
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
    has_run: Callable[[], Tensor] | None = None
    """For a loop that may have no rounds, tells whether it had any."""
    obstacle: str | None = None
    """What the region does that its graph would not show, as in 'the model ...'."""
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    """By result, for the backward pass under way."""
    ignores_no_grad: bool = False
    """Whether its graph lets derivatives pass a `no_grad` block, as forward mode does."""
    primals: Sequence[Tensor] = ()
    tangents: Sequence[Tensor | None] = ()
    """The `arguments` as forward mode sees them, and their tangents."""

    @property
    def needs_gradient(self) -> bool:
        return any(map(torch_compat.needs_gradient, self.arguments))


@dataclass(frozen=True)
class Joined:
    """Takes the cotangent of one result of a branch, a loop or a pullback."""

    dependence: Dependence
    position: int
    values: Mapping[int, Tensor]
    """What it is on each path after which it may be read, with the history that eager gives it."""
    before: Sequence[Tensor]
    """The same for a loop that has no rounds."""

    def __call__(self, cotangent: Tensor) -> None:
        self.dependence.cotangents[self.position] = cotangent


def is_ingots(node: Any) -> bool:
    """Whether an autograd node belongs to a `Function` of Ingot's own."""
    return getattr(torch_compat.custom_backward(node), "__module__", "").startswith("ingot.")


def is_users(node: Any) -> bool:
    return bool(torch_compat.custom_backward(node)) and not is_ingots(node)


def joined_by(node: Any) -> Joined | None:
    is_result = torch_compat.custom_backward(node) is _Result.backward
    return node.note if is_result and isinstance(node.note, Joined) else None


class _Node(torch.autograd.Function):
    """Under `torch.func` it is applied once for each level, with that level's inputs."""

    @staticmethod
    def vmap(*_: Any) -> Any:
        raise AssertionError("PyTorch wants this method, but calls it only for batched inputs")


class _Snapshot(_Node):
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

    @staticmethod
    def jvp(context: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()


class _Hub(_Node):
    """Stands between the arguments and the results. It runs once those have their cotangents."""

    @staticmethod
    def forward(_of: Dependence, _backward: Callable[..., Sequence[Any]], *_: Tensor) -> Tensor:
        return torch.empty(0)

    @staticmethod
    def setup_context(context: Any, inputs: Any, _output: Tensor) -> None:
        context.set_materialize_grads(False)
        context.of, context.run, *context.arguments = inputs

    @staticmethod
    def backward(context: Any, _: None) -> tuple[Any, ...]:
        return None, None, *context.run(context.arguments, context.needs_input_grad[2:])

    @staticmethod
    def jvp(context: Any, _of: None, _run: None, *tangents: Tensor | None) -> Tensor:
        context.of.primals, context.of.tangents = context.arguments, tangents
        return torch.empty(0)


class _Result(_Node):
    @staticmethod
    def forward(_note: Callable[..., None], _push: Any, value: Tensor, _hub: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, _output: Tensor) -> None:
        context.set_materialize_grads(False)
        context.note, context.push, context.value, _ = inputs

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            context.note(gradient)
        return None, None, None, None

    @staticmethod
    def jvp(context: Any, *_: Tensor | None) -> Any:
        return context.push(context.value)


_snapshot: Any = _Snapshot.apply
_hub: Any = _Hub.apply
_result: Any = _Result.apply


class Derivatives:
    def __init__(self, mark: Callable[..., Any], numbers: "itertools.count[int]") -> None:
        """`mark` adds a marker to the trace. `numbers` also gives those of the regions."""
        self._mark, self._numbers = mark, numbers
        self._hubs: dict[Dependence, Tensor] = {}

    def tag(self, dependence: Dependence, tensor: Tensor) -> None:
        if torch_compat.is_differentiating():
            _require_unbatched([tensor], dependence.site)
        if tensor not in dependence.tags:
            dependence.tags[tensor] = len(dependence.arguments)
            with torch.enable_grad():
                kept = _snapshot(tensor) if torch_compat.needs_gradient(tensor) else torch.empty(0)
            dependence.arguments.append(kept)
        with torch.no_grad():
            self._mark(markers.TAG, dependence.number, dependence.tags[tensor], tensor)

    @unobserved
    def result(
        self,
        dependence: Dependence,
        position: int,
        make: Callable[[], Tensor],
        values: Mapping[int, Tensor] = {},
        before: Sequence[Tensor] = (),
    ) -> Any:
        """Calls `make`, which must add a marker, and gives that its history."""
        with torch.no_grad():
            value = make()
        if not dependence.needs_gradient:
            return value
        with torch.enable_grad():
            if dependence not in self._hubs:
                backward = unobserved(functools.partial(self._backward, dependence))
                self._hubs[dependence] = _hub(dependence, backward, *dependence.arguments)
            hub = self._hubs[dependence]
            push = unobserved(functools.partial(self._forward, dependence, position))
            return _result(Joined(dependence, position, values, before), push, value, hub)

    @unobserved
    def parameter(self, site: Site, initial: Tensor, make: Callable[[], Tensor]) -> Any:
        def refusal(_: Tensor) -> None:
            action = "takes a gradient through earlier rounds, within a loop on data"
            refuse(action, "detach() what the loop passes on", str(site))

        with torch.no_grad():
            value = make()
        with torch.enable_grad():
            return _result(refusal, torch.zeros_like, value, initial)

    def _forward(self, of: Dependence, position: int, value: Tensor) -> Tensor:
        """The tangent of a result."""
        given = {at: x for at, x in enumerate(of.tangents) if x is not None}
        wanted = [at in given for at in range(len(of.primals))]

        def pushed(tensors: Sequence[Tensor]) -> Tensor:
            like, primals = tensors[0], tensors[1 : 1 + len(wanted)]

            def transposed(tangents: Sequence[Tensor], is_batched: bool) -> list[Tensor | None]:
                cotangent = {position: torch.zeros_like(like)}
                first, _ = self._pull_back(of, primals, wanted, cotangent, is_batched=False)
                arguments = [*primals, *cotangent.values()]
                by_result = dict(zip(given, tangents, strict=True))
                is_wanted = [*[False] * len(primals), True]
                return self._pull_back(first, arguments, is_wanted, by_result, is_batched)[1]

            tangent = _outside_vmap(transposed, tensors[1 + len(wanted) :])[-1]
            assert tangent is not None
            return tangent

        if not given:
            return torch.zeros_like(value)
        return torch_compat.below_jvp(pushed, [value, *of.primals, *given.values()])

    def _backward(
        self, of: Dependence, arguments: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        cotangents, of.cotangents = of.cotangents, {}
        if not cotangents:
            return [None] * len(of.arguments)
        if of.ignores_no_grad:
            action = "takes a gradient through no_grad and forward mode in a branch or loop on data"
            refuse(action, "use detach() in place of no_grad", str(of.site))

        def pull_back(vectors: Sequence[Tensor], is_batched: bool) -> list[Tensor | None]:
            by_result = dict(zip(cotangents, vectors, strict=True))
            return self._pull_back(of, arguments, wanted, by_result, is_batched)[1]

        return _outside_vmap(pull_back, list(cotangents.values()))

    def _pull_back(
        self,
        of: Dependence,
        arguments: Sequence[Tensor],
        wanted: Sequence[bool],
        cotangents: Mapping[int, Tensor],
        is_batched: bool,
    ) -> tuple[Dependence, list[Tensor | None]]:
        _require_unbatched(cotangents.values(), of.site)
        if torch_compat.forward_levels() > 1:
            action = "takes a gradient through a branch or loop on data under two jvps"
            refuse(action, "use torch.func.jacrev for one of them", str(of.site))
        if of.obstacle:
            action = f"{of.obstacle} in a branch or loop on data that a gradient passes"
            refuse(action, "do that before or after it", str(of.site))
        own = Dependence(next(self._numbers), of.started, of.site)
        own.ignores_no_grad = of.ignores_no_grad
        if torch.is_grad_enabled() or torch_compat.forward_levels():
            own.arguments = [*arguments, *cotangents.values()]
        with torch.no_grad():
            given = list(cotangents), list(cotangents.values())
            self._mark(markers.PULLBACK, own.number, of.number, len(arguments), *given, is_batched)
        batch = given[1][0].shape[:1] if is_batched else ()

        def gradient(at: int, like: Tensor) -> Any:
            return self._mark(markers.GRADIENT, own.number, at, [*batch, *like.shape], like.dtype)

        return own, [
            self.result(own, at, functools.partial(gradient, at, x)) if wanted[at] else None
            for at, x in enumerate(arguments)
        ]


def _outside_vmap(
    function: Callable[[Sequence[Tensor], bool], list[Tensor | None]], vectors: Sequence[Tensor]
) -> list[Tensor | None]:
    """Tells the function whether the vectors have become batches of them."""
    if torch_compat.is_mapping():
        return torch_compat.on_whole_batches(lambda batches: function(batches, True), vectors)
    return function(vectors, False)


def _require_unbatched(tensors: Iterable[Tensor], site: Site) -> None:
    if any(map(torch_compat.is_batched, tensors)):
        action = "differentiates a branch or loop on data under vmap"
        refuse(action, "loop over the batch, or choose with torch.where", str(site))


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
    if torch_compat.forward_levels() and any(_root(x) is not _root(y) for x, y in written):
        return "writes to a tensor where autograd does not see it"
    is_seen = torch.is_grad_enabled()
    if any(base.requires_grad and not (is_seen and x.requires_grad) for x, base in written):
        return "writes to a tensor where autograd does not see it"
    return None


def _root(tensor: Tensor) -> Tensor:
    """Unlike a view, a detached tensor has no base."""
    return tensor if (base := torch_compat.base_of(tensor)) is None else base
