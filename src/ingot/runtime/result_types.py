"""Carries the classes of a source's result to another process, without importing any there.

They may live in a module that imports PyTorch, which a worker does not have or want.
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
class _Hole:
    number: int


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return value.number if type(value) is _Hole else None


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
    """A pickle of the result, with holes for its leaves. None if its classes do not pickle."""
    stream = io.BytesIO()
    try:
        _Writer(stream).dump(restructure(_holes(result)))
    except Exception:  # The classes are the user's, and may raise anything.
        return None
    return stream.getvalue()


def restructure_from(outline: bytes, result: Tree) -> Restructure | None:
    """None if this process has not imported the classes."""

    def restructure(leaves: list[Any]) -> Any:
        return _Reader(outline, leaves).load()

    try:
        restructure(_holes(result))
    except Exception:
        return None
    return restructure


def _holes(result: Tree) -> list[Any]:
    return [_Hole(number) for number, _ in enumerate(trees.leaves(result))]
