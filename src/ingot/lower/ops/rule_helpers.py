"""Helpers that rules share. Sizes may be symbolic, so nothing here branches on one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ingot.lower.lowering import OpOverload

aten = torch.ops.aten

_Function = TypeVar("_Function", bound=Callable[..., Any])
_HALVES = (torch.float16, torch.bfloat16)

sym_max = cast(Callable[[int, int], int], torch.sym_max)
sym_min = cast(Callable[[int, int], int], torch.sym_min)
sym_int: Callable[[float], int] = torch.sym_int


def in_float32(rule: _Function) -> _Function:
    """Computes a call whose first argument is a 16-bit float in float32, and rounds once."""

    @functools.wraps(rule)
    def widened(first: Tensor, /, *arguments: Any, **keywords: Any) -> Any:
        if first.dtype not in _HALVES:
            return rule(first, *arguments, **keywords)

        def recast(x: Any, old: torch.dtype, new: torch.dtype) -> Any:
            if isinstance(x, tuple):
                return tuple(recast(item, old, new) for item in x)
            return x.to(new) if isinstance(x, Tensor) and x.dtype is old else x

        result = rule(*recast((first, *arguments), first.dtype, torch.float32), **keywords)
        return recast(result, torch.float32, first.dtype)

    return cast(_Function, widened)


def assert_all(claim: Tensor, message: str) -> None:
    """Fails a run in which any element of `claim` is false."""
    aten._assert_async.msg(claim.all(), message)


def assume(claim: bool, message: str) -> None:
    """Tells the tracer a fact about sizes. One about a size from data is checked by each run."""
    torch._check(claim, lambda: message)  # type: ignore[no-untyped-call,unused-ignore]


def scalar(value: float, dtype: torch.dtype = torch.int64) -> Tensor:
    """Makes a tensor of rank 0 from a number, which may be a dynamic size."""
    return torch.full((), value, dtype=dtype)


def move_last_axis(x: Tensor, dim: int) -> Tensor:
    """Adds trailing axes, so that the last axis of `x` becomes `dim`, which is negative."""
    return x[(..., *[None] * (-dim - 1))]


def index_axis(source: Tensor, places: Tensor, dim: int) -> Tensor:
    """Indexes `source` along `dim`, which is replaced by the axes of `places`."""
    result: Tensor = aten.index(source, [*[None] * (dim % source.ndim), places])
    return result


def reshape_copy(source: Tensor, *shape: int) -> Tensor:
    """Reshapes a copy. A plain reshape tests for a view, which would constrain dynamic sizes."""
    return source.clone(memory_format=torch.contiguous_format).view(shape)


def ceil_divide(numerator: int, divisor: int) -> int:
    return (numerator + divisor - 1) // divisor


def statically(claim: bool) -> bool:
    """Whether a comparison of sizes is statically true. A symbolic one is False, with no guard."""
    return claim is True


def accumulate(shares: Tensor, places: Tensor, dim: int, size: int) -> Tensor:
    """Sums `shares` at `places`. The axes of `places` end at `dim`, and become one of `size`."""
    split = shares.ndim + dim + 1
    before, after = shares.shape[: split - places.ndim], shares.shape[split:]
    indices = [*[None] * len(before), places]
    zeros = shares.new_zeros(*before, size, *after)
    total: Tensor = aten.index_put(zeros, indices, shares, True)
    return total


def backward_of(name: str) -> OpOverload:
    operator: OpOverload = getattr(aten, f"{name}_backward").default
    return operator
