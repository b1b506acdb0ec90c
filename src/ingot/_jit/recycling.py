"""Writes a training step's results into the memory of the last step's, once nothing holds those.

The C library hands large blocks back to the system, and faulting them in again costs as much as a
kernel that fills them.
"""

import functools
import math
from collections.abc import Callable, Hashable

import torch

from ingot import torch_compat
from ingot._jit.layouts import Placement

_FEWEST_BYTES = 1 << 19
_MOST_BYTES = 256 << 20
"""That one compiled function keeps between its calls."""


class _Spare:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._storage = tensor, tensor.untyped_storage()
        self._address = self._storage.data_ptr()
        self._own_holders = torch_compat.holders(self._storage)

    def is_free(self, size: int) -> bool:
        """A user may have resized the storage, or moved it to memory that processes share."""
        if torch_compat.holders(self._storage) != self._own_holders:
            return False
        return (self._storage.nbytes(), self._storage.data_ptr()) == (size, self._address)


class Recycler:
    def __init__(self) -> None:
        self._spares: dict[Hashable, _Spare] = {}
        self._claims: dict[Hashable, int] = {}

    def maker(self, result: Hashable, dense: Placement) -> Callable[[], torch.Tensor]:
        """What makes the tensor for one result of one segment."""
        size = math.prod(dense.shape) * dense.dtype.itemsize
        claim = max(size, self._claims.get(result, 0))
        others = sum(self._claims.values()) - self._claims.get(result, 0)
        if size < _FEWEST_BYTES or others + claim > _MOST_BYTES:
            return new_tensor(dense)
        self._claims[result] = claim
        return functools.partial(self._make, result, dense, size)

    def _make(self, result: Hashable, dense: Placement, size: int) -> torch.Tensor:
        spare = self._spares.pop(result, None)  # So that no other thread takes it too.
        if spare is None or not spare.is_free(size):
            spare = _Spare(new_tensor(dense)())
        made = torch_compat.same_memory(spare.tensor, dense.shape, dense.strides, 0)
        self._spares[result] = spare
        return made


def new_tensor(placement: Placement) -> Callable[[], torch.Tensor]:
    arguments = placement.shape, placement.strides, placement.dtype
    return functools.partial(torch_compat.empty_strided, *arguments)
