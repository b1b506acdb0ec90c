"""PyTorch's type promotion, for operators whose result does not show the common dtype."""

from functools import reduce

import torch

from ingot.ir.dtypes import INTEGERS, DType
from ingot.ir.graph import Value
from ingot.lower.lowering import RuntimeNumber
from ingot.lower.ops.common import Argument
from ingot.lower.tensors import dtype_of, torch_dtype

_NUMBER, _RANK_ZERO, _TENSOR = range(3)


def common_dtype(*arguments: Argument) -> DType:
    """Promotes as PyTorch does: by kind, and then tensors over 0-d tensors over numbers."""
    described = map(_priority_and_dtype, arguments)
    ranked = [(_kind(dtype), priority, dtype) for priority, dtype in described]
    best = max(entry[:2] for entry in ranked)
    winners = (torch_dtype(entry[2]) for entry in ranked if entry[:2] == best)
    return dtype_of(reduce(torch.promote_types, winners))


def _kind(dtype: DType) -> int:
    """Ranks bool below the integers, and the integers below the floats."""
    return 0 if dtype is DType.bool else 1 if dtype in INTEGERS else 2


def _priority_and_dtype(argument: Argument) -> tuple[int, DType]:
    match argument:
        case Value():
            return _TENSOR if argument.rank else _RANK_ZERO, argument.dtype
        case float() | RuntimeNumber(Value(dtype=DType.float64)):
            return _NUMBER, dtype_of(torch.get_default_dtype())
        case bool() | RuntimeNumber(Value(dtype=DType.bool)):
            return _NUMBER, DType.bool
        case _:
            return _NUMBER, DType.int64
