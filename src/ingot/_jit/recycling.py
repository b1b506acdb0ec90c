"""Reuses the memory of the last training step's results, once nothing else refers to it.

`free` returns large blocks to the system, and faulting them in again costs as much as a kernel
that fills them.
"""

import functools
import math
from collections.abc import Callable, Hashable

import torch

from ingot import torch_compat
from ingot._jit.layouts import TensorLayout

_MIN_BYTES = 1 << 19
_MAX_BYTES = 256 << 20
"""The most that one compiled function keeps between its calls."""


def is_large(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.nbytes >= _MIN_BYTES


class _Spare:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._storage = tensor, tensor.untyped_storage()
        self._address = self._storage.data_ptr()
        self._own_holders = torch_compat.storage_references(self._storage)

    def is_free(self, size: int) -> bool:
        """Whether it can be reused. A user may also have resized it, or made it shared memory."""
        if torch_compat.storage_references(self._storage) != self._own_holders:
            return False
        return (self._storage.nbytes(), self._storage.data_ptr()) == (size, self._address)


class Recycler:
    def __init__(self) -> None:
        self._spares: dict[Hashable, _Spare] = {}
        self._reserved_bytes: dict[Hashable, int] = {}

    def maker(self, result: Hashable, dense: TensorLayout) -> Callable[[], torch.Tensor]:
        """Returns a function that allocates the tensor for one result of one segment."""
        size = math.prod(dense.shape) * dense.dtype.itemsize
        reserved = max(size, self._reserved_bytes.get(result, 0))
        others = sum(self._reserved_bytes.values()) - self._reserved_bytes.get(result, 0)
        if size < _MIN_BYTES or others + reserved > _MAX_BYTES:
            return new_tensor(dense)
        self._reserved_bytes[result] = reserved
        return functools.partial(self._make, result, dense, size)

    def _make(self, result: Hashable, dense: TensorLayout, size: int) -> torch.Tensor:
        spare = self._spares.pop(result, None)  # So that no other thread takes it too.
        if spare is None or not spare.is_free(size):
            spare = _Spare(new_tensor(dense)())
        made = torch_compat.same_memory(spare.tensor, dense.shape, dense.strides, 0)
        self._spares[result] = spare
        return made


def new_tensor(layout: TensorLayout) -> Callable[[], torch.Tensor]:
    arguments = layout.shape, layout.strides, layout.dtype
    return functools.partial(torch_compat.empty_strided, *arguments)
