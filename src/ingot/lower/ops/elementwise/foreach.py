"""The `_foreach_*` operators, which apply an ordinary one to each item of their lists."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.lower.lowering import OpOverload
from ingot.lower.ops.rule_helpers import aten, in_float32
from ingot.lower.policy.registry import Category

RULES = Category("other")

_SAME_NAME = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 max mm mul neg pow reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc
"""


def _adding(whole: Callable[..., Tensor], part: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`addcmul` or `addcdiv`, whose factor may here be a tensor."""

    @in_float32
    def add(base: Tensor, left: Tensor, right: Tensor, factor: Any) -> Tensor:
        if not isinstance(factor, Tensor):
            return whole(base, left, right, value=factor)
        dtype = torch.promote_types(base.dtype, torch.result_type(left, right))
        return base + part(left.to(dtype) * factor.to(dtype), right)

    return add


def _norm(source: Tensor, order: float, dtype: torch.dtype | None) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(source, order, dtype=dtype)
    return norm


@in_float32
def _sum_of_powers(source: Tensor, order: float, dtype: torch.dtype | None) -> Tensor:
    total = source.to(torch.promote_types(source.dtype, dtype or source.dtype)).abs().pow(order)
    return total.sum().to(dtype.to_real() if dtype else total.dtype)


_PER_ITEM: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "addcdiv": _adding(torch.addcdiv, torch.div),
    "addcmul": _adding(torch.addcmul, torch.mul),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "powsum": _sum_of_powers,
    "zero": torch.zeros_like,
}


def _over_items(operator: OpOverload, function: Callable[..., Tensor]) -> Callable[..., Any]:
    # A tensor called `scalars` has a number for each item. Any other is shared by all.
    parameters = torch_compat.parameters(operator)
    listed = {at for at, x in enumerate(parameters) if "List" in x.type or x.name == "scalars"}

    def rule(*arguments: Any, **keywords: Any) -> list[Tensor]:
        rows = (
            [x[item] if at in listed else x for at, x in enumerate(arguments)]
            for item in range(len(arguments[min(listed)]))
        )
        return [function(*row, **keywords) for row in rows]

    return rule


for _name, _function in _PER_ITEM.items():
    for _operator in torch_compat.overloads("aten", f"_foreach_{_name}"):
        if torch_compat.is_functional(_operator):
            RULES.rule(_operator)(_over_items(_operator, _function))
