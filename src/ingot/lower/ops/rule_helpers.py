"""Small tools that rules share. Sizes may be symbolic, so nothing here branches on one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_HALVES = (torch.float16, torch.bfloat16)

larger = cast(Callable[[int, int], int], torch.sym_max)
smaller = cast(Callable[[int, int], int], torch.sym_min)
truncated: Callable[[float], int] = torch.sym_int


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


def check(claim: Tensor, message: str) -> None:
    """Fails a run in which any element of `claim` is false."""
    torch.ops.aten._assert_async.msg(claim.all(), message)


def number(value: float, dtype: torch.dtype = torch.int64) -> Tensor:
    """A number, which may be a dynamic size, as a tensor of rank 0."""
    return torch.full((), value, dtype=dtype)


def laid_along(x: Tensor, dim: int) -> Tensor:
    """Adds trailing axes, so that the last axis of `x` becomes `dim`, which is negative."""
    return x[(..., *[None] * (-dim - 1))]


def picked(source: Tensor, places: Tensor, dim: int) -> Tensor:
    """Replaces the axis `dim` by those of `places`."""
    result: Tensor = torch.ops.aten.index(source, [*[None] * (dim % source.ndim), places])
    return result


def reshaped(source: Tensor, *shape: int) -> Tensor:
    """A plain reshape asks whether a view will do, which would put conditions on dynamic sizes."""
    return source.clone(memory_format=torch.contiguous_format).view(shape)


def ceil_divide(numerator: int, divisor: int) -> int:
    return (numerator + divisor - 1) // divisor


def surely(claim: bool) -> bool:
    """Whether a claim about sizes holds at compile time. About dynamic ones it is not decided."""
    return claim is True


def per_axis(values: list[int], count: int) -> list[int]:
    """A stride, padding or the like, of which one may stand for all."""
    return list(values) * count if len(values) == 1 else list(values)
