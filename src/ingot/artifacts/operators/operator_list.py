"""A selection of operators, with the fields of PyTorch's `selected_operators.yaml`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import yaml

from ingot.ir.dtypes import DType

SCALAR_TYPES = {
    DType.bool: "Bool",
    DType.uint8: "Byte",
    DType.int8: "Char",
    DType.int16: "Short",
    DType.int32: "Int",
    DType.int64: "Long",
    DType.uint16: "UInt16",
    DType.uint32: "UInt32",
    DType.uint64: "UInt64",
    DType.float16: "Half",
    DType.bfloat16: "BFloat16",
    DType.float32: "Float",
    DType.float64: "Double",
}
"""What the lists call each dtype."""

_Item = TypeVar("_Item", "OperatorUse", frozenset[str])


def listed_name(operator: str) -> str:
    """Turns `aten.add.Tensor` into `aten::add.Tensor`."""
    return operator.replace(".", "::", 1).removesuffix(".default")


def united(pairs: Iterable[tuple[str, _Item]]) -> dict[str, _Item]:
    """A dict of the pairs, in which the items of a repeated name are joined with `|`."""
    table: dict[str, _Item] = {}
    for name, item in pairs:
        table[name] = table[name] | item if name in table else item
    return table


@dataclass(frozen=True)
class OperatorUse:
    is_root_operator: bool = True
    is_used_for_training: bool = True
    include_all_overloads: bool = True
    debug_info: frozenset[str] = frozenset()
    """The names of the models that need the operator."""

    def __or__(self, other: "OperatorUse") -> "OperatorUse":
        return OperatorUse(
            **{name: value | vars(other)[name] for name, value in vars(self).items()}
        )


@dataclass(frozen=True)
class OperatorList:
    """An operator is named as in `aten::add.Tensor`; the default overload has no suffix."""

    include_all_operators: bool = False
    include_all_non_op_selectives: bool = False
    """Whether every dtype and class is wanted, listed or not."""
    debug_info: frozenset[str] = frozenset()
    operators: Mapping[str, OperatorUse] = field(default_factory=dict)
    kernel_metadata: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """Dtypes, as in `Float`, by a kernel's tag. Ingot's tags are its operators' names."""
    et_kernel_metadata: Mapping[str, frozenset[str]] = field(default_factory=dict)
    custom_classes: frozenset[str] = frozenset()
    build_features: frozenset[str] = frozenset()

    def __or__(self, other: "OperatorList") -> "OperatorList":
        def union(ours: Any, theirs: Any) -> Any:
            is_table = isinstance(ours, Mapping)
            return united([*ours.items(), *theirs.items()]) if is_table else ours | theirs

        return OperatorList(**{k: union(x, vars(other)[k]) for k, x in vars(self).items()})

    def text(self) -> str:
        return yaml.safe_dump(_plain(self), sort_keys=False, allow_unicode=True)


def _plain(value: Any) -> Any:
    """The value as sorted dicts and lists, without any `debug_info` that is empty."""
    if isinstance(value, OperatorList | OperatorUse):
        fields = vars(value).items()
        return {name: _plain(x) for name, x in fields if x or name != "debug_info"}
    if isinstance(value, Mapping):
        return {name: _plain(value[name]) for name in sorted(value)}
    return sorted(value) if isinstance(value, frozenset) else value
