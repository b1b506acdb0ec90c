"""Takes nested Python arguments and results apart into flat lists, and puts results together."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from ingot.errors import UnsupportedError
from ingot.frontend import torch_private
from ingot.frontend.tensors import claim
from ingot.ir import convention
from ingot.ir.convention import Fields, Fixed, Leaf, Tree

Path: TypeAlias = tuple[str | int, ...]
_Builder: TypeAlias = Callable[[Iterator[Any]], Any]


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


def flatten(value: Any, root: str) -> tuple[Structure, list[Any]]:
    """`root` is the name of `value`, and begins each path."""
    found: dict[Path, Any] = {}
    tree, build = _flatten(value, (root,), found)
    return Structure(tree, tuple(found), _is_plain(value), build), list(found.values())


def children(value: Any) -> tuple[list[tuple[Any, Any]], Callable[[list[Any]], Any]] | None:
    """If it is a container: its keys with their items, and what makes another from items."""
    if isinstance(value, torch.Size):
        return list(enumerate(value)), torch.Size
    if opened := torch_private.open_container(value):
        return opened
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name)) for name in names], functools.partial(
            _new_dataclass, type(value), names
        )
    return None


def spell(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def port_names(paths: Sequence[Path]) -> tuple[str, ...]:
    taken: set[str] = set()
    joined = ("_".join(map(str, path)) for path in paths)
    return tuple(claim(re.sub(r"\W", "_", name), taken) for name in joined)


def _flatten(value: Any, path: Path, found: dict[Path, Any]) -> tuple[Tree, _Builder]:
    if isinstance(value, torch.Tensor | np.ndarray | torch_private.Symbolic):
        found[path] = value
        return Leaf(scalar=isinstance(value, torch_private.Symbolic)), next
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return Fixed(value), lambda _: value
    opened = children(value)
    if opened is None or not all(isinstance(key, str | int) for key, _ in opened[0]):
        raise UnsupportedError(
            f"{spell(path)} is a {type(value).__name__}, which a compiled model cannot take or "
            "return; leave it out, or use tensors in tuples, lists, dicts or dataclasses"
        )
    items, make = opened
    names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
    keys = list(names) if isinstance(value, tuple) and names else [key for key, _ in items]
    parts = [_flatten(x, (*path, key), found) for key, (_, x) in zip(keys, items, strict=True)]
    trees = tuple(tree for tree, _ in parts)
    tree: Tree
    if isinstance(value, list | tuple) and not names:
        tree = convention.Sequence(trees, is_list=isinstance(value, list))
    else:
        tree = Fields(tuple(zip(keys, trees, strict=True)), is_tuple=isinstance(value, tuple))
    return tree, lambda leaves: make([build(leaves) for _, build in parts])


def _is_plain(value: Any) -> bool:
    opened = children(value)
    if opened is None:
        return True
    return type(value) in (tuple, list, dict) and all(_is_plain(item) for _, item in opened[0])


def _new_dataclass(kind: type, names: Sequence[str], items: Sequence[Any]) -> Any:
    """Its constructor has run once already, and might change the fields if it ran again."""
    instance: Any = object.__new__(kind)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance
