"""Converts inputs that a user gives after capture to the tensors of the ports."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ingot.errors import InputError
from ingot.ir.convention import Convention
from ingot.runtime import trees


def port_tensors(convention: Convention, inputs: Any) -> list[torch.Tensor]:
    """`inputs` has the form of `example_inputs` for one entry point."""
    if isinstance(inputs, Mapping):
        leaves = trees.flatten_arguments(convention, (), inputs)
    else:
        args = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
        leaves = trees.flatten_arguments(convention, args, {})
    return list(map(as_tensor, leaves))


def as_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise InputError(f"an input is a {type(value).__name__}, expected a tensor or an array")
    if isinstance(value, torch.Tensor):
        return value.detach()
    try:
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    except TypeError:
        raise InputError(f"an input is an array of {value.dtype}, expected numbers") from None
