"""What a schema means in C: the kind of each argument, and the parameters that it becomes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ingot import torch_compat
from ingot.errors import IngotError, InputError
from ingot.ir.dtypes import DType
from ingot.lower.tensors import dtype_of

_NUMBERS = {
    "Int": ("int64_t", DType.int64),
    "SymInt": ("int64_t", DType.int64),
    "Float": ("double", DType.float64),
    "Number": ("double", DType.float64),
    "Bool": ("bool", DType.bool),
    "ScalarType": ("int32_t", DType.int32),
}
_TYPE = re.compile(r"(Optional\[)?(List\[)?([\w.]+)\]*")


@dataclass(frozen=True)
class Slot:
    """An argument or a result."""

    name: str
    kind: str
    """'Tensor', 'String', 'Object', or a key of `_NUMBERS`."""
    is_list: bool = False
    is_optional: bool = False
    is_written: bool = False
    python_class: Any = None
    """For an 'Object', its custom class."""

    @property
    def dtype(self) -> DType:
        return _NUMBERS[self.kind][1]

    @property
    def is_constant(self) -> bool:
        return self.kind == "Object" and self.python_class._kind.is_constant

    def c_parameters(self, argument: str) -> Iterator[tuple[str, str]]:
        """Yields each C parameter's type, and how to read it from the `ig_argument` `argument`."""
        items, const = f"{argument}.items", "" if self.is_written else "const "
        if self.kind == "Object":
            kind = f"{'const ' * self.is_constant}struct {self.python_class._kind.struct} *"
            yield kind, f"{items} ? *({kind}*){items} : NULL"
            return
        element = {"Tensor": "ingot_tensor", "String": "char"}.get(self.kind)
        if element or self.is_list or self.is_optional or self.is_written:
            yield f"{const}{element or _NUMBERS[self.kind][0]} *", items
        else:
            yield _NUMBERS[self.kind][0], f"*({_NUMBERS[self.kind][0]} *){items}"
        if self.is_list:
            yield "int64_t", f"{argument}.count"


@dataclass(frozen=True)
class CSignature:
    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]

    @staticmethod
    def of(schema: Any, classes: Mapping[str, Any]) -> "CSignature":
        """Converts a schema. `classes` has the class of each argument that is an object."""
        arguments = tuple(_slot(x, classes, is_result=False) for x in schema.arguments)
        results = tuple(_slot(x, classes, is_result=True) for x in schema.returns)
        signature = CSignature(arguments, results)
        if any(x.alias_info for x in schema.returns):
            raise IngotError("a result may not share memory with an argument; return a new tensor")
        if signature.mutates and any(x.kind == "Object" for x in arguments):
            raise IngotError("PyTorch cannot order a call on an object that writes to a tensor")
        return signature

    @property
    def mutates(self) -> bool:
        return any(slot.is_written for slot in self.arguments)

    @property
    def is_ordered(self) -> bool:
        """Whether calls have a hidden effect: they may change an object, or produce nothing."""
        on_object = any(slot.kind == "Object" and not slot.is_constant for slot in self.arguments)
        return on_object or not (self.results or self.mutates)

    def check_objects(self, operator: str, values: Sequence[Any]) -> None:
        """Checks each object's class. PyTorch does not, and C would misread another struct."""
        for slot, value in zip(self.arguments, values, strict=True):
            if slot.kind == "Object" and not (value is None and slot.is_optional):
                given = torch_compat.real_object(value)
                if not issubclass(type(given), slot.python_class):
                    wanted, kind = slot.python_class.__name__, type(given).__name__
                    raise InputError(f"{operator} takes '{slot.name}' as a {wanted}, not a {kind}")

    def tensors(self, values: Sequence[Any]) -> Iterator[tuple[Slot, Any]]:
        for slot, value in zip(self.arguments, values, strict=True):
            if slot.kind == "Tensor" and value is not None:
                yield from ((slot, each) for each in (value if slot.is_list else [value]))


def written_arguments(schema: Any) -> list[str]:
    return [x.name for x in schema.arguments if _is_written(x)]


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)


def _slot(argument: Any, classes: Mapping[str, Any], is_result: bool) -> Slot:
    parts = _TYPE.fullmatch(torch_compat.type_name(argument.real_type))
    is_optional, is_list, kind = parts.groups() if parts else (None, None, "")
    owner = classes.get(argument.name)
    if is_result:
        if is_optional or is_list or kind not in ("Tensor", "Int", "SymInt"):
            raise IngotError(
                f"C cannot return {argument.real_type}; return tensors, or an int. "
                "A tensor of rank 0 can hold any other number"
            )
        return Slot(argument.name, kind, is_written=True)
    is_single = kind == "String" or bool(owner)
    if not (kind in (*_NUMBERS, "Tensor") or (is_single and not is_list)):
        raise IngotError(
            f"C cannot take '{argument.name}', of type {argument.real_type}; use tensors, numbers, "
            "lists of those, strings, or objects of this library's classes"
        )
    kind = "Object" if owner else kind
    return Slot(argument.name, kind, bool(is_list), bool(is_optional), _is_written(argument), owner)


class AcceptedDtypes:
    """The dtypes that the C code handles, by tensor name. It would misread any others."""

    def __init__(
        self, given: Any, signature: CSignature, default: Sequence[torch.dtype] = (torch.float32,)
    ) -> None:
        names = [slot.name for slot in signature.arguments if slot.kind == "Tensor"]
        by_name = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
        if unknown := [name for name in by_name if name not in names]:
            raise IngotError(f"dtypes names {unknown[0]!r}, but the tensors are {names}")
        self._dtypes = {name: _dtypes(by_name.get(name) or default) for name in names}

    def of(self, slot: Slot) -> frozenset[DType]:
        return frozenset(map(dtype_of, self._dtypes[slot.name]))

    def check(self, operator: str, slot: Slot, dtype: torch.dtype) -> None:
        if dtype not in (accepted := self._dtypes[slot.name]):
            wanted = " or ".join(map(str, accepted))
            raise InputError(
                f"{operator} takes '{slot.name}' as {wanted}, not {dtype}; "
                "convert it, or if the C handles it, add it to `dtypes`"
            )


def _dtypes(given: Any) -> tuple[torch.dtype, ...]:
    listed = tuple(given) if isinstance(given, list | tuple) else (given,)
    known = {getattr(torch, dtype.name) for dtype in DType}
    if not all(isinstance(x, torch.dtype) and x in known for x in listed):
        raise IngotError(f"dtypes holds {given!r}; give real dtypes of PyTorch's, or lists of them")
    return listed
