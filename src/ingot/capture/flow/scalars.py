"""Python's conversions and tests of numbers, in forms that keep a traced number symbolic.

What this module asks of a size counts as asked by the model; see `answers_about_sizes`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ingot import torch_compat
from ingot.torch_compat import Symbolic, facts

_KINDS: Mapping[Any, torch.dtype] = {
    (bool, torch.SymBool): torch.bool,
    (int, torch.SymInt): torch.int64,
    (float, torch.SymFloat): torch.float64,
}
_LARGEST = 2**63
_untyped: Any = torch


def dtype_of(value: Any) -> torch.dtype | None:
    """The dtype that holds a Python number; None for any other value."""
    if type(value) is int and not -_LARGEST <= value < _LARGEST:
        return None
    return next((dtype for kinds, dtype in _KINDS.items() if type(value) in kinds), None)


def number(value: Any) -> Any:
    """The element of a tensor; any other value as it is."""
    return value.item() if isinstance(value, Tensor) else value


def boxed(value: Any, dtype: torch.dtype) -> Tensor:
    """A number as a tensor whose value the tracer does not know."""
    tensor: Tensor = torch.ops.aten.scalar_tensor.default(value, dtype=dtype)
    return tensor


def check(truth: Tensor, message: str) -> None:
    """Fails the run unless a tensor is true. Unlike `require`, it teaches the trace nothing."""
    torch.ops.aten._assert_async(truth, message)


def condition(value: Any) -> Any:
    """Like `bool`, but gives a `SymBool` where the answer depends on sizes or on data."""
    if isinstance(value, Tensor):
        return (value if value.dtype is torch.bool else value != 0).item()
    if not isinstance(value, Symbolic):
        return bool(value)
    return value if isinstance(value, torch.SymBool) else value != 0


def decided(truth: Any, stages_sizes: Callable[[], bool]) -> Any:
    """A `bool` if the trace can rely on one answer; otherwise the `SymBool`."""
    if isinstance(truth, bool):
        return truth
    is_known = statically_known_true(truth) or statically_known_true(torch_compat.sym_not(truth))
    if not facts.is_from_data(truth):
        return bool(truth) if is_known or not stages_sizes() else truth
    # The tracer takes the sizes of inputs to be 2 or more, and cannot guard this one on that.
    return bool(truth) if is_known and not facts.has_input_sizes(truth) else truth


def is_natural(value: Any) -> bool:
    is_trusted = isinstance(value, int) or not facts.has_input_sizes(value)
    return bool(
        (is_trusted or torch_compat.expression(value).is_Symbol)
        and statically_known_true(value >= 0)
    )


def is_above(left: Any, right: Any) -> Any:
    return left > right


def surely_differ(left: Any, right: Any) -> bool:
    return bool(statically_known_true(left != right))


def is_inexact_or_tensor(value: Any) -> bool:
    return isinstance(value, Tensor | torch.SymFloat)


def require(truth: Any, message: str) -> None:
    """Fails the run unless a condition on sizes holds, and lets the trace rely on it."""
    if facts.is_from_data(truth) and not statically_known_true(truth):
        check(boxed(truth, torch.bool), message)  # The tracer's own check loses the message.
    rely_on(truth, message)


def rely_on(truth: Any, message: str) -> None:
    torch._check(truth, lambda: message)  # type: ignore[no-untyped-call,unused-ignore]


def as_int(value: Any) -> Any:
    value = number(value)
    if isinstance(value, torch.SymInt):  # The tracer would keep the truncation, and know less.
        return value
    return _untyped.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else math.trunc(value)


def as_float(value: Any) -> Any:
    value = number(value)
    return _untyped.sym_float(as_int(value) if isinstance(value, torch.SymBool) else value)


def _real(name: str) -> Callable[[Any], Any]:
    """A function of `math`, by way of a tensor. Sizes keep the tracer's symbolic form, if any."""

    def apply(value: Any) -> Any:
        if name in torch_compat.SYMBOLIC_MATH and not facts.is_from_data(value := number(value)):
            return torch_compat.SYMBOLIC_MATH[name](as_float(value))
        result = getattr(torch, name)(given := boxed(number(value), torch.float64))
        if result.is_floating_point():
            check(result.isfinite() | ~given.isfinite(), f"math.{name} fails on this number")
        return result.item()

    return apply


def _of_two(function: Callable[..., Tensor], name: str) -> Callable[[Any, Any], Any]:
    def apply(*values: Any) -> Any:
        left, right = (boxed(number(x), torch.float64) for x in values)
        result, are_finite = function(left, right), left.isfinite() & right.isfinite()
        check(result.isfinite() | ~are_finite, f"math.{name} fails on these numbers")
        return result.item()

    return apply


ON_TWO_NUMBERS: Mapping[Any, Callable[[Any, Any], Any]] = {
    **{
        getattr(math, name): _of_two(getattr(torch, name), name)
        for name in ("atan2", "hypot", "copysign", "pow", "fmod")
    },
    math.log: _of_two(lambda x, base: x.log() / base.where(base > 0, 1).log(), "log"),
}
_FUNCTIONS = ("exp", "expm1", "log", "log10", "log1p", "erf", "isnan", "isinf", "isfinite")
ON_NUMBERS: Mapping[Any, Callable[[Any], Any]] = {
    int: as_int,
    float: as_float,
    math.floor: lambda value: math.floor(number(value)),
    math.ceil: lambda value: math.ceil(number(value)),
    math.trunc: as_int,
    math.fabs: lambda value: abs(as_float(value)),
    **{getattr(math, name): _real(name) for name in (*torch_compat.SYMBOLIC_MATH, *_FUNCTIONS)},
}
"""For each function of one number, its form for a tensor or a symbolic number."""
