"""What capture needs of an object of a custom class."""

from collections.abc import Callable
from typing import Any

import torch

from ingot import torch_compat
from ingot.ir.custom import Instance


class CustomObject(torch_compat.Opaque):
    """Its members are private so that they leave every name to the class's methods."""

    _handle: torch.Tensor
    """The address of the C object."""

    def _frozen(self, claim: Callable[[str], str]) -> Instance:
        """As it is now. `claim` makes a name unique."""
        raise NotImplementedError

    def _state(self) -> bytes:
        raise NotImplementedError

    def _rewind(self, state: bytes) -> None:
        raise NotImplementedError


def custom_object(value: Any) -> CustomObject | None:
    """The object that a value is, or that it stands for in a trace."""
    real = torch_compat.real_object(value)
    return real if issubclass(type(real), CustomObject) else None
