"""Lets a model differentiate, by running PyTorch's own autograd within its trace.

The trace is then made below autograd, and has the operators of both passes. So `no_grad`, hooks and
`autograd.Function`s act as in eager. The `.grad` of a weight is a place like any other.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot.capture.flow import scalars
from ingot.capture.flow.conditional_gradients import (
    conditional_nodes,
    keeping_zeros,
    uncertain_loops,
)
from ingot.capture.flow.derivatives import Dependence, is_users
from ingot.capture.python.observer import Observer
from ingot.capture.python.places import Gradient
from ingot.lower.arguments import leaves

_BACKWARD = (torch.autograd.backward, Tensor.backward)
_KEEP_GRADIENTS = "set each .grad to zeros beforehand, and use zero_grad(set_to_none=False)"


class AutogradStop(BaseException):
    """The model differentiates, in a trace that was made without autograd."""


class WithoutAutograd(TorchFunctionMode):
    """Stops a trace at the first sign that the model differentiates."""

    _has_stopped = False
    """After that, the transforms must be able to clean up."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (self._has_stopped or torch.compiler.is_dynamo_compiling()) and (
            func in torch_compat.RUNS_BACKWARD
            or torch_compat.tensor_attribute(func)[0] in ("grad", "retain_grad")
            or (torch_compat.is_differentiating() and any(map(torch.is_tensor, args)))
        ):
            self._has_stopped = True
            raise AutogradStop
        return func(*args, **kwargs or {})


class WithAutograd(TorchFunctionMode):
    """Keeps the `.grad` of each tensor that outlives the call in its place, and not on its fake."""

    def __init__(
        self,
        observer: Observer,
        fake_of: Callable[[Any], Any],
        place_of: Callable[[Tensor], Gradient | None],
    ) -> None:
        """`fake_of` gives the operand for a value, and `place_of` takes such an operand."""
        super().__init__()
        self._observer, self._fake_of, self._place_of = observer, fake_of, place_of
        self.differentiates = False
        """Whether a gradient has been taken through any tensor that the call was given."""
        self.accumulates = self.has_run = False
        self._freed: set[Any] = set()
        """The autograd nodes that cannot be run again."""

    def is_spent(self, tensor: Tensor) -> bool:
        """Whether `backward` has freed a part of the graph behind a tensor."""
        return not self._freed.isdisjoint(torch_compat.graph_behind([tensor]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name, assigns = torch_compat.tensor_attribute(func)
        if name == "grad" and (place := self._place_of(self._fake_of(args[0]))):
            return self._store(place, args[1]) if assigns else self._load(place)
        self.has_run |= func in torch_compat.RUNS_BACKWARD or torch_compat.is_differentiating()
        if func in _BACKWARD:
            return self._backward(func, args, kwargs)
        if func is torch.autograd.grad:
            wanted = [self._fake_of(x) for x in leaves(args[1]) if isinstance(x, Tensor)]
            self.differentiates |= not all(map(torch_compat.belongs_to_transform, wanted))
            self.require_no_hooks(wanted)
            roots = self._fake_of(leaves(args[0]))
            is_mapped = kwargs.get("is_grads_batched") and _can_map(roots)
            with keeping_zeros(conditional_nodes(roots, uncertain_loops(roots))):
                return (_batched_grad if is_mapped else func)(*args, **kwargs)
        return func(*args, **kwargs)

    def require_no_hooks(self, fakes: Iterable[Tensor]) -> None:
        for place in filter(None, map(self._place_of, fakes)):
            if torch_compat.has_hooks(place.tensor):
                self._observer.refuse(
                    f"differentiates by {place.path.removesuffix('.grad')}, which has a hook",
                    "remove that, or register it on a result within the model",
                )

    def _load(self, place: Gradient) -> Any:
        return self._observer.heap.load(self._observer.heap.add_place(place))

    def _store(self, place: Gradient, value: Tensor | None) -> None:
        heap = self._observer.heap
        heap.store("grad", [heap.add_place(place)], is_certain=True)
        place.set(value)

    def _backward(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Lends each leaf its gradient so far, so that autograd accumulates as it does in eager."""
        if kwargs.get("create_graph"):
            self._observer.refuse("calls backward(create_graph=True)", "use autograd.grad")
        self.differentiates = self.accumulates = True
        nodes = torch_compat.graph_behind(roots := self._fake_of(leaves(args[0])))
        fakes = torch_compat.leaves_of(nodes)
        self.require_no_hooks(fakes)
        placed = [(x, place, self._load(place)) for x in fakes if (place := self._place_of(x))]
        for fake, _, old in placed:
            Gradient(fake, "").set(None if old is None else old.clone())
        conditional, ran = conditional_nodes(roots, uncertain_loops(roots)), set[Any]()
        with keeping_zeros(conditional), contextlib.ExitStack() as hooks:
            for node in filter(torch_compat.saves_tensors, nodes):
                hooks.enter_context(node.register_prehook(lambda _, node=node: ran.add(node)))
            func(*args, **kwargs)
        made = {}
        for fake, place, old in placed:
            new = Gradient(fake, "").get()
            Gradient(fake, "").set(None)
            if old is not None:
                with torch.no_grad():
                    old.copy_(new)  # Staging would not see autograd's own write.
            elif new is not None:
                self._store(place, new)
                made[fake] = place
        if not made.keys().isdisjoint(torch_compat.leaves_of(conditional)):
            self._require_on_all_paths(roots, made)
        if not kwargs.get("retain_graph"):
            self._freed |= ran

    def _require_on_all_paths(self, roots: Sequence[Any], made: Mapping[Tensor, Gradient]) -> None:
        """A compiled call cannot leave a gradient None on some paths."""

        def first_lost(skipped: Collection[Dependence]) -> str | None:
            unsure = torch_compat.leaves_of(conditional_nodes(roots, skipped))
            return next((made[x].path for x in unsure if x in made), None)

        if path := first_lost(()):
            self._observer.refuse(f"leaves {path} None on some paths only", _KEEP_GRADIENTS)
        harmless: list[Dependence] = []
        for loop in sorted(uncertain_loops(roots), key=lambda x: x.number):
            if loop.has_run and (path := first_lost([*harmless, loop])):
                message = f"the loop{loop.site} has no rounds, so {path} would stay None"
                scalars.check(loop.has_run(), f"{message}; {_KEEP_GRADIENTS}")
            else:
                harmless.append(loop)


def _can_map(outputs: Sequence[Any]) -> bool:
    """The backward of a model's `autograd.Function` may apply another, which `vmap` refuses."""
    return not any(map(is_users, torch_compat.graph_behind(outputs)))


def _batched_grad(
    outputs: Any, inputs: Sequence[Any], grad_outputs: Any, **options: Any
) -> tuple[Tensor | None, ...]:
    """`is_grads_batched` uses an older `vmap`, which takes no dynamic sizes, branches or loops."""
    plain = {**options, "is_grads_batched": False, "materialize_grads": False}

    def by_position(vectors: Any) -> dict[int, Tensor]:
        gradients = torch.autograd.grad(outputs, inputs, vectors, **plain)
        return {at: x for at, x in enumerate(gradients) if x is not None}

    def missing(like: Tensor) -> Tensor | None:
        if not options.get("materialize_grads"):
            return None
        return torch.zeros_like(like, requires_grad=bool(options.get("create_graph")))

    found = torch.vmap(by_position)(grad_outputs)
    return tuple(found[at] if at in found else missing(x) for at, x in enumerate(inputs))
