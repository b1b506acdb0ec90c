"""Makes the backward pass of a compiled function differentiable, to any order.

AOTAutograd's backward is not. So if one runs with `create_graph=True`, a hook replaces its results
by those of the function's *pullback*: the function and its gradient, traced and compiled as one
more function of the inputs and the cotangents.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from ingot import torch_compat
from ingot._jit.autograd import CompiledFunction
from ingot._jit.backward import add_hook
from ingot._jit.guards import SizeGuard, layouts
from ingot._jit.symbols import FakeInputs
from ingot.capture import rehearsal
from ingot.errors import UnsupportedError

_REMEDY = "jit the function that calls autograd.grad, or leave this one undecorated"

Extend = Callable[[torch.nn.Module], torch.nn.Module]
Recompile = Callable[[Extend, FakeInputs], CompiledFunction]
"""Traces a function again, extended, and compiles that."""


class _Anchor(torch.autograd.Function):
    """Depends on some tensors, without keeping them."""

    @staticmethod
    def forward(context: Any, *_: Tensor) -> Tensor:
        return torch.empty(0)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


def _anchor_of(values: Sequence[Any]) -> Tensor:
    """Autograd skips a node that leads to none of the wanted inputs, so a refusal must."""
    apply: Any = _Anchor.apply
    tensors = (x for x in values if isinstance(x, Tensor) and x.requires_grad)
    anchor: Tensor = apply(torch.empty(0, requires_grad=True), *tensors)
    return anchor


class _Undifferentiable(torch.autograd.Function):
    """Passes gradients on, and raises if they are differentiated."""

    @staticmethod
    def forward(context: Any, reason: str, _anchor: Tensor, *gradients: Tensor) -> Any:
        context.reason = reason
        return tuple(x.detach() for x in gradients)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        raise UnsupportedError(f"this backward pass cannot be differentiated: {context.reason}")


class _Constant(torch.autograd.Function):
    """Ties a gradient to its input, with a derivative of zero, as eager's formulas often do."""

    @staticmethod
    def forward(context: Any, gradient: Tensor, _input: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, torch.zeros_like(cotangent)


class _Unreached(torch.autograd.Function):
    """Marks an input that got no gradient. Zeros for it then come from an arm that is not taken."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(context: Any, cotangent: Tensor | None) -> Tensor | None:
        return cotangent if cotangent is not None and cotangent.any() else None


def refusing(node: Any, reason: str, inputs: Sequence[Any]) -> None:
    """Has the backward of an autograd node say why it cannot be differentiated."""
    anchor = _anchor_of(inputs)

    def replace(found: Sequence[Any], vectors: Sequence[Any]) -> Any:
        return _refused(found, reason, [anchor, *vectors]) if torch.is_grad_enabled() else None

    add_hook(node, replace)


def _refused(gradients: Sequence[Any], reason: str, sources: Sequence[Any]) -> tuple[Any, ...]:
    apply: Any = _Undifferentiable.apply
    anchor = _anchor_of(sources)
    guarded = iter(apply(reason, anchor, *(x for x in gradients if x is not None)))
    return tuple(None if x is None else next(guarded) for x in gradients)


class _Pullback(torch.nn.Module):
    """Takes a function's inputs and then cotangents. Returns gradients, and then any draws."""

    def __init__(self, function: torch.nn.Module, form: "_Form", of: "Differentiable") -> None:
        super().__init__()
        self._context = function, form, of

    def forward(self, *fakes: Any) -> list[Any]:
        function, form, of = self._context
        inputs, vectors = fakes[: -len(form.roots)], fakes[-len(form.roots) :]
        mutated = of.compiled.mutated
        outputs = function(*(x.clone() if at in mutated else x for at, x in enumerate(inputs)))
        roots = [*outputs, *(torch_compat.base_of(outputs[x]) for x in of.compiled.interface.bases)]
        gradients = torch.autograd.grad(
            [roots[at] for at in form.roots],
            [inputs[at] for at in form.wanted],
            vectors,
            create_graph=True,
            materialize_grads=True,
        )
        # Without the results, an unused draw would be dropped, and the later ones would change.
        kept = [x.detach() for x in outputs if isinstance(x, Tensor)] if of.is_random else []
        return [*gradients, *kept]


@dataclass(frozen=True)
class _Form:
    roots: tuple[int, ...]
    """The results that have a cotangent."""
    wanted: tuple[int, ...]
    """The inputs that get a gradient."""
    flags: Hashable
    """Which of the pullback's inputs need gradients."""


@dataclass
class Differentiable:
    compiled: CompiledFunction
    recompile: Recompile
    dynamic: frozenset[int]
    """The positions of the inputs whose sizes are symbolic."""
    is_random: bool
    _pullbacks: dict[_Form, list[tuple[SizeGuard, "Differentiable"]]] = field(default_factory=dict)

    def run(self, *inputs: Any) -> Sequence[Any]:
        compiled = self.compiled
        if reason := self._obstacle(inputs):
            outputs = compiled.run(*inputs)
            if node := compiled.node_of(inputs, outputs):
                refusing(node, f"{reason}; {_REMEDY}", inputs)
            return outputs
        kept = list(inputs)
        for at in compiled.mutated:
            kept[at] = kept[at].clone()
        generator = torch.get_rng_state() if self.is_random else None
        outputs, versions = compiled.run(*inputs), torch_compat.write_counts(kept)

        def replace(found: Sequence[Any], vectors: Sequence[Any]) -> Any:
            if not torch.is_grad_enabled() or not kept:
                if not torch_compat.keeps_graph():
                    kept.clear()
                return None
            try:
                if torch_compat.write_counts(kept) != versions:
                    raise UnsupportedError("one of its inputs has been changed in place since")
                return self._gradients(kept, vectors[len(compiled.mutated) :], found, generator)
            except UnsupportedError as error:
                return _refused(found, f"{error}; {_REMEDY}", [*kept, *vectors])

        if node := compiled.node_of(inputs, outputs):
            add_hook(node, replace)
        return outputs

    def _obstacle(self, inputs: Sequence[Any]) -> str | None:
        if torch_compat.has_saved_tensor_hooks():
            return "it ran under a checkpoint or another hook on saved tensors"
        if any(inputs[at].requires_grad for at in self.compiled.mutated):
            return "it writes to an input that needs a gradient"
        return None

    def _gradients(
        self, inputs: Sequence[Any], vectors: Sequence[Any], found: Sequence[Any], generator: Any
    ) -> tuple[Any, ...] | None:
        """`found` has the first-order gradient of each tensor among the inputs, or None."""
        roots = tuple(at for at in self.compiled.interface.roots if vectors[at] is not None)
        tensors = [at for at, x in enumerate(inputs) if isinstance(x, Tensor)]
        expected = {at: x for at, x in zip(tensors, found, strict=True) if x is not None}
        if not (roots and expected):
            return None
        # A view is a tensor of its own, should a cotangent be an input or occur twice.
        given = [*inputs, *(vectors[at].contiguous().view_as(vectors[at]) for at in roots)]
        mark: Any = _Unreached.apply
        for at in (x for x in tensors if x not in expected and inputs[x].requires_grad):
            given[at] = mark(inputs[at])
        flags = tuple(isinstance(x, Tensor) and x.requires_grad for x in given)
        pullback, is_new = self._pullback(form := _Form(roots, tuple(expected), flags), given)
        with _drawing_again(generator):
            gradients = dict(zip(expected, pullback.run(*given), strict=False))
        if is_new and not rehearsal.agree(list(gradients.values()), list(expected.values())):
            self._pullbacks[form].pop()
            raise UnsupportedError("it gives other gradients when it is run again")
        tie: Any = _Constant.apply
        tied = {at: x if x.requires_grad else tie(x, inputs[at]) for at, x in gradients.items()}
        return tuple(map(tied.get, tensors))

    def _pullback(self, form: _Form, given: Sequence[Any]) -> tuple["Differentiable", bool]:
        tensors = [x for x in given if isinstance(x, Tensor)]
        numbers = [x for x in given if not isinstance(x, Tensor)]
        for guard, known in self._pullbacks.setdefault(form, []):
            if guard.failure([""] * len(tensors), layouts(tensors), numbers) is None:
                return known, False
        vectors = range(len(given) - len(form.roots), len(given))
        dynamic = self.dynamic.union(vectors) if self.dynamic else self.dynamic

        def recompile(extend: Extend, fakes: FakeInputs) -> CompiledFunction:
            return self.recompile(lambda function: extend(_Pullback(function, form, self)), fakes)

        fakes = FakeInputs(given, dynamic)
        made = Differentiable(recompile(lambda x: x, fakes), recompile, dynamic, self.is_random)
        self._pullbacks[form].append((fakes.guard(), made))
        return made, True


@contextlib.contextmanager
def _drawing_again(generator: Tensor | None) -> Any:
    with torch.random.fork_rng(devices=(), enabled=generator is not None):
        if generator is not None:
            torch.set_rng_state(generator)
        yield
