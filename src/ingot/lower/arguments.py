"""Normalizes the arguments of a call to the order and the types of its operator's schema."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ingot import torch_compat
from ingot.ir.sizes import Expr
from ingot.lower.lowering import DeclinedError, Lowering, OpOverload, RuntimeNumber, SizeOrRuntime
from ingot.lower.tensors import dtype_of
from ingot.torch_compat import SchemaParameter

# A schema gives the defaults of these types as integers.
_ENUMERATIONS: Mapping[str, Mapping[int, object]] = {
    "ScalarType": {4: torch.int64},
    "MemoryFormat": {0: torch.contiguous_format},
    "Layout": {0: torch.strided},
}


@dataclass(frozen=True)
class BoundCall:
    """An operator with all of its arguments, in the schema's order. Lists are held as tuples."""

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

    def with_lists(self) -> "BoundCall":
        """Turns tuples back into lists, which is what a rule expects."""
        listed = (list(x) if isinstance(x, tuple) else x for x in self.arguments)
        return BoundCall(self.operator, tuple(listed))

    @property
    def has_runtime_shape(self) -> bool:
        """Whether a list of sizes has a number from a tensor."""
        pairs = zip(torch_compat.parameters(self.operator), self.arguments, strict=True)
        lists = (x for name, x in pairs if "SymInt" in name.type and isinstance(x, list | tuple))
        return any(isinstance(size, RuntimeNumber) for shape in lists for size in shape)

    def for_lowering(self, lowering: Lowering) -> "BoundCall":
        """Converts dtypes, and declines a run-time number where the lowering needs a constant."""
        parameters = torch_compat.parameters(self.operator)
        for parameter, argument in zip(parameters, self.arguments, strict=True):
            takes_numbers = "Tensor" in parameter.type or "Number" in parameter.type
            takes_numbers |= isinstance(lowering, SizeOrRuntime) and "SymInt" in parameter.type
            for leaf in leaves(argument):
                is_misplaced_size = isinstance(leaf, Expr) and "SymInt" not in parameter.type
                if not takes_numbers and (is_misplaced_size or isinstance(leaf, RuntimeNumber)):
                    raise DeclinedError(
                        f"its argument '{parameter.name}' is known only at run time; "
                        "make it a constant, or use an operator that takes it as a tensor"
                    )
        return self.map(lambda x: dtype_of(x.to_real()) if isinstance(x, torch.dtype) else x)


def is_number(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch_compat.Symbolic | bool | int | float)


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
