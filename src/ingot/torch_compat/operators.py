"""Schemas, the dispatcher, and PyTorch's own decompositions."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._export.utils import _get_decomp_for_cia
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
AUTOGRAD = torch._C.DispatchKey.Autograd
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
    """The name of a schema type. Unlike PyTorch's own, it tells `SymInt` from `int`."""
    inner = ", ".join(map(type_name, type.containedTypes()))
    name: str = type.kind().removesuffix("Type")
    return f"{name}[{inner}]" if inner else name


def mutates(operator: object) -> bool:
    return isinstance(operator, OpOverload) and operator._schema.is_mutable


def written_arguments(
    operator: object, args: Sequence[Any], kwargs: Mapping[str, Any], only_counted: bool = False
) -> list[Any]:
    """The arguments that a call mutates. Schemas omit norms' statistics, and so do versions."""
    if not isinstance(operator, OpOverload):
        return []
    arguments = operator._schema.arguments
    given = dict(zip((x.name for x in arguments), args, strict=False)) | dict(kwargs)
    trains = given.get("training") or given.get("use_input_stats")
    found = (
        given.get(x.name)
        for x in arguments
        if (x.alias_info and x.alias_info.is_write) or (trains and x.name.startswith("running_"))
        if not (only_counted and trains and x.name.startswith("running_"))
    )
    listed = (each if isinstance(each, list | tuple) else [each] for each in found)
    return [x for each in listed for x in each if x is not None]


def draws(operator: Any) -> bool:
    """Whether an operator is random. CPU attention is tagged as such, but has no dropout."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    return is_tagged and not str(operator).endswith("_for_cpu.default")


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
    """The definition of a composite operator, which PyTorch computes by calling others."""
    # Not `operator.decompose`, which would find any override that is registered.
    kernel = _get_decomp_for_cia(operator) if operator._can_decompose() else None
    is_native = kernel is not None and kernel is not operator.py_kernels.get(COMPOSITE)
    return _native_composite(operator) if is_native else kernel


@functools.cache
def _native_composite(operator: OpOverload) -> Callable[..., Any]:
    """Cached, since traces are looked up by the identity of their function."""
    return functools.partial(operator._op_dk, COMPOSITE)


def schema(operator: OpOverload) -> str:
    return str(operator._schema)


def is_functional(operator: OpOverload) -> bool:
    """Whether an operator can occur in a functional graph."""
    return not mutates(operator) and not takes_names(operator)


def takes_names(operator: OpOverload) -> bool:
    """Whether an overload is for named tensors, which PyTorch 2.11 still has."""
    return "name" in operator._overloadname.lower()


def operator_name(operator: object) -> str | None:
    """The name of an overload, a packet or a custom operator. None for anything else."""
    operator = getattr(operator, "_opoverload", operator)
    return str(operator) if isinstance(operator, OpOverload | OpOverloadPacket) else None


def is_operator(item: object) -> bool:
    return issubclass(type(item), OpOverload | OpOverloadPacket)


def is_dispatched(operator: OpOverload) -> bool:
    """Whether the dispatcher has the operator. If not, only TorchScript's interpreter does."""
    return torch._C._dispatch_has_kernel(operator._name)


def has_schema(name: str) -> bool:
    """Whether PyTorch, or just TorchScript, has an overload such as `aten::add.int`."""
    packet, _, overload = name.partition(".")
    schemas = torch._C._jit_get_schemas_for_operator(packet)
    return any(x.overload_name == overload for x in schemas)


def dispatched_names() -> list[str]:
    """The names of all registered overloads, as in `aten::add.Tensor`."""
    return list(torch._C._dispatch_get_all_op_names())


def overloads(namespace: str, name: str) -> list[OpOverload]:
    """The overloads of `namespace::name`, if any, preferring those that the dispatcher has."""
    is_word = (namespace + name).isascii() and namespace.isidentifier() and name.isidentifier()
    if not is_word or not torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}"):
        return []
    packet = getattr(getattr(torch.ops, namespace), name)
    every = [getattr(packet, overload) for overload in packet.overloads()]
    return [x for x in every if is_dispatched(x)] or every


def chunked_cross_entropies() -> list[OpOverload]:
    """With a reduction, and without. PyTorch defines them, if at all, on their module's import."""
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("torch.nn.modules.linear_cross_entropy")
    name = "_linear_cross_entropy_batch_chunked"
    return [*overloads("torch_nn", name), *overloads("torch_nn", f"{name}_no_reduction")]


def mutated_bases(keywords: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Takes out of `auto_functionalized_v2`'s keywords its bases, and each argument's position."""
    bases = keywords.pop("_all_bases")
    positions = {k[1:].removesuffix("_base_index"): x for k, x in keywords.items() if k[0] == "_"}
    return bases, positions


def aten_operators() -> list[OpOverload]:
    names = sorted(x.removeprefix("aten::") for x in dispatched_names() if x.startswith("aten::"))
    parts = (name.partition(".") for name in names)
    return [getattr(getattr(aten, packet), overload or "default") for packet, _, overload in parts]


def as_aten(prim: Any) -> Callable[..., Any]:
    """The function that computes one of the `prims` with ATen operators."""
    function: Callable[..., Any] = prim.impl_aten
    return function


def intercepted(handle: Callable[[Any, Any, Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """A context in which `handle(operator, args, kwargs)` replaces each operator call."""
    return _Interceptor(handle)


class _Interceptor(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would permanently mark `torch.cond`'s own frames as skipped."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _require_no_crash(func, args, kwargs or {})
        return self._handle(func, args, kwargs or {})


def _require_no_crash(operator: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises where a run with made-up sizes would end the process. In 2.13, MKL's gelss does."""
    if operator is aten.linalg_lstsq.default and (kwargs.get("driver") or "").lower() == "gelss":
        a, b = args[:2]
        if type(b) is torch.Tensor and a.numel() and not b.numel():
            raise RuntimeError("lstsq with driver='gelss' needs a right-hand side")


def multiplies_bfloat16() -> bool:
    """Whether the CPU has dot products of bfloat16, which PyTorch's matrix products then use."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()  # type: ignore[no-untyped-call]
