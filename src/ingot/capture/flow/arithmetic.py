"""Python's arithmetic on numbers from data, with Python's meaning.

The tracer computes with SymPy, for which `x == x` always holds. So floats go through tensors here,
and what would raise in Python is checked.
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
from ingot.lower.symbolic import rounds_to_size
from ingot.torch_compat import facts

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_DIVISIONS = ("truediv", "floordiv", "mod")
_REFLECTED = ("add", "sub", "mul", "pow", "xor", *_DIVISIONS)


def _real(number: Any) -> Tensor:
    return scalars.boxed(number, torch.float64)


def _whole(number: Any) -> Tensor:
    return scalars.boxed(number, torch.int64)


def _binary(name: str, left: Any, right: Any) -> Any:
    """`NotImplemented` where the tracer's own arithmetic is right."""
    dtypes, apply = {scalars.dtype_of(left), scalars.dtype_of(right)}, getattr(operator, name)
    if None in dtypes or not (facts.is_from_data(left) or facts.is_from_data(right)):
        return NotImplemented
    if torch.float64 in dtypes or name == "truediv":
        if name in _DIVISIONS and (isinstance(right, torch_compat.Symbolic) or right == 0):
            scalars.check(_real(right) != 0, "ZeroDivisionError: division by zero")
        return apply(_real(left), _real(right)).item()
    if name == "pow" and isinstance(right, torch.SymInt):
        scalars.check(_whole(right) >= 0, "an integer has a negative power; make it a float")
        estimate = _real(left) ** _real(right)
        scalars.check(estimate.abs() < 2.0**63, "an integer needs more than 64 bits")
    elif name != "xor":
        return NotImplemented
    return apply(_whole(left), _whole(right)).item()


def _rounded(name: str, number: Any, digits: int | None = None) -> Any:
    """Gives the integer a symbol of its own, so that it can be a size.

    That includes a float from sizes, as in `round(height * 640 / width)`, if no formula is exact.
    """
    if digits is not None or not isinstance(number, torch.SymFloat):
        return NotImplemented
    if not facts.is_from_data(number) and rounds_to_size(name, torch_compat.expression(number)):
        return NotImplemented
    whole = getattr(_real(number), name)()
    scalars.check(whole.abs() < 2.0**63, "a float that becomes an integer is NaN or too large")
    return whole.long().item()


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


_ROUNDINGS = {
    f"__{x}__": functools.partial(_rounded, x) for x in ("round", "trunc", "floor", "ceil")
}
CORRECTIONS: dict[str, Callable[..., Any]] = {
    **_ROUNDINGS,
    **{f"__{x}__": functools.partial(_if_sympy_errs, x) for x in (*_COMPARISONS, *_REFLECTED)},
    **{f"__r{x}__": functools.partial(_reflected_if_sympy_errs, x) for x in _REFLECTED},
}
METHODS: dict[str, Callable[..., Any]] = {
    **{f"__{x}__": functools.partial(_binary, x) for x in (*_COMPARISONS, *_REFLECTED)},
    **{f"__r{x}__": functools.partial(_reflected, x) for x in _REFLECTED},
    **_ROUNDINGS,
    "__invert__": lambda number: -1 - number,
    "__rdivmod__": lambda right, left: (left // right, left % right),
    "__divmod__": lambda left, right: (left // right, left % right),
}
"""What takes the place of each method of a symbolic number."""
