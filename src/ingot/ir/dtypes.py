"""Element types."""

from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_RANK = 16
"""The most axes of a tensor that crosses the C interface."""


class DType(Enum):
    """An element type. The values are those of `ig_dtype` in C, and of the file format."""

    bool = 0
    uint8 = 1
    int8 = 2
    uint16 = 3
    int16 = 4
    uint32 = 5
    int32 = 6
    uint64 = 7
    int64 = 8
    float16 = 9
    bfloat16 = 10
    float32 = 11
    float64 = 12

    def __str__(self) -> str:
        return self.name


HALVES = frozenset({DType.float16, DType.bfloat16})
FLOATS = frozenset({DType.float32, DType.float64})
SIGNED = frozenset({DType.int8, DType.int16, DType.int32, DType.int64})
UNSIGNED = frozenset({DType.uint8, DType.uint16, DType.uint32, DType.uint64})
INTEGERS = SIGNED | UNSIGNED


def storage(dtype: DType) -> np.dtype[Any]:
    """The NumPy type that holds `dtype`. NumPy lacks bfloat16, so its bits are kept as uint16."""
    return np.dtype("uint16" if dtype is DType.bfloat16 else dtype.name)


def item_size(dtype: DType) -> int:
    return storage(dtype).itemsize


def convert(array: Array, source: DType, target: DType) -> Array:
    """Casts between storage types as PyTorch does."""
    if source is target:
        return array
    if source is DType.bfloat16:
        array = np.asarray(array.astype(np.uint32) << 16, np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        if target in HALVES:
            array = array.astype(np.float32)
        elif target in INTEGERS and target is not DType.uint64 and array.dtype.kind == "f":
            array = array.astype(np.int64)
        if target is DType.bfloat16:
            bits = array.view(np.uint32)
            nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
            return np.where(np.isnan(array), 0x7FC0, nearest_even).astype(np.uint16)
        return array.astype(storage(target))
