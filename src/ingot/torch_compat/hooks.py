"""Detects the hooks that would change a gradient, of which a traced graph has no record."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from ingot.torch_compat.tensors import fake_tensor_attributes

_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_HOOK_ON_NODES = ("torch.nn.modules.module", "torch.autograd.graph")
"""The PyTorch modules that read `grad_fn` in order to attach the user's hook to it."""


def has_hooks(tensor: Tensor) -> bool:
    return any(getattr(tensor, table) for table in _TABLES)


@contextlib.contextmanager
def noting_hooks(note: Callable[[Node, str], None]) -> Iterator[None]:
    """During an export, calls `note(node, kind)` for each hook this thread adds. All versions."""
    thread, enter = threading.get_ident(), saved_tensors_hooks.__enter__
    leave, starts = saved_tensors_hooks.__exit__, dict[object, int]()

    def tracer() -> Any:
        is_ours = threading.get_ident() == thread
        return getattr(get_proxy_mode(), "tracer", None) if is_ours else None

    def hooked(tensor: Tensor, kind: str) -> None:
        slot: Any = tracer() and get_proxy_slot(tensor, tracer(), None)
        if slot is not None:
            note(slot.proxy.node, kind)

    def table(tensor: Tensor) -> Any:
        hooked(tensor, "a hook on a tensor")
        return collections.OrderedDict()

    def grad_fn(tensor: Tensor) -> Any:
        found = vars(torch._C.TensorBase)["grad_fn"].__get__(tensor)
        reader = sys._getframe(1).f_globals.get("__name__", "")
        if found is not None and reader in _HOOK_ON_NODES:
            hooked(tensor, "a backward hook")
        elif found is not None and not reader.startswith(("torch.", "ingot.")):
            hooked(tensor, "a use of grad_fn")
        return found

    def enter_saving(hooks: Any) -> None:
        # PyTorch's own hooks, as for checkpointing, give back what was saved.
        is_pytorchs = (getattr(hooks.pack_hook, "__module__", None) or "").startswith("torch.")
        if tracer() and not is_pytorchs:
            starts[hooks] = len(tracer().graph.nodes)
        enter(hooks)

    def leave_saving(hooks: Any, *error: object) -> None:
        leave(hooks, *error)
        if hooks in starts:
            for node in list(tracer().graph.nodes)[starts.pop(hooks) :]:
                note(node, "a hook on saved tensors")

    # Autograd resets the tables at each write to a tensor, so the setter ignores that.
    tables = dict.fromkeys(_TABLES, property(table, lambda *_: None))
    with (
        mock.patch.multiple(saved_tensors_hooks, __enter__=enter_saving, __exit__=leave_saving),
        fake_tensor_attributes({"grad_fn": property(grad_fn), **tables}),
    ):
        yield
