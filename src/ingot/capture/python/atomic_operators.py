"""Suspends observation inside an operator, whose Python would run several times slower."""

import sys
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ingot import torch_compat
from ingot.capture.python.places import is_a
from ingot.capture.sizes.subscripts import SQUEEZES, SUBSCRIPTS, squeezed, subscripted

if TYPE_CHECKING:
    from ingot.capture.python.observer import Observer


class AtomicOperators(TorchFunctionMode):
    def __init__(self, observer: "Observer") -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        if torch_compat.keeps_grad_mode(func, args):  # Export takes quadratic time over these.
            return None
        # Tracers lose track of the result of `.data`, and drop an assignment to it.
        name, assigns = torch_compat.tensor_attribute(func)
        if name == "data" and assigns:
            self._observer.refuse("assigns to .data", "write .data.copy_(...) instead")
        if name == "data":
            func = self._data_of
        kwargs, tracer = kwargs or {}, sys.gettrace()
        self._observer.operator_count += 1
        if func is torch.Tensor.unbind and args[1:] == (0,) and args[0].ndim:
            self._observer.note_unbinding(args[0])
        calls_back = func in torch_compat.RUNS_BACKWARD or any(
            is_a(x, FunctionType | nn.Module) for x in (*args, *kwargs.values())
        )
        sys.settrace(tracer if calls_back else None)
        try:
            if func in SUBSCRIPTS:
                return subscripted(func, *args)
            if func in SQUEEZES and args:
                return squeezed(func, *args, **kwargs)
            return func(*args, **kwargs)
        finally:
            sys.settrace(tracer)

    def _data_of(self, tensor: torch.Tensor) -> torch.Tensor:
        alias = tensor.detach()
        return self._observer.data_aliases.setdefault(id(alias), alias)
