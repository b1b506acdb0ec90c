"""PyTorch's functions that would ask for a value, in forms that keep it symbolic."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow import scalars
from ingot.capture.sizes.subscripts import SUBSCRIPTS, subscripted
from ingot.lower.arguments import leaves


def _from_data(func: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor` looks for no override on its data, and asks each number for its value."""
    if not isinstance(data, Tensor) and hasattr(data, "__torch_function__"):
        return data.__torch_function__(func, (), (data, *args), kwargs)
    is_symbolic = any(isinstance(x, torch_compat.Symbolic) for x in leaves(data))
    return (torch_compat.tensor_of_symbols if is_symbolic else func)(data, *args, **kwargs)


def _equal(_: Any, left: Tensor, other: Tensor) -> Any:
    if left.ndim != other.ndim or any(map(scalars.surely_differ, left.shape, other.shape)):
        return False
    for size, wanted in zip(left.shape, other.shape, strict=True):
        scalars.require(size == wanted, "torch.equal needs tensors of equal shapes here")
    return (left == other).all().item()


def _all_close(_: Any, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


def _item(func: Any, tensor: Tensor) -> Any:
    """Functionalization fails on the item of a view whose offset is symbolic."""
    return func(tensor if isinstance(tensor.storage_offset(), int) else tensor.clone())


def _subscript(func: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
    def entry(x: Any) -> Any:
        if type(x) is slice:
            return slice(entry(x.start), entry(x.stop), x.step)
        is_position = isinstance(x, Tensor) and not x.ndim and x.dtype in (torch.int32, torch.int64)
        return _item(Tensor.item, x) if is_position else x

    entries = tuple(map(entry, index)) if type(index) is tuple else entry(index)
    return subscripted(func, tensor, entries, *value)


OVERRIDES: Mapping[Any, Callable[..., Any]] = {
    torch.tensor: _from_data,
    torch.as_tensor: _from_data,
    torch.equal: _equal,
    Tensor.equal: _equal,
    torch.allclose: _all_close,
    Tensor.allclose: _all_close,
    Tensor.item: _item,
    **dict.fromkeys(SUBSCRIPTS, _subscript),
}
"""Each takes the function that it stands for, and that function's arguments."""
