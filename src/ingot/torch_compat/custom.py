"""Opaque objects, ordered effects, and operators that write to their arguments."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._export import config as export_config
from torch._inductor import config as inductor_config
from torch._library import opaque_object
from torch._library.effects import EffectType
from torch._library.fake_class_registry import FakeScriptObject
from torch._ops import OpOverload
from torch.export.graph_signature import CustomObjArgument

_HAS_NEW_NAMES = hasattr(opaque_object, "register_custom_class")
"""PyTorch 2.14 renames these, and logs a warning for the old names."""

if TYPE_CHECKING:
    Opaque = object
elif _HAS_NEW_NAMES:
    Opaque = importlib.import_module("torch._custom_class_base").CustomClassBase
else:
    Opaque = importlib.import_module("torch._opaque_base").OpaqueBase


def register_class(kind: type, constants: Sequence[str]) -> str:
    """Lets operators take its objects, and gives the name that a schema must call it by."""
    module: Any = opaque_object
    register = module.register_custom_class if _HAS_NEW_NAMES else module.register_opaque_type
    members = dict.fromkeys(constants, opaque_object.MemberType.USE_REAL)
    by_reference = "symbolic" if _HAS_NEW_NAMES else "reference"
    register(kind, typ=by_reference, members=members, guard_fn=lambda each: [repr(each)])
    return opaque_object.get_opaque_type_name(kind)


def register_method(kind: type, name: str) -> None:
    """Has tracers follow the method to the operator that it calls."""
    about = opaque_object.get_opaque_obj_info(kind)
    assert about is not None
    about.members[name] = opaque_object.MemberType.INLINED


def real_object(value: object) -> Any:
    value = value.fake_val if isinstance(value, CustomObjArgument) else value
    return value.real_obj if type(value) is FakeScriptObject else value


def keep_in_order(operator: OpOverload) -> None:
    """Otherwise a trace would drop a call whose result is unused, and merge equal ones."""
    torch.library._register_effectful_op(operator, EffectType.ORDERED)


def overload_of(custom_op: Any) -> OpOverload:
    overload: OpOverload = custom_op._opoverload
    return overload


def parse_schema(text: str) -> Any:
    return torch._C.parse_schema(text)


def schema_of(operator: OpOverload) -> Any:
    return operator._schema


def unknown_integer() -> torch.SymInt:
    """For an operator's fake implementation."""
    number: torch.SymInt = torch.library.get_ctx()._shape_env.create_unbacked_symint()
    return number


@contextlib.contextmanager
def plain_mutation() -> Iterator[None]:
    """Has a trace wrap a mutating operator with its own arguments, not with their bases."""
    export: Any = export_config
    inductor: Any = inductor_config
    with (
        export.patch(enable_auto_functionalized_v2_for_export=False),
        inductor.patch(enable_auto_functionalized_v2=False),
    ):
        yield
