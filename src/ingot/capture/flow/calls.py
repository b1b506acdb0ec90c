"""Python's builtins, in forms that take traced values and keep them symbolic."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ingot.capture.flow import scalars
from ingot.capture.flow.lists import GrowingList
from ingot.torch_compat import Symbolic

NAMES = frozenset(
    {"bool", "len", "min", "max", "any", "all", "sum", "isinstance", "type", "is_tensor", "list"}
    | {"tolist", "id"}
    | {function.__name__ for function in (*scalars.ON_NUMBERS, *scalars.ON_TWO_NUMBERS)}
)
"""The functions that `FlowRuntime.callee` may replace."""
SEQUENCE_NAMES = ("range", "enumerate", "zip", "reversed", "split", "unbind")
METHODS = ("tolist", "split", "unbind")
"""Those of these names that are methods of a tensor."""

_PLAIN_TYPES = {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}


def is_traced(value: Any) -> bool:
    return isinstance(value, Tensor | Symbolic)


def listed_vector(function: Any) -> Tensor | None:
    """If a function is the `tolist` of a real vector whose length is dynamic, that vector."""
    owner = getattr(function, "__self__", None)
    if not (isinstance(owner, Tensor) and function.__name__ == "tolist") or owner.is_complex():
        return None
    return owner if [*map(type, owner.shape)] == [torch.SymInt] else None


def symbolic_call(function: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function that needs no branch."""
    first = args[0] if args else None
    if type(first) is GrowingList:
        if function is len:
            return first.length
        if function is list:
            return first.copy()
        if function is sum:
            return first.total(*args[1:], **kwargs)
    if function is isinstance and len(args) == 2 and not isinstance(first, args[1]):
        return isinstance(
            [] if type(first) is GrowingList else _PLAIN_TYPES.get(type(first), first), args[1]
        )
    if function is type and len(args) == 1:
        return list if type(first) is GrowingList else type(_PLAIN_TYPES.get(type(first), first))
    if len(args) in (1, 2) and not kwargs and any(map(is_traced, args)):
        if function is len and isinstance(first, Tensor) and first.ndim:
            return first.shape[0]
        forms: Any = scalars.ON_NUMBERS if len(args) == 1 else scalars.ON_TWO_NUMBERS
        if form := next((x for k, x in forms.items() if k is function), None):
            return form(*args)
    return function(*args, **kwargs)


@dataclass(frozen=True)
class Indexable:
    """A sequence whose items can be computed from a position that is only known at run time."""

    count: Any
    """May be negative."""
    item: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.count))


def indexable(items: Any) -> Indexable | None:
    if type(items) is range:
        return sequence_of_range(items.start, items.stop, items.step)
    if type(items) is GrowingList:
        return Indexable(items.length, items.reader())
    if isinstance(items, Tensor) and items.ndim:
        return Indexable(items.shape[0], functools.partial(items.select, 0))
    return items if type(items) is Indexable else None


def sequence_call(function: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function whose result is iterated over at once."""
    if function is range and any(map(is_traced, args)):
        start, stop, step = (*((0,) if len(args) == 1 else ()), *map(scalars.number, args), 1)[:3]
        return sequence_of_range(start, stop, step)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, Tensor) or function in (torch.split, torch.unbind):
        operands = (owner, *args) if isinstance(owner, Tensor) else args
        cut = _pieces if function.__name__ == "split" else _slices
        return cut(*operands, **kwargs) or function(*args, **kwargs)
    first = indexable(args[0]) if args else None
    if first and function is enumerate:
        (offset,) = (*args[1:], *kwargs.values()) or (0,)
        return Indexable(first.count, lambda at: (at + offset, first.item(at)))
    if first and function is reversed and isinstance(args[0], Tensor):
        return indexable(args[0].flip(0))  # It is a copy in eager too.
    if first and function is reversed:
        return Indexable(first.count, lambda at: first.item(first.count - 1 - at))
    if first and function is zip and all(parts := list[Any](map(indexable, args))):
        for part in parts if kwargs.get("strict") else ():
            scalars.require(part.count == first.count, "zip() has arguments of unequal lengths")
        count = functools.reduce(torch.sym_min, (part.count for part in parts))
        return Indexable(count, lambda at: tuple(part.item(at) for part in parts))
    return function(*args, **kwargs)


def starred_zip(function: Any, rows: Any) -> Any:
    """`zip(*rows)`, for which Python would need the number of rows."""
    columns = rows.columns() if function is zip and type(rows) is GrowingList else None
    return function(*rows) if columns is None else iter(columns)


def _slices(input: Tensor, dim: int = 0) -> Indexable | None:
    """`unbind`, if its axis is dynamic."""
    if isinstance(count := input.shape[dim], int):
        return None
    return Indexable(count, functools.partial(input.select, dim))


def _pieces(
    tensor: Tensor, split_size: Any = None, dim: int = 0, *, split_size_or_sections: Any = None
) -> Indexable | None:
    """`split` into equal pieces, if its axis is dynamic. An empty tensor gives one piece."""
    size, step = tensor.shape[dim], split_size_or_sections if split_size is None else split_size
    if isinstance(size, int) or not isinstance(step, int) or step < 1:
        return None
    before = (slice(None),) * (dim % tensor.ndim)
    count = torch.sym_max((size + step - 1) // step, 1)
    return Indexable(count, lambda at: tensor[(*before, slice(at * step, at * step + step))])


def sequence_of_range(start: Any, stop: Any, step: Any) -> Indexable:
    if isinstance(step, torch.SymInt):
        scalars.require(step > 0, "a range whose step is not a constant must ascend")
    span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    return Indexable((span + stride - 1) // stride, lambda at: start + at * step)
