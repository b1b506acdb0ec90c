"""Carries the classes of a source's result to another process, without importing any there.

Their module may import PyTorch, which a worker may not have or want.
"""

import io
import pickle
import sys
from dataclasses import dataclass
from typing import Any

from ingot.ir.convention import Tree
from ingot.runtime import trees
from ingot.runtime.trees import Restructure


@dataclass(frozen=True)
class _Placeholder:
    number: int


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return value.number if type(value) is _Placeholder else None


class _Reader(pickle.Unpickler):
    def __init__(self, outline: bytes, leaves: list[Any]) -> None:
        super().__init__(io.BytesIO(outline))
        self._leaves = leaves

    def persistent_load(self, number: int) -> Any:
        return self._leaves[number]

    def find_class(self, module: str, name: str, /) -> Any:
        if sys.modules.get(module) is None:
            raise ImportError(module)
        return super().find_class(module, name)


def outline_of(restructure: Restructure, result: Tree) -> bytes | None:
    """Pickles the result with placeholders as leaves. Returns None if its classes do not pickle."""
    stream = io.BytesIO()
    try:
        _Writer(stream).dump(restructure(_placeholders(result)))
    except Exception:  # The classes are the user's, and may raise anything.
        return None
    return stream.getvalue()


def restructure_from(outline: bytes, result: Tree) -> Restructure | None:
    """Returns a function that fills in an outline, or None if its classes are not imported here."""

    def restructure(leaves: list[Any]) -> Any:
        return _Reader(outline, leaves).load()

    try:
        restructure(_placeholders(result))
    except Exception:  # Unpickling runs the user's code too.
        return None
    return restructure


def _placeholders(result: Tree) -> list[Any]:
    return [_Placeholder(number) for number, _ in enumerate(trees.leaves(result))]
