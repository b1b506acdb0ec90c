"""Opaque objects, ordered effects, and operators that write to their arguments."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._export import config as export_config
from torch._inductor import config as inductor_config
from torch._library import custom_ops, opaque_object
from torch._library.effects import EffectType
from torch._library.fake_class_registry import FakeScriptObject
from torch._ops import OpOverload
from torch.export.graph_signature import CustomObjArgument

_HAS_NEW_NAMES = hasattr(opaque_object, "register_custom_class")
"""PyTorch 2.14 renames the API of opaque objects, and logs a warning for the old names."""

if TYPE_CHECKING:
    Opaque = object
elif _HAS_NEW_NAMES:
    Opaque = importlib.import_module("torch._custom_class_base").CustomClassBase
else:
    Opaque = importlib.import_module("torch._opaque_base").OpaqueBase


def register_class(kind: type, constants: Sequence[str]) -> str:
    """Lets operators take objects of a class. Returns the class's name for use in schemas."""
    module: Any = opaque_object
    register = module.register_custom_class if _HAS_NEW_NAMES else module.register_opaque_type
    members = dict.fromkeys(constants, opaque_object.MemberType.USE_REAL)
    by_reference = "symbolic" if _HAS_NEW_NAMES else "reference"
    register(kind, typ=by_reference, members=members, guard_fn=lambda each: [repr(each)])
    return opaque_object.get_opaque_type_name(kind)


def register_method(kind: type, name: str) -> None:
    """Makes tracers inline a method, so that they record the operator that it calls."""
    info = opaque_object.get_opaque_obj_info(kind)
    assert info is not None
    info.members[name] = opaque_object.MemberType.INLINED


def real_object(value: object) -> Any:
    value = value.fake_val if isinstance(value, CustomObjArgument) else value
    return value.real_obj if type(value) is FakeScriptObject else value


def is_counted_early(operator: object) -> bool:
    """Whether an operator raises the versions of what it writes before a dispatch mode sees it.

    Those of `torch.library.custom_op` do. PyTorch's own raise them after the call.
    """
    return isinstance(operator, OpOverload) and custom_ops._maybe_get_opdef(operator) is not None


def uncount_write(tensor: torch.Tensor) -> None:
    """Lowers a tensor's version by one."""
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (tensor._version - 1,))


def keep_in_order(operator: OpOverload) -> None:
    """Marks an operator as effectful, so that traces neither drop nor merge its calls."""
    torch.library._register_effectful_op(operator, EffectType.ORDERED)


def overload_of(custom_op: Any) -> OpOverload:
    overload: OpOverload = custom_op._opoverload
    return overload


def parse_schema(text: str) -> Any:
    return torch._C.parse_schema(text)


def schema_of(operator: OpOverload) -> Any:
    return operator._schema


def unknown_integer() -> torch.SymInt:
    """A new unbacked symbolic integer, for an operator's fake implementation."""
    number: torch.SymInt = torch.library.get_ctx()._shape_env.create_unbacked_symint()
    return number


@contextlib.contextmanager
def plain_mutation() -> Iterator[None]:
    """Selects `auto_functionalized` v1, which passes arguments, not their bases. All versions."""
    export: Any = export_config
    inductor: Any = inductor_config
    with (
        export.patch(enable_auto_functionalized_v2_for_export=False),
        inductor.patch(enable_auto_functionalized_v2=False),
    ):
        yield
