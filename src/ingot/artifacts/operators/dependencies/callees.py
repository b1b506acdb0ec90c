"""The operators that a rule written in Python can call, read from its code."""

import functools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType

import torch

from ingot import torch_compat
from ingot.artifacts.operators.dependencies.mentions import Reader, functions_of
from ingot.lower.lowering import OpOverload
from ingot.lower.policy.forms import functional_forms

_SPECIAL_METHODS = {
    **{f"__{name}__": name for name in "add mul neg abs pow matmul round eq ne".split()},  # noqa: SIM905
    **{f"__{name}__": "lt le gt ge" for name in ("lt", "le", "gt", "ge")},
    **{f"__{name}__": f"bitwise_{name}" for name in ("and", "or", "xor")},
    "__sub__": "sub rsub",
    "__truediv__": "div reciprocal mul",
    "__floordiv__": "floor_divide",
    "__mod__": "remainder",
    "__invert__": "bitwise_not",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "__getitem__": "index select slice",
    "__setitem__": "index_put copy fill",
}
_CASTS = {
    **{"byte": torch.uint8, "char": torch.int8, "short": torch.int16, "int": torch.int32},
    **{"half": torch.float16, "bfloat16": torch.bfloat16, "double": torch.float64},
    "cdouble": torch.float64,
}
_NATIVE = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_WITHOUT_OPERATORS = frozenset({*sys.stdlib_module_names, "numpy", "sympy", "typing_extensions"})


@dataclass(frozen=True)
class Callees:
    operators: frozenset[OpOverload] = frozenset()
    dtypes: frozenset[torch.dtype] = frozenset()
    """Those that it names, or that its tensors were seen to have."""

    def __or__(self, other: "Callees") -> "Callees":
        return Callees(self.operators | other.operators, self.dtypes | other.dtypes)


def mentioned(reader: Reader, function: object) -> Callees | None:
    """None if some of its code cannot be read. A name stands for all overloads that have it."""
    found = reader.reachable([function], _calls_operators, _tensor_methods)
    if not found.is_complete:
        return None
    names, operators = set(found.attributes), set[OpOverload]()
    for item in found.objects:
        if isinstance(item, _NATIVE) and _is_pytorchs(item):
            names.add(item.__name__)
        elif isinstance(item, str) and any(x is getattr for x in found.objects):
            names.add(item)
        elif name := torch_compat.operator_name(item):
            operators.update(_overloads(name))
    for name in names:
        for packet in _SPECIAL_METHODS.get(name, name).split():
            operators.update(_overloads(f"aten.{packet}"))
    dtypes = {x for x in found.objects if isinstance(x, torch.dtype)}
    dtypes |= {_CASTS[name] for name in names & _CASTS.keys()}
    return Callees(frozenset(operators), frozenset(dtypes))


@functools.lru_cache(maxsize=1 << 12)
def _overloads(name: str) -> Iterable[OpOverload]:
    namespace, packet, *overload = name.split(".")
    every = filter(torch_compat.is_dispatched, torch_compat.overloads(namespace, packet))
    chosen = (x for x in every if str(x) == name or not overload)
    return {form for x in chosen for form in functional_forms(x)}


def _is_pytorchs(native: object) -> bool:
    owner = getattr(native, "__objclass__", native)
    return (getattr(owner, "__module__", None) or "").partition(".")[0] == "torch"


def _calls_operators(module: str) -> bool:
    match module.partition(".")[0]:
        case "torch":
            return torch_compat.holds_formulas(module)
        case "ingot":
            return module.startswith(("ingot.lower.ops.", "ingot.lower.complex_rules"))
        case package:
            return package not in _WITHOUT_OPERATORS


def _tensor_methods(name: str) -> Iterator[object]:
    if not name.startswith("__"):
        yield from functions_of(torch.Tensor, name)
