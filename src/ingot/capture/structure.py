"""Flattens nested Python arguments and results into lists, and rebuilds them."""

import dataclasses
import enum
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from ingot import torch_compat
from ingot.capture.flow.lists import GrowingList
from ingot.errors import UnsupportedError
from ingot.ir import convention
from ingot.ir.convention import EnumMember, Fields, Fixed, Key, Leaf, Tree, storable, storable_key
from ingot.lower.tensors import claim
from ingot.runtime import trees

Path: TypeAlias = tuple[Key, ...]
_Builder: TypeAlias = Callable[[Iterator[Any]], Any]
_Children: TypeAlias = tuple[list[tuple[Any, Any]], Callable[[list[Any]], Any]]

_CONSTANT_TYPES = torch.dtype | torch.device | torch.layout | type | enum.Enum
"""Attributes of these types hold no tensor, and are the same after each call."""
_MAX_DEPTH = 32
"""A value that is nested deeper than this is taken to contain itself."""


@dataclass(frozen=True)
class Structure:
    """The nesting of a value without its leaves, which are its tensors and symbolic numbers."""

    tree: Tree
    paths: tuple[Path, ...]
    plain: bool
    """Whether its only containers are tuples, lists and dicts, which `tree` describes fully."""
    _build: _Builder

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """A value of the original types that holds `leaves`."""
        return self._build(iter(leaves))

    def with_constants(self, leaves: Iterable[Any]) -> list[Any]:
        """Interleaves `leaves` with the structure's own constant numbers and strings."""
        remaining = iter(leaves)
        return [
            next(remaining) if isinstance(x, Leaf) else x.value for x in trees.leaves(self.tree)
        ]


def flatten(value: Any, root: str, is_result: bool = False) -> tuple[Structure, list[Any]]:
    """Splits a value into its structure and its leaves. Each path begins with `root`.

    A result may also hold ordinary objects, such as a cache of keys and values. An argument may
    not, since the model could assign to their attributes unseen. An argument may hold enums; a
    result may not, since a loaded model could not make them.
    """
    found: dict[Path, Any] = {}
    tree, build = _flatten(value, (root,), found, is_result)
    return Structure(tree, tuple(found), _is_plain(value), build), list(found.values())


def children(value: Any) -> _Children | None:
    """A container's keys and items, and a function that builds another from items; else None."""
    if isinstance(value, torch.Size):
        return list(enumerate(value)), torch.Size
    if inner := torch_compat.container_children(value):
        return inner
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value)]
        others = {k: x for k, x in getattr(value, "__dict__", {}).items() if k not in fields}
        data = [name for name, item in others.items() if trees.is_data(item)]
        return _attributes(value, fields + data, {k: others[k] for k in others.keys() - data})
    return None


def result_children(value: Any) -> _Children | None:
    kind: Any = type(value)
    has_slots = any(getattr(base, "__slots__", ()) for base in kind.__mro__)
    is_ordinary = kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not has_slots
    if (inner := children(value)) or not is_ordinary or callable(value):
        return inner
    constants = {
        name: item for name, item in vars(value).items() if isinstance(item, _CONSTANT_TYPES)
    }
    return _attributes(value, [name for name in vars(value) if name not in constants], constants)


def _attributes(value: Any, names: Sequence[str], constants: Mapping[str, Any]) -> _Children:
    kind = type(value)

    def make(items: list[Any]) -> Any:
        # Bypass the constructor, which has run once already and might change the fields again.
        instance = object.__new__(kind)
        for name, item in (*zip(names, items, strict=True), *constants.items()):
            object.__setattr__(instance, name, item)
        return instance

    return [(name, getattr(value, name)) for name in names], make


def format_path(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def port_names(paths: Sequence[Path]) -> tuple[str, ...]:
    taken: set[str] = set()
    joined = ("_".join(map(str, path)) for path in paths)
    return tuple(claim(re.sub(r"\W", "_", name), taken) for name in joined)


def _flatten(
    value: Any, path: Path, found: dict[Path, Any], is_result: bool
) -> tuple[Tree, _Builder]:
    if isinstance(value, torch.Tensor | np.ndarray | torch_compat.Symbolic):
        found[path] = value
        if isinstance(value, torch_compat.Symbolic):
            return Leaf(scalar=True), next
        return Leaf(complex="complex" in str(value.dtype)), next
    if isinstance(value, GrowingList):
        raise UnsupportedError(
            f"{format_path(path)} is a list whose length depends on data; "
            "return torch.stack, torch.cat or torch.tensor of it"
        )
    plain = value.item() if isinstance(value, np.generic) else value
    constant = plain if is_result else storable(plain)
    if constant is None or isinstance(constant, bool | int | float | str | EnumMember):
        return Fixed(constant), lambda _: plain if is_result else value
    if len(path) > _MAX_DEPTH:
        raise UnsupportedError(f"{format_path(path[:2])} contains itself; leave it out")
    inner = result_children(value) if is_result else children(value)
    keys = [key if is_result else storable_key(key) for key, _ in inner[0]] if inner else []
    if inner is None or len({key for key in keys if isinstance(key, Key)}) < len(keys):
        raise UnsupportedError(
            f"{format_path(path)} is a {type(value).__name__}, which a compiled model cannot take "
            "or return; leave it out, or use tensors in tuples, lists, dicts or dataclasses"
        )
    items, make = inner
    names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
    keys = list(names) if isinstance(value, tuple) and names else keys
    parts = [
        _flatten(x, (*path, key), found, is_result) for key, (_, x) in zip(keys, items, strict=True)
    ]
    subtrees = tuple(tree for tree, _ in parts)
    tree: Tree
    if isinstance(value, list | tuple) and not names:
        tree = convention.Sequence(subtrees, is_list=isinstance(value, list))
    else:
        kind = "" if is_result else trees.class_name(value)
        tree = Fields(tuple(zip(keys, subtrees, strict=True)), isinstance(value, tuple), kind=kind)
    return tree, lambda leaves: make([build(leaves) for _, build in parts])


def _is_plain(value: Any) -> bool:
    inner = result_children(value)
    if inner is None:
        return True
    return type(value) in (tuple, list, dict) and all(_is_plain(item) for _, item in inner[0])
