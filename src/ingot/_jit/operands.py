"""Gives each operator of a jitted function's trace fake tensors, in place of the user's."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot.capture.python.observer import Observer
from ingot.lower.arguments import leaves

_GUARDED_QUERIES = frozenset(
    """
    size shape stride dim ndim ndimension numel nelement dtype device layout requires_grad type
    element_size itemsize nbytes get_device storage_offset dim_order names has_names is_contiguous
    is_floating_point is_complex is_signed is_conj is_neg is_nested is_sparse is_sparse_csr
    is_quantized is_mkldnn is_meta is_cpu is_cuda is_mps is_xpu is_xla is_same_size is_nonzero item
    tolist equal allclose __len__ __bool__ __int__ __float__ __index__ __contains__ __setitem__
    __iter__ unbind split chunk grad backward
    """.split()  # noqa: SIM905
)
"""The attributes of a tensor that need not return a tensor. The guards cover their results."""
_ASKED_BY_STAGING = ("is_leaf", "grad_fn")
_DO_IT_OUTSIDE = "do that outside it"
_INTERNALS = (torch_compat.BASE_ATTRIBUTE, torch_compat.RAW_GRADIENT_ATTRIBUTE, "share_memory_")
_REFUSED = {
    "numpy": ("converts a tensor to NumPy", "use PyTorch's operators"),
    "__array__": ("converts a tensor to NumPy", "use PyTorch's operators"),
    "data_ptr": ("reads a tensor's address", "use a custom operator"),
    "register_hook": ("registers a hook on a tensor", _DO_IT_OUTSIDE),
    **{x: (f"uses a tensor's {x}", _DO_IT_OUTSIDE) for x in _INTERNALS},
}
"""Refused by name, with a remedy: the check of results would miss them, or explain them badly."""


class FakeOperandMode(TorchFunctionMode):
    """Replaces real operands by fake tensors, so that the user's modules need not be changed."""

    def __init__(
        self, observer: Observer, fakes: dict[int, Any], make: Callable[[Tensor], Tensor] | None
    ) -> None:
        """`fakes` is keyed by the ids of the real tensors. `make`, if given, adds missing ones."""
        super().__init__()
        self.fakes, self._observer, self._make = fakes, observer, make
        self.markable: Collection[int] = ()
        """The ids of the fakes that the function may make need a gradient: its arguments."""
        self.unmarked: dict[int, Tensor] = {}
        """For a fake that needs a gradient ahead of that, what operators get until then."""

    def fake_of(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.fake_of, value))
        if not isinstance(value, Tensor) or torch_compat.is_fake(value):
            return value
        if id(value) not in self.fakes:
            if self._make is None or id(value) not in self._observer.heap.tensors:
                self._observer.refuse(
                    "uses a tensor that Ingot cannot find again",
                    "pass it as an argument, or keep it in a module, a global or a closure",
                )
            with torch_compat.without_function_modes():
                self.fakes[id(value)] = self._make(value)
        return self.fakes[id(value)]

    def replace(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.replace, value))
        fake = self.fake_of(value)
        return self.unmarked.get(id(fake), fake)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo traces the bodies of `torch.cond`.
            return func(*args, **kwargs or {})
        name, assigns = torch_compat.tensor_attribute(func)
        if name in _REFUSED:
            self._observer.refuse(*_REFUSED[name])
        if name and args and (assigns or name in ("requires_grad_", "detach_")):
            self._before_change(name, self.fake_of(args[0]), *args[1:], *(kwargs or {}).values())
        args = self.replace(tuple(args))
        result = func(*args, **{key: self.replace(value) for key, value in (kwargs or {}).items()})
        is_asked = name in self._observer.names or name not in _ASKED_BY_STAGING
        # `zero_grad` asks that of a gradient. If it needs none itself, the answer is known.
        is_asked &= name not in _ASKED_BY_STAGING or args[0].requires_grad
        is_unguarded = name and is_asked and name not in _GUARDED_QUERIES
        if is_unguarded and not any(map(torch.is_tensor, leaves(result))):
            self._observer.refuse(f"uses a tensor's {name}", _DO_IT_OUTSIDE)
        return result

    def _before_change(self, name: str, tensor: Tensor, wanted: Any = True) -> None:
        if not any(tensor is fake for fake in self.fakes.values()):
            return
        is_flag = name.startswith("requires_grad")
        if is_flag and wanted and id(tensor) in self.markable:
            self.unmarked.pop(id(tensor), None)
        elif not is_flag or wanted != self.replace(tensor).requires_grad:
            self._observer.refuse(
                "changes whether a tensor that it was given has a gradient", _DO_IT_OUTSIDE
            )
