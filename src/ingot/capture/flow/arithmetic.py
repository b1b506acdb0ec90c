"""Python's arithmetic on numbers from data, with Python's meaning.

The tracer computes with SymPy, for which `x == x` always holds and nothing overflows. So floats go
through tensors here, and what would raise in Python, or need more than 64 bits, is checked.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow import scalars
from ingot.torch_compat import facts

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_DIVISIONS = ("truediv", "floordiv", "mod")
_REFLECTED = ("add", "sub", "mul", "pow", "xor", *_DIVISIONS)


def _real(number: Any) -> Tensor:
    return scalars.boxed(number, torch.float64)


def _whole(number: Any) -> Tensor:
    return scalars.boxed(number, torch.int64)


def _require_64_bits(estimate: Tensor) -> None:
    scalars.check(estimate.abs() < 2.0**63, "an integer needs more than 64 bits")


def _binary(name: str, left: Any, right: Any) -> Any:
    """`NotImplemented` where the tracer's own arithmetic is right."""
    dtypes, apply = {scalars.dtype_of(left), scalars.dtype_of(right)}, getattr(operator, name)
    if None in dtypes or not (facts.is_from_data(left) or facts.is_from_data(right)):
        return NotImplemented
    if torch.float64 in dtypes or name == "truediv":
        if name in _DIVISIONS and (isinstance(right, torch_compat.Symbolic) or right == 0):
            scalars.check(_real(right) != 0, "ZeroDivisionError: division by zero")
        return apply(_real(left), _real(right)).item()
    if name == "mul" and not any(type(x) is int and abs(x) < 2 for x in (left, right)):
        _require_64_bits(_real(left) * _real(right))
    if name == "pow" and isinstance(right, torch.SymInt):
        scalars.check(_whole(right) >= 0, "an integer has a negative power; make it a float")
        _require_64_bits(_real(left) ** _real(right))
    elif name != "xor":
        return NotImplemented
    return apply(_whole(left), _whole(right)).item()


def _round(number: Any, digits: int | None = None) -> Any:
    if digits is not None or not (
        isinstance(number, torch.SymFloat) and facts.is_from_data(number)
    ):
        return NotImplemented
    return _real(number).round().long().item()


def _reflected(name: str, right: Any, left: Any) -> Any:
    return _binary(name, left, right)


def _if_sympy_errs(name: str, left: Any, right: Any) -> Any:
    """For a trace without staging: only what SymPy would fold, or cannot hold."""
    if {scalars.dtype_of(left), scalars.dtype_of(right)} - {torch.int64} != {torch.float64}:
        return NotImplemented
    is_infinite = any(type(x) is float and not math.isfinite(x) for x in (left, right))
    if is_infinite or (torch_compat.expression(left) - torch_compat.expression(right)).is_number:
        return _binary(name, left, right)
    return NotImplemented


def _reflected_if_sympy_errs(name: str, right: Any, left: Any) -> Any:
    return _if_sympy_errs(name, left, right)


CORRECTIONS: dict[str, Callable[..., Any]] = {
    **{f"__{x}__": functools.partial(_if_sympy_errs, x) for x in (*_COMPARISONS, *_REFLECTED)},
    **{f"__r{x}__": functools.partial(_reflected_if_sympy_errs, x) for x in _REFLECTED},
}
METHODS: dict[str, Callable[..., Any]] = {
    **{f"__{x}__": functools.partial(_binary, x) for x in (*_COMPARISONS, *_REFLECTED)},
    **{f"__r{x}__": functools.partial(_reflected, x) for x in _REFLECTED},
    "__round__": _round,
    "__invert__": lambda number: -1 - number,
    "__divmod__": lambda left, right: (left // right, left % right),
}
"""What takes the place of each method of a symbolic number."""
