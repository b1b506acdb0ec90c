"""Turns `self.buffer = new` into a write, since export drops that in all but the root module."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from ingot.capture.modules import all_buffers, own_buffers
from ingot.errors import UnsupportedError
from ingot.frontend import torch_private
from ingot.frontend.diagnostics import LostStateWarning


def watch_buffers(roots: Sequence[nn.Module]) -> Callable[[list[Any]], list[Any]]:
    """Call this before the model runs, and its result afterwards on the model's outputs."""
    before = all_buffers(roots)

    def write_back(outputs: list[Any]) -> list[Any]:
        writes = []
        for module, name, old in before:
            if (new := own_buffers(module).get(name, old)) is old:
                continue
            if _fits(new, old):
                writes.append((module, name, old, new.clone()))
            else:
                if torch_private.is_stand_in(new):
                    setattr(module, name, old)
                warnings.warn(
                    f"the model gives the buffer '{name}' another shape or dtype, which will not "
                    "last in the compiled model; give it its largest shape, and write into that",
                    LostStateWarning,
                    stacklevel=1,
                )
        if writes:  # An output may be the old value, or a view of it.
            outputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]
        for module, name, old, new in writes:
            setattr(module, name, old.copy_(new))
        return outputs

    return write_back


@contextlib.contextmanager
def refusing_unseen_buffers() -> Iterator[None]:
    """A module that export was not given would lose the new value, and keep a stand-in."""

    def refuse(module: nn.Module, name: str, new: torch.Tensor | None) -> None:
        old = own_buffers(module).get(name) if torch_private.is_stand_in(new) else None
        if old is not None and not torch_private.is_stand_in(old):
            raise UnsupportedError(
                f"the model assigns to the buffer '{name}' of a {type(module).__name__} that is "
                "not among its submodules; register that module, as in an nn.ModuleList"
            )

    with register_module_buffer_registration_hook(refuse):
        yield


def _fits(new: torch.Tensor, old: torch.Tensor) -> bool:
    is_static = all(isinstance(size, int) for size in new.shape)
    return is_static and (new.dtype, new.shape) == (old.dtype, old.shape)
