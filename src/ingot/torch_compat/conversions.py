"""Lets a traced model call `to` or `float` on a module, if that changes nothing. All versions."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor, nn

from ingot.torch_compat.refusals import refusal
from ingot.torch_compat.tensors import is_fake

_Conversion = Callable[[Tensor], Tensor]


def idle_conversions() -> contextlib.AbstractContextManager[Any]:
    """PyTorch would swap each fake parameter with its conversion, which fails."""
    original: Callable[..., nn.Module] = nn.Module._apply

    def apply(module: nn.Module, fn: _Conversion, recurse: bool = True) -> nn.Module:
        if not any(map(is_fake, module.parameters(recurse))):
            return original(module, fn, recurse)
        for tensor in (*module.parameters(recurse), *module.buffers(recurse)):
            if _form(fn(tensor)) != _form(tensor):
                raise refusal("converts the weights of a module", "do that before you compile it")
        return module

    return mock.patch.object(nn.Module, "_apply", apply)


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.stride()
