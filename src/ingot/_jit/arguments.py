"""The effects of a jitted function on the autograd state of its tensor arguments."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ingot import torch_compat
from ingot.capture.python.places import Gradient


class CurrentArguments:
    """The tensors of the call under way, which are not kept alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.fake_gradients: dict[int, Tensor] = {}
        """Those of a trace, whose symbolic sizes a real tensor would not accept."""
        self.bind(tensors)

    def bind(self, tensors: Sequence[Tensor]) -> None:
        self.references = list(map(weakref.ref, tensors))


class ArgumentGradient(Gradient):
    """The `.grad` of whichever tensor a call has at some position among its `CurrentArguments`."""

    @property
    def tensor(self) -> Any:
        return self.owner.references[self.key]()

    def get(self) -> Any:
        fake = self.owner.fake_gradients.get(self.key)
        return super().get() if fake is None else fake

    def set(self, value: Any) -> None:
        if torch_compat.is_fake(value):
            self.owner.fake_gradients[self.key] = value
        else:
            self.owner.fake_gradients.pop(self.key, None)
            super().set(value)


class AutogradFlags:
    """Whether each leaf among some tensors needs a gradient, and the one that it has."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._leaves = [(x, x.requires_grad, x.grad) for x in tensors if x.is_leaf]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Temporarily makes the tensors as they were, so that a trace fits the next call's."""
        now = AutogradFlags([x for x, _, _ in self._leaves])
        self._install()
        try:
            yield
        finally:
            now._install()

    def _install(self) -> None:
        for tensor, requires_grad, gradient in self._leaves:
            if tensor.is_leaf and tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient
