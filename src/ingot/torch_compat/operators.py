"""Schemas, the dispatcher, and PyTorch's own decompositions."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._export.utils import (
    _get_decomp_for_cia,
)
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(frozen=True)
class SchemaParameter:
    """An argument in an operator's schema."""

    name: str
    type: str
    """As in `Optional[List[SymInt]]`. A Scalar is a `Number`."""
    default: Any
    keyword_only: bool
    length: int | None
    """The N of `int[N]`."""


@functools.cache
def parameters(operator: OpOverload) -> tuple[SchemaParameter, ...]:
    return tuple(
        SchemaParameter(a.name, type_name(a.real_type), a.default_value, a.kwarg_only, a.N)  # type: ignore[attr-defined]
        for a in operator._schema.arguments
    )


def type_name(type: Any) -> str:
    """PyTorch's own spelling does not tell `SymInt` from `int`."""
    inner = ", ".join(map(type_name, type.containedTypes()))
    name: str = type.kind().removesuffix("Type")
    return f"{name}[{inner}]" if inner else name


def mutates(operator: object) -> bool:
    return isinstance(operator, OpOverload) and operator._schema.is_mutable


def written_arguments(
    operator: object, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """What a call writes to. The schemas of norms do not say that they update their statistics."""
    if not isinstance(operator, OpOverload):
        return []
    arguments = operator._schema.arguments
    given = dict(zip((x.name for x in arguments), args, strict=False)) | dict(kwargs)
    trains = given.get("training") or given.get("use_input_stats")
    found = (
        given.get(x.name)
        for x in arguments
        if (x.alias_info and x.alias_info.is_write) or (trains and x.name.startswith("running_"))
    )
    listed = (each if isinstance(each, list | tuple) else [each] for each in found)
    return [x for each in listed for x in each if x is not None]


def returns_nothing(operator: OpOverload) -> bool:
    return not operator._schema.returns


def returns_tensors(operator: OpOverload) -> bool:
    return any("Tensor" in type_name(x.type) for x in operator._schema.returns)


def returns_view(operator: object) -> bool:
    """Whether the results share the storage of the first argument."""
    return isinstance(operator, OpOverload) and operator.is_view


def registered_decomposition(operator: OpOverload) -> Callable[..., Any] | None:
    return decomposition_table.get(operator)


def composite_kernel(operator: OpOverload) -> Callable[..., Any] | None:
    """The definition of an operator that PyTorch itself computes by calling others."""
    # `operator.decompose` would lead to whatever a table has put in its place.
    kernel = _get_decomp_for_cia(operator) if operator._can_decompose() else None
    is_native = kernel is not None and kernel is not operator.py_kernels.get(COMPOSITE)
    return _native_composite(operator) if is_native else kernel


@functools.cache
def _native_composite(operator: OpOverload) -> Callable[..., Any]:
    """The same function each time, so that its traces are found again."""
    return functools.partial(operator._op_dk, COMPOSITE)


def is_native(rule: object) -> bool:
    """Whether it is a `composite_kernel` in C++."""
    return isinstance(rule, functools.partial) and rule.args == (COMPOSITE,)


def holds_formulas(module: str) -> bool:
    """Whether a module of PyTorch's computes with tensors, and not just with their types."""
    packages = ("torch._refs", "torch._decomp.", "torch.nn.modules")
    return module.startswith(packages) or module in (
        "torch._tensor",
        "torch.functional",
        "torch.nn.functional",
    )


def schema(operator: OpOverload) -> str:
    return str(operator._schema)


def is_functional(operator: OpOverload) -> bool:
    """Whether a functional graph can hold it."""
    return not mutates(operator) and not takes_names(operator)


def takes_names(operator: OpOverload) -> bool:
    """Whether it is for tensors with named axes, which PyTorch 2.11 still has."""
    return "name" in operator._overloadname.lower()


def operator_name(operator: object) -> str | None:
    """The name of an overload, a packet or a custom operator. None for anything else."""
    operator = getattr(operator, "_opoverload", operator)
    return str(operator) if isinstance(operator, OpOverload | OpOverloadPacket) else None


def is_operator(item: object) -> bool:
    return issubclass(type(item), OpOverload | OpOverloadPacket)


def is_packet(item: object) -> bool:
    return isinstance(item, OpOverloadPacket)


def is_dispatched(operator: OpOverload) -> bool:
    """If not, only TorchScript's interpreter knows it."""
    return torch._C._dispatch_has_kernel(operator._name)


def has_schema(name: str) -> bool:
    """Whether PyTorch, or just TorchScript, has an overload such as `aten::add.int`."""
    packet, _, overload = name.partition(".")
    schemas = torch._C._jit_get_schemas_for_operator(packet)
    return any(x.overload_name == overload for x in schemas)


def dispatched_names() -> list[str]:
    """The overloads of every library that is loaded, as in `aten::add.Tensor`."""
    return list(torch._C._dispatch_get_all_op_names())


def overloads(namespace: str, name: str) -> list[OpOverload]:
    """Those of a packet, if there is one. Most that only TorchScript knows are left out."""
    is_word = (namespace + name).isascii() and namespace.isidentifier() and name.isidentifier()
    if not is_word or not torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}"):
        return []
    packet = getattr(getattr(torch.ops, namespace), name)
    every = [getattr(packet, overload) for overload in packet.overloads()]
    return [x for x in every if is_dispatched(x)] or every


def aten_operators() -> list[OpOverload]:
    names = sorted(x.removeprefix("aten::") for x in dispatched_names() if x.startswith("aten::"))
    parts = (name.partition(".") for name in names)
    return [getattr(getattr(aten, packet), overload or "default") for packet, _, overload in parts]


def as_aten(prim: Any) -> Callable[..., Any]:
    """What computes one of the `prims` with ATen operators."""
    function: Callable[..., Any] = prim.impl_aten
    return function


def intercepted(handle: Callable[[Any, Any, Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Within it, `handle(operator, args, kwargs)` takes the place of each call of an operator."""
    return _Interceptor(handle)


class _Interceptor(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would skip `torch.cond`'s own frames, and go on doing so for good."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})
