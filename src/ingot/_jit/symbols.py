"""Makes the fake inputs of a trace, and the guard on the sizes and numbers that they stand for."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot._jit.guards import SizeGuard
from ingot.errors import UnsupportedError


class FakeInputs:
    def __init__(self, inputs: Sequence[Any], dynamic: Collection[int]) -> None:
        """The tensors at the positions `dynamic` get symbolic sizes. Numbers are always symbols."""
        self.tracer = tracer = torch_compat.Tracer()
        self.values = [
            fake_like(tracer, x, f"size{at}" if at in dynamic else None)
            if isinstance(x, Tensor)
            else tracer.number(f"counter{at}", x)
            for at, x in enumerate(inputs)
        ]
        self.tensors = [x for x in self.values if isinstance(x, Tensor)]
        # The trace may replace symbols by what it learns of them, so these are taken beforehand.
        self._shapes = [list(map(_formula, x.shape)) for x in self.tensors]
        self._strides = [list(map(_formula, x.stride())) for x in self.tensors]
        self._numbers = [_formula(x) for x in self.values if not isinstance(x, Tensor)]

    def guard(self, implications: Sequence[Any] = ()) -> SizeGuard:
        """What the trace has assumed, once it is over."""
        assumptions = [*self.tracer.assumptions(), *implications]
        return SizeGuard(self._shapes, self._strides, self._numbers, assumptions)


def fake_like(tracer: torch_compat.Tracer, tensor: Tensor, name: str | None) -> Tensor:
    """Returns a fake tensor like `tensor`. With a `name`, its sizes are symbols.

    Sizes of 0 and 1 stay concrete, since PyTorch branches on them.
    """
    if tensor.layout != torch.strided:
        raise UnsupportedError(
            f"it uses a tensor of layout {tensor.layout}; make it dense, as an embedding's "
            "gradient is with sparse=False"
        )
    if not torch_compat.is_ordinary(tensor):
        raise UnsupportedError(f"it uses a {type(tensor).__name__}; use a plain tensor")
    strides = list[Any](tensor.stride())
    if name is None:
        return tracer.like(tensor, list(tensor.shape), strides)
    shape: list[Any] = [
        tracer.size(f"{name}_size{axis}", size) if size > 1 else size
        for axis, size in enumerate(tensor.shape)
    ]
    order = sorted(range(tensor.ndim), key=lambda axis: (strides[axis], tensor.shape[axis] != 1))
    # The stride that the next axis has if the tensor is dense, as a number and as a formula.
    dense, formula = 1, 1
    for axis in order:
        if tensor.stride(axis) == dense:
            strides[axis] = formula
            dense, formula = dense * tensor.shape[axis], formula * shape[axis]
        elif tensor.stride(axis) > 1 and tensor.shape[axis] > 1:
            strides[axis] = tracer.size(f"{name}_stride{axis}", tensor.stride(axis))
    return tracer.like(tensor, shape, strides)


def _formula(size: Any) -> Any:
    return size if isinstance(size, int) else torch_compat.expression(size)
