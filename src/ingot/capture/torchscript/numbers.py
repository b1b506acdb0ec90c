"""Python versions of TorchScript's operators on numbers, lists and tensor properties.

TorchScript's own would fix each dynamic size at the example's value.
"""

import functools
import operator
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ingot.capture.flow import calls, scalars
from ingot.capture.flow.slots import DEAD
from ingot.errors import UnsupportedError
from ingot.lower.arguments import leaves


@dataclass
class SizeTensor:
    """An int64 scalar tensor, kept symbolic. `torch.jit.trace` computes sizes with such tensors."""

    value: Any

    def tensor(self) -> torch.Tensor:
        if isinstance(self.value, int):
            return torch.tensor(self.value)
        return torch.scalar_tensor(self.value, dtype=torch.int64)


_FIRST_DTYPES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool "
    "qint8 quint8 qint32 bfloat16"
)
ENUMERATIONS: Mapping[str, tuple[Any, ...]] = {
    "ScalarType": tuple(getattr(torch, name) for name in _FIRST_DTYPES.split()),
    "Layout": (torch.strided, torch.sparse_coo),
    "MemoryFormat": (
        torch.contiguous_format,
        torch.preserve_format,
        torch.channels_last,
        torch.channels_last_3d,
    ),
}
"""TorchScript represents each of these by its index."""


def _divide(left: Any, right: Any, mode: str | None = None) -> Any:
    """Integer division; None for true division, or where truncation and floor may differ."""
    return left // right if mode == "floor" or (mode and left >= 0 and right > 0) else None


def _variadic(choose: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def fold(first: Any, *rest: Any) -> Any:
        return functools.reduce(choose, (first, *rest) if rest else first)

    return fold


def _extreme(beats: Callable[..., Any], of_integers: Callable[..., Any], *pair: Any) -> Any:
    """If either is NaN, TorchScript gives the second."""
    if all(scalars.dtype_of(x) is torch.int64 for x in pair):
        return of_integers(*pair)
    if not any(map(calls.is_traced, pair)):
        return float(pair[0] if beats(*pair) else pair[1])
    left, right = (scalars.boxed(x, torch.float64) for x in pair)
    return torch.where(beats(left, right), left, right).item()


def _of_number(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: calls.symbolic_call(function, numbers, {})


ON_SIZE_TENSORS: Mapping[str, Callable[..., Any]] = {
    "add": lambda left, right, alpha: left + alpha * right,
    "sub": lambda left, right, alpha: left - alpha * right,
    "rsub": lambda left, right, alpha: right - alpha * left,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": _divide,
    "detach": operator.pos,
}

ON_NUMBERS: Mapping[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "floordiv", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "add_": operator.iadd,
    "div": operator.truediv,
    "remainder": operator.mod,
    "pow": lambda base, exponent: scalars.as_float(base) ** exponent,
    **{x.__name__: _of_number(x) for x in scalars.ON_NUMBERS if x not in (int, float)},
    "abs": abs,
    "round": lambda number: scalars.as_float(round(number)),
    "min": _variadic(functools.partial(_extreme, operator.lt, torch.sym_min)),
    "max": _variadic(functools.partial(_extreme, operator.gt, torch.sym_max)),
    "sum": sum,
    "divmod": lambda left, right: (left // right, left % right),
    "__lshift__": operator.lshift,
    "__rshift__": operator.rshift,
    "__xor__": operator.xor,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__not__": torch.sym_not,
    "__contains__": operator.contains,
    "__range_length": lambda *ends: calls.sequence_of_range(*ends).count,
    "__derive_index": lambda index, start, step: start + index * step,
}
"""For calls in which no argument is a tensor."""


def _as_number(value: Any) -> Any:
    if isinstance(value, SizeTensor):
        return value.value
    return value.item() if isinstance(value, torch.Tensor) else value


def _as_tensor(number: Any) -> Any:
    dtype = scalars.dtype_of(number)
    return SizeTensor(number) if dtype is torch.int64 else torch.scalar_tensor(number, dtype=dtype)


def _method(name: str) -> Callable[..., Any]:
    return lambda items, *arguments: getattr(items, name)(*arguments)


class _Message(str):
    """A text with a gap, or with a number that TorchScript may print in another way."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError("it computes with a text that it has formatted a number into")

    __eq__ = __ne__ = __hash__ = __len__ = __contains__ = __getitem__ = _refuse

    def __add__(self, other: str) -> "_Message":
        return _Message(f"{self}{other}")

    def __radd__(self, other: str) -> "_Message":
        return _Message(f"{other}{self}")


def _format(text: str, *values: Any) -> str:
    """It is meant for messages, so it leaves out what it would have to fix."""
    for value in values:
        is_known = not any(map(calls.is_traced, leaves(value)))
        text = text.replace("{}", str(value) if is_known else "?", 1)
    return text if all(type(x) in (int, str) for x in values) else _Message(text)


ON_ANYTHING: Mapping[str, Callable[..., Any]] = {
    "Int": lambda x: scalars.as_int(_as_number(x)),
    "IntImplicit": lambda x: scalars.as_int(_as_number(x)),
    "Float": lambda x: scalars.as_float(_as_number(x)),
    "FloatImplicit": lambda x: scalars.as_float(_as_number(x)),
    "ScalarImplicit": _as_number,
    "Bool": lambda x: scalars.condition(x.value if isinstance(x, SizeTensor) else x),
    "NumToTensor": _as_tensor,
    "ListConstruct": lambda *items: list(items),
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "ListUnpack": lambda items: items[0] if len(items) == 1 else items,
    "TupleUnpack": lambda items: items[0] if len(items) == 1 else items,
    "TupleIndex": operator.getitem,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "unchecked_cast": lambda x: x,
    "Uninitialized": lambda: DEAD,
    "CreateObject": types.SimpleNamespace,
    "len": lambda x: calls.symbolic_call(len, (x,), {}),
    "list": lambda x: calls.symbolic_call(list, (x,), {}),
    "dict": dict,
    **{name: _method(name) for name in ("append", "extend", "insert", "reverse", "pop", "clear")},
    "format": _format,
    "warn": lambda *_: None,
    "Print": lambda *_: None,
}

ON_CONTAINERS: Mapping[str, Callable[..., Any]] = {
    **{x: _method(x) for x in ("remove", "copy", "index", "count", "get", "update", "setdefault")},
    **{x: lambda table, x=x: list(getattr(table, x)()) for x in ("keys", "values", "items")},
    "sort": lambda items, reverse: items.sort(reverse=reverse),
    "Delete": operator.delitem,
}
"""For calls on a list or a dict."""

PROPERTIES: Mapping[str, Callable[..., Any]] = {
    "size": lambda x, *axis: x.shape[axis[0]] if axis else list(x.shape),
    "shape": lambda x: list(x.shape),
    "dim": lambda x: x.ndim,
    "numel": lambda x: x.numel(),
    "device": lambda x: x.device,
    "dtype": lambda x: ENUMERATIONS["ScalarType"].index(x.dtype),
    "data": lambda x: x.detach(),
    "is_contiguous": lambda x: x.is_contiguous(),
}
"""For calls on a tensor."""
