"""Subscripts of Python's containers by a number from data. Each item gets an arm of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ingot.capture.flow import scalars
from ingot.capture.flow.exits import Exit
from ingot.capture.flow.signals import Site
from ingot.capture.flow.staging import Stager

_SEQUENCES = (list, tuple, range, str, nn.ModuleList, nn.Sequential, nn.ParameterList)


def for_each_position(
    stager: Stager, site: Site, items: Any, index: Any, use: Callable[[Any, Any], Exit | None]
) -> Exit | None:
    """Calls `use` with the container and a plain index, on a path for each that it may be."""
    if not stager.is_staging or (position := _position(items, index)) is None:
        return use(items, index)
    keys = _keys(items)

    def search(low: int, high: int) -> Exit | None:
        if high - low == 1:
            return use(items, keys[low])
        middle = (low + high) // 2
        arms = lambda: search(low, middle), lambda: search(middle, high)
        return stager.branch(site, position < middle, *arms)

    return search(0, len(keys))


def number_at(items: Any, index: Any) -> Any:
    """Reads a container of numbers of one type as a table. Returns None for any other."""
    if type(items) not in (list, tuple, range, dict):
        return None
    numbers = [items[key] for key in _keys(items)]
    dtypes = set(map(scalars.dtype_of, numbers))
    if len(dtypes) != 1 or None in dtypes or (position := _position(items, index)) is None:
        return None
    return torch.tensor(numbers, dtype=dtypes.pop()).select(0, position).item()


def _keys(items: Any) -> list[int]:
    if type(items) is dict:
        return list(items) if all(type(key) is int for key in items) else []
    return list(range(len(items))) if isinstance(items, _SEQUENCES) else []


def _position(items: Any, index: Any) -> Any:
    """Where an index from data is among the keys, which is checked. None for any other index."""
    if not (keys := _keys(items)):
        return None
    is_dict = type(items) is dict
    if isinstance(index, Tensor) and not (is_dict or index.is_floating_point()):
        index = index.item()
    if not isinstance(index, torch.SymInt | torch.SymBool):
        return None
    index, count = scalars.boxed(scalars.as_int(index), torch.int64), len(keys)
    if is_dict:
        is_key = torch.tensor(keys) == index
        scalars.check(is_key.any(), "KeyError: a key from data must be in the dict already")
        return is_key.long().argmax().item()
    scalars.check((index >= -count) & (index < count), "IndexError: index out of range")
    return (index % count).item()
