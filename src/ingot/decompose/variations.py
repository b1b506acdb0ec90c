"""Changes an invented call in the ways that an operator's definition may branch on."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ingot.decompose.samples import Operand, of_type
from ingot.frontend import torch_private
from ingot.frontend.arguments import Call
from ingot.frontend.torch_private import Parameter

_ORDERS = (0, 1, 2, -2, 3, 0.5, 1.5, math.inf)


def variations(call: Call) -> Iterator[Call]:
    """The calls that differ from it in one argument. They need not be valid."""
    operator, arguments = call.operator, call.arguments
    for at, parameter in enumerate(torch_private.parameters(operator)):
        for other in _others(call, parameter, arguments[at]):
            yield Call.bind(operator, (*arguments[:at], other, *arguments[at + 1 :]), {})


def _others(call: Call, parameter: Parameter, old: Any) -> Sequence[Any]:
    kind = parameter.type.removeprefix("Optional[").removesuffix(
        "]" * ("Optional" in parameter.type[:8])
    )
    absent = [None] * (kind != parameter.type)
    match kind:
        case "Bool":
            return [not old]
        case "Float" | "Number":
            return [
                *absent,
                *(_ORDERS if parameter.name in ("p", "ord", "exponent") else (0, 0.5, 1)),
            ]
        case "Int" | "SymInt":
            return [*absent, 1, 2, 0, -1]
        case "ScalarType" | "DeviceObj" | "Layout" | "MemoryFormat":
            return []
        case "String":
            return of_type(call.operator, parameter, kind, 2)
    ranks = [len(x.shape) for x in call.arguments if isinstance(x, Operand)]
    return [*absent, *of_type(call.operator, parameter, kind, ranks[0] if ranks else 2)[:5]]
