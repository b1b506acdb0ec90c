"""Takes nested Python arguments and results apart into flat lists, and puts results together."""

import dataclasses
import enum
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from ingot import torch_compat
from ingot.errors import UnsupportedError
from ingot.ir import convention
from ingot.ir.convention import Fields, Fixed, Leaf, Tree
from ingot.lower.tensors import claim
from ingot.runtime import trees

Path: TypeAlias = tuple[str | int, ...]
_Builder: TypeAlias = Callable[[Iterator[Any]], Any]
_Opened: TypeAlias = tuple[list[tuple[Any, Any]], Callable[[list[Any]], Any]]

_SETTINGS = torch.dtype | torch.device | torch.layout | type | enum.Enum
"""Attributes of these types hold no tensor, and are the same after each call."""
_DEEPEST = 32
"""A value that is nested deeper than this is taken to contain itself."""


@dataclass(frozen=True)
class Structure:
    """A nested value without its leaves: its tensors and its symbolic numbers."""

    tree: Tree
    paths: tuple[Path, ...]
    plain: bool
    """Whether it has no containers but tuples, lists and dicts, so that `tree` says it all."""
    _build: _Builder

    def rebuild(self, leaves: Iterable[Any]) -> Any:
        """A value of the original types that holds `leaves`."""
        return self._build(iter(leaves))

    def with_constants(self, leaves: Iterable[Any]) -> list[Any]:
        """The leaves, with the numbers and strings that it has fixed in their places."""
        remaining = iter(leaves)
        return [
            next(remaining) if isinstance(x, Leaf) else x.value for x in trees.leaves(self.tree)
        ]


def flatten(value: Any, root: str, is_result: bool = False) -> tuple[Structure, list[Any]]:
    """`root` is the name of `value`, and begins each path.

    A result may also hold ordinary objects, such as a cache of keys and values. An argument may
    not, since the model could assign to their attributes unseen.
    """
    found: dict[Path, Any] = {}
    tree, build = _flatten(value, (root,), found, result_children if is_result else children)
    return Structure(tree, tuple(found), _is_plain(value), build), list(found.values())


def children(value: Any) -> _Opened | None:
    """If it is a container: its keys with their items, and what makes another from items."""
    if isinstance(value, torch.Size):
        return list(enumerate(value)), torch.Size
    if opened := torch_compat.open_container(value):
        return opened
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _attributes(value, [field.name for field in dataclasses.fields(value)], {})
    return None


def result_children(value: Any) -> _Opened | None:
    kind: Any = type(value)
    has_slots = any(getattr(base, "__slots__", ()) for base in kind.__mro__)
    is_ordinary = kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not has_slots
    if (opened := children(value)) or not is_ordinary or callable(value):
        return opened
    settings = {name: item for name, item in vars(value).items() if isinstance(item, _SETTINGS)}
    return _attributes(value, [name for name in vars(value) if name not in settings], settings)


def _attributes(value: Any, names: Sequence[str], settings: Mapping[str, Any]) -> _Opened:
    kind = type(value)

    def make(items: list[Any]) -> Any:
        # Its constructor has run once already, and might change the fields if it ran again.
        instance = object.__new__(kind)
        for name, item in (*zip(names, items, strict=True), *settings.items()):
            object.__setattr__(instance, name, item)
        return instance

    return [(name, getattr(value, name)) for name in names], make


def spell(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def port_names(paths: Sequence[Path]) -> tuple[str, ...]:
    taken: set[str] = set()
    joined = ("_".join(map(str, path)) for path in paths)
    return tuple(claim(re.sub(r"\W", "_", name), taken) for name in joined)


def _flatten(
    value: Any, path: Path, found: dict[Path, Any], open: Callable[[Any], _Opened | None]
) -> tuple[Tree, _Builder]:
    if isinstance(value, torch.Tensor | np.ndarray | torch_compat.Symbolic):
        found[path] = value
        if isinstance(value, torch_compat.Symbolic):
            return Leaf(scalar=True), next
        return Leaf(complex="complex" in str(value.dtype)), next
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return Fixed(value), lambda _: value
    if len(path) > _DEEPEST:
        raise UnsupportedError(f"{spell(path[:2])} contains itself; leave it out")
    opened = open(value)
    if opened is None or not all(isinstance(key, str | int) for key, _ in opened[0]):
        raise UnsupportedError(
            f"{spell(path)} is a {type(value).__name__}, which a compiled model cannot take or "
            "return; leave it out, or use tensors in tuples, lists, dicts or dataclasses"
        )
    items, make = opened
    names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
    keys = list(names) if isinstance(value, tuple) and names else [key for key, _ in items]
    parts = [
        _flatten(x, (*path, key), found, open) for key, (_, x) in zip(keys, items, strict=True)
    ]
    subtrees = tuple(tree for tree, _ in parts)
    tree: Tree
    if isinstance(value, list | tuple) and not names:
        tree = convention.Sequence(subtrees, is_list=isinstance(value, list))
    else:
        tree = Fields(tuple(zip(keys, subtrees, strict=True)), is_tuple=isinstance(value, tuple))
    return tree, lambda leaves: make([build(leaves) for _, build in parts])


def _is_plain(value: Any) -> bool:
    opened = result_children(value)
    if opened is None:
        return True
    return type(value) in (tuple, list, dict) and all(_is_plain(item) for _, item in opened[0])
