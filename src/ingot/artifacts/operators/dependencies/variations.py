"""Changes an invented call in the ways that an operator's definition may branch on."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ingot import torch_compat
from ingot.lower.arguments import BoundCall
from ingot.tools.coverage.samples import Operand, of_type
from ingot.torch_compat import SchemaParameter

_DTYPES = (torch.int64, torch.bfloat16, torch.complex64)
_ORDERS = (0, 1, 2, -2, 3, 0.5, 1.5, math.inf)


def variations(call: BoundCall) -> Iterator[BoundCall]:
    """Calls that differ from it in one argument, or in their dtype. They need not be valid."""
    operator, arguments = call.operator, call.arguments
    for dtype in _DTYPES:
        yield call.map(functools.partial(_recast, dtype))
    for at, parameter in enumerate(torch_compat.parameters(operator)):
        for other in _others(call, parameter, arguments[at]):
            yield BoundCall.bind(operator, (*arguments[:at], other, *arguments[at + 1 :]), {})


def _recast(dtype: torch.dtype, leaf: object) -> object:
    if isinstance(leaf, Operand) and leaf.dtype is torch.float32:
        return Operand(leaf.shape, dtype)
    return leaf


def _others(call: BoundCall, parameter: SchemaParameter, old: Any) -> Sequence[Any]:
    is_optional = parameter.type.startswith("Optional[")
    kind = parameter.type[len("Optional[") : -1] if is_optional else parameter.type
    absent = [None] * is_optional
    match kind:
        case "Bool":
            return [not old]
        case "Float" | "Number":
            is_order = parameter.name in ("p", "ord", "exponent")
            return [*absent, *(_ORDERS if is_order else (0, 0.5, 1))]
        case "Int" | "SymInt":
            return [*absent, 1, 2, 0, -1]
        case "ScalarType" | "DeviceObj" | "Layout" | "MemoryFormat":
            return []
        case "String":
            return of_type(call.operator, parameter, kind, 2)
    ranks = [len(x.shape) for x in call.arguments if isinstance(x, Operand)]
    return [*absent, *of_type(call.operator, parameter, kind, ranks[0] if ranks else 2)[:5]]
