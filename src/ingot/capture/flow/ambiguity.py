"""Values that are merged although their type or layout depends on the path.

`total = 0` and a tensor without axes behave alike in nearly all code, so they share a slot, and so
do an `int` and a `float`. The few questions that could tell them apart stop the trace instead.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow.signals import Mismatch, Site, UnmergedStop

_DIVISIONS = ("div", "__truediv__", "__rtruediv__", "__rdiv__", "true_divide")
_READS = ("item", "__float__", "__int__")
_BOXING = "scalar_tensor.default"


class Ambiguities:
    def __init__(self) -> None:
        self.layouts: dict[int, Site] = {}
        """The memory whose strides in eager may be other than in the trace."""
        self.rounded: set[Site] = set()
        """Where a Python float has lost digits, to share the slot of a float32 tensor."""
        self._types: dict[Any, tuple[Site, bool]] = {}
        """By a tensor's `id` or a symbol: where it was merged, and if it may be an `int`."""
        self._boxed_ints: set[int] = set()
        """The `id`s of the float tensors that stand for an `int` in Python's arithmetic."""

    def add(self, value: Any, site: Site, may_be_int: bool) -> None:
        self._types.update(dict.fromkeys(_keys(value), (site, may_be_int)))

    def of(self, value: Any) -> tuple[Site, bool] | None:
        return next((self._types[x] for x in _keys(value) if x in self._types), None)

    def require_known_type(self, value: Any) -> None:
        if found := self.of(value):
            raise UnmergedStop(Mismatch(found[0], "the type of a number", "differs between paths"))

    def follow(self, name: str, operands: Iterable[Any], results: Sequence[Any]) -> None:
        """Passes an ambiguity on through a call, and stops one whose dtype would depend on it."""
        given = list(operands) if self._types else []
        if name == _BOXING and given and isinstance(given[0], int | torch.SymInt):
            self._boxed_ints.update(map(id, results))
        if not (found := [x for x in map(self.of, given) if x]):
            return
        if name in _READS or any(map(_is_wide, (*given, *results))):
            for operand in (x for x in given if (self.of(x) or (None,))[0] in self.rounded):
                self.require_known_type(operand)
        others = [x for x in given if isinstance(x, Tensor) and not self.of(x)]
        is_factory = not any(isinstance(x, Tensor | torch.dtype) for x in given)
        gives_float = name in _DIVISIONS and not any(isinstance(x, str) for x in given)
        may_be_int = not gives_float and any(x for _, x in found)
        if not (others or is_factory):
            for result in (x for x in results if not getattr(x, "ndim", 0)):
                self.add(result, found[0][0], may_be_int and _is_float(result))
        elif others and self._boxed_ints.issuperset(map(id, others)):
            for result in filter(_is_float, results if may_be_int else ()):
                self.add(result, found[0][0], may_be_int)
        elif not any(x.is_floating_point() or x.is_complex() for x in others):
            for operand in (x for x in given if (self.of(x) or (None, False))[1]):
                self.require_known_type(operand)


def _is_wide(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float64, torch.complex128)


def _is_float(value: Any) -> bool:
    return value.is_floating_point() if torch.is_tensor(value) else type(value) is torch.SymFloat


def _keys(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [id(value)]
    return torch_compat.symbols_in(value)
