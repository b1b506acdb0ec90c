"""The interface through which capture handles an object of a custom class."""

from collections.abc import Callable
from typing import Any

import torch

from ingot import torch_compat
from ingot.ir.custom import Instance


class CustomObject(torch_compat.Opaque):
    """The base of custom classes. Its members are private, so that no user's method clashes."""

    _handle: torch.Tensor
    """The address of the C object."""

    def _frozen(self, claim: Callable[[str], str]) -> Instance:
        """Returns a snapshot of the object, as a weight. `claim` makes a name unique."""
        raise NotImplementedError

    def _state(self) -> bytes:
        raise NotImplementedError

    def _rewind(self, state: bytes) -> None:
        raise NotImplementedError


def custom_object(value: Any) -> CustomObject | None:
    """Returns the custom object that `value` is, or is the fake object of; otherwise None."""
    real = torch_compat.real_object(value)
    return real if issubclass(type(real), CustomObject) else None
