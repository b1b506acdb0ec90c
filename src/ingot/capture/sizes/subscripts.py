"""Keeps an integer symbolic in a subscript. PyTorch's own parser would ask for its value."""

from typing import Any

import torch
from torch import Tensor

SUBSCRIPTS = (Tensor.__getitem__, Tensor.__setitem__)


def without_symbolic_integers(tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Selects by each symbolic integer, as eager does first. Returns the rest of the index too."""
    entries = index if type(index) is tuple else (index,)
    if not any(isinstance(x, torch.SymInt) for x in entries):
        return tensor, index
    skipped, axis, rest = tensor.ndim - sum(map(_axes_taken, entries)), 0, []
    for entry in entries:
        if isinstance(entry, torch.SymInt):
            tensor = tensor.select(axis, entry)
        else:
            axis += skipped if entry is Ellipsis else _axes_taken(entry)
            rest.append(entry)
    return tensor, tuple(rest) or Ellipsis


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.ndim
    return 0 if entry is None or entry is Ellipsis or isinstance(entry, bool) else 1
