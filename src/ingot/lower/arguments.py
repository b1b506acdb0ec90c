"""Puts the arguments of a call into the form that its operator's schema gives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ingot import torch_compat
from ingot.ir.sizes import Expr
from ingot.lower.lowering import DeclinedError, EarlyOrLate, Lowering, OpOverload, RuntimeNumber
from ingot.lower.tensors import dtype_of
from ingot.torch_compat import SchemaParameter

# A schema spells defaults of these types as numbers.
_ENUMERATIONS: Mapping[str, Mapping[int, object]] = {
    "ScalarType": {4: torch.int64},
    "MemoryFormat": {0: torch.contiguous_format},
    "Layout": {0: torch.strided},
}


@dataclass(frozen=True)
class BoundCall:
    """All the arguments of an operator, in its schema's order, with tuples for lists."""

    operator: OpOverload
    arguments: tuple[Any, ...]

    @staticmethod
    def bind(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "BoundCall":
        parameters = torch_compat.parameters(operator)
        rest = (kwargs.get(p.name, p.default) for p in parameters[len(args) :])
        return BoundCall(operator, tuple(map(_normalized, parameters, (*args, *rest))))

    def map(self, change: Callable[[Any], Any]) -> "BoundCall":
        return BoundCall(self.operator, map_leaves(change, self.arguments))

    def apply(self, function: Callable[..., Any], *leading: Any) -> Any:
        pairs = list(zip(torch_compat.parameters(self.operator), self.arguments, strict=True))
        positional = (argument for parameter, argument in pairs if not parameter.keyword_only)
        keywords = {p.name: argument for p, argument in pairs if p.keyword_only}
        return function(*leading, *positional, **keywords)

    def for_lowering(self, lowering: Lowering) -> "BoundCall":
        parameters = torch_compat.parameters(self.operator)
        for parameter, argument in zip(parameters, self.arguments, strict=True):
            takes_numbers = "Tensor" in parameter.type or "Number" in parameter.type
            takes_numbers |= isinstance(lowering, EarlyOrLate) and "SymInt" in parameter.type
            for leaf in leaves(argument):
                sized = isinstance(leaf, Expr) and "SymInt" not in parameter.type
                if not takes_numbers and (sized or isinstance(leaf, RuntimeNumber)):
                    raise DeclinedError(
                        f"its argument '{parameter.name}' is known only at run time; "
                        "make it a constant, or use an operator that takes it as a tensor"
                    )
        return self.map(lambda x: dtype_of(x.to_real()) if isinstance(x, torch.dtype) else x)


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return tuple(map_leaves(change, item) for item in tree)
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


def _normalized(parameter: SchemaParameter, argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(argument)
    if argument is None:
        return None
    if "List[" in parameter.type:
        return (argument,) * (parameter.length or 1)
    if type(argument) is int:
        plain = parameter.type.removeprefix("Optional[").removesuffix("]")
        if plain in ("Float", "Bool"):
            return float(argument) if plain == "Float" else bool(argument)
        return _ENUMERATIONS.get(plain, {}).get(argument, argument)
    return argument
