"""Subscripts and `squeeze` with symbolic sizes, which PyTorch would fix or take for granted."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ingot.lower.arguments import leaves
from ingot.torch_compat import facts

SUBSCRIPTS = (Tensor.__getitem__, Tensor.__setitem__)
SQUEEZES = (Tensor.squeeze, torch.squeeze)


def subscripted(func: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
    """Calls one of the `SUBSCRIPTS`. As in eager, integers and masks without axes come first."""
    entries = index if type(index) is tuple else (index,)
    if not any(isinstance(x, torch.SymInt) or _is_lone_mask(x) for x in entries):
        return func(tensor, index, *value)
    skipped, axis, rest = tensor.ndim - sum(map(_axes_taken, entries)), 0, []
    for entry in entries:
        if isinstance(entry, torch.SymInt):
            tensor = tensor.select(axis, entry)
        elif _is_lone_mask(entry):
            tensor, axis = tensor.unsqueeze(axis), axis + 1
            rest.append(entry.unsqueeze(0))
        else:
            axis += skipped if entry is Ellipsis else _axes_taken(entry)
            rest.append(entry)
    return func(tensor, tuple(rest) or Ellipsis, *value) if rest or value else tensor


def squeezed(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Checks that no size from data is 1, even if the model only asks for the result's rank."""
    axes = leaves([args, [*kwargs.values()]]) or range(tensor.ndim)
    result = func(tensor, *args, **kwargs)
    for size in (tensor.shape[axis] for axis in axes if tensor.ndim):
        if facts.is_from_data(size) and not statically_known_true(size == 1):
            holds = torch.ops.aten.scalar_tensor.default(size != 1, dtype=torch.bool)
            torch.ops.aten._assert_async(holds, "squeeze meets a size from data that is 1")
    return result


def _is_lone_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype is torch.bool and not entry.ndim


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.ndim
    return 0 if entry is None or entry is Ellipsis or isinstance(entry, bool) else 1
