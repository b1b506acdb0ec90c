"""PyTorch's type promotion, for operators whose result does not show the common dtype."""

from functools import reduce

import torch

from ingot.ir.dtypes import INTEGERS, DType
from ingot.ir.graph import Value
from ingot.lower.lowering import RuntimeNumber
from ingot.lower.ops.common import Argument
from ingot.lower.tensors import torch_dtype

_NUMBER, _RANK_ZERO, _TENSOR = range(3)


def common_dtype(*arguments: Argument) -> DType:
    """The highest kind wins. Within it tensors outrank those of rank 0, which outrank numbers."""
    ranked = [(_kind(dtype), weight, dtype) for weight, dtype in map(_described, arguments)]
    best = max(entry[:2] for entry in ranked)
    winners = (torch_dtype(entry[2]) for entry in ranked if entry[:2] == best)
    return _from_torch(reduce(torch.promote_types, winners))


def _kind(dtype: DType) -> int:
    return 0 if dtype is DType.bool else 1 if dtype in INTEGERS else 2


def _described(argument: Argument) -> tuple[int, DType]:
    match argument:
        case Value():
            return _TENSOR if argument.rank else _RANK_ZERO, argument.dtype
        case float() | RuntimeNumber(Value(dtype=DType.float64)):
            return _NUMBER, _from_torch(torch.get_default_dtype())
        case bool() | RuntimeNumber(Value(dtype=DType.bool)):
            return _NUMBER, DType.bool
        case _:
            return _NUMBER, DType.int64


def _from_torch(dtype: torch.dtype) -> DType:
    """`dtype_of` names every dtype, so a runtime would be taken to need them all."""
    return DType[str(dtype).removeprefix("torch.")]
