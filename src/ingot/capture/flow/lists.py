"""Lists whose length depends on data. Their items lie in tensors, a row or more for each."""

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow import scalars
from ingot.capture.flow.scalars import boxed
from ingot.capture.flow.signals import Site, refuse
from ingot.capture.flow.writes import TensorLog
from ingot.lower import origins
from ingot.lower.arguments import leaves

_JOINING = (torch.cat, torch.concat, torch.concatenate)


@dataclass(frozen=True)
class ItemFormat:
    """How the items of a list lie in rows."""

    dtype: torch.dtype
    rank: int | None
    """None for Python numbers."""
    axis: int | None = None
    """If the items differ in size, the axis along which they do. It runs over the rows."""

    def row_shape(self, part: Any) -> list[Any]:
        shape = item_shape(part)
        return [size for axis, size in enumerate(shape) if axis != self.axis]

    def row_count(self, part: Any) -> Any:
        if isinstance(part, Chunk) and part.format.axis == self.axis:
            return part.rows.shape[0]
        return count_of(part) * (1 if self.axis is None else item_shape(part)[self.axis])

    def rows(self, part: Any) -> Tensor:
        if not isinstance(part, Chunk):
            item = boxed(part, self.dtype) if self.rank is None else part
            return item[None] if self.axis is None else item.movedim(self.axis, 0)
        if part.format.axis == self.axis:
            return part.rows.to(self.dtype)
        assert self.axis is not None
        return part.rows.movedim(self.axis + 1, 1).flatten(0, 1)


@dataclass(frozen=True, eq=False)
class Chunk:
    """Any number of consecutive items."""

    format: ItemFormat
    rows: Tensor
    count: Any


@dataclass(frozen=True, eq=False)
class Record:
    """An item that is a tuple or a list of tensors and numbers; if its fields are chunks, many."""

    kind: type
    fields: tuple[Any, ...]

    @staticmethod
    def of(part: Any, fields: Any) -> Any:
        """A part as a Record if it can be one, and otherwise as it is."""
        is_sequence = isinstance(part, tuple) or type(part) in (list, _ListItem)
        if not (is_sequence and fields and all(map(_format_of, fields))):
            return part
        return Record(type(part) if isinstance(part, tuple) else _ListItem, tuple(fields))

    def item(self) -> Any:
        return getattr(self.kind, "_make", self.kind)(self.fields)


class _ListItem(list[Any]):
    """A copy of an item that is a list. A change to it would not reach the item."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        _refuse("changes an item of")

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse


def common_record(parts: Sequence[Any]) -> Record | None:
    """The first of these parts, if all are Records of one kind and length."""
    forms = {(x.kind, len(x.fields)) if isinstance(x, Record) else None for x in parts}
    return parts[0] if len(forms) == 1 and None not in forms else None


def count_of(part: Any) -> Any:
    if isinstance(part, Record):
        return count_of(part.fields[0])
    return part.count if isinstance(part, Chunk) else 1


def item_shape(part: Any) -> list[Any]:
    """The shape of an item, or of those in a chunk. A size in which they differ is None."""
    if not isinstance(part, Chunk):
        return list(part.shape) if isinstance(part, Tensor) else []
    shape: list[Any] = list(part.rows.shape[1:])
    if part.format.axis is not None:
        shape.insert(part.format.axis, None)
    return shape


def common_format(parts: Sequence[Any], is_fixed: Callable[[Any], bool]) -> ItemFormat | None:
    """The format that holds all these parts, if any. `is_fixed` tells if a size never changes."""
    formats = list(map(_format_of, parts))
    if None in formats or len(ranks := {x.rank for x in formats if x}) != 1:
        return None
    (rank,), dtypes = ranks, {x.dtype for x in formats if x}
    differing = [
        axis
        for axis, sizes in enumerate(zip(*map(item_shape, parts), strict=True))
        if any(x is None or not is_fixed(x) for x in sizes)
        or len(set(map(torch_compat.expression, sizes))) > 1
    ]
    if len(dtypes) > 1 or len(differing) > 1:
        return None
    return ItemFormat(dtypes.pop(), rank, *differing)


def _format_of(part: Any) -> ItemFormat | None:
    if isinstance(part, Chunk):
        return part.format
    if isinstance(part, Tensor):
        return ItemFormat(part.dtype, part.ndim)
    return ItemFormat(dtype, None) if (dtype := scalars.dtype_of(part)) else None


class GrowingList:
    """Stands for a list that grew in a loop or a branch. It refuses what it cannot answer."""

    __slots__ = ("_log", "parts")

    def __init__(self, log: TensorLog, parts: Iterable[Any] = ()) -> None:
        self._log, self.parts = log, tuple(parts)
        """Items, and chunks of them."""

    @classmethod
    def of_numbers(cls, log: TensorLog, vector: Tensor) -> "GrowingList":
        whole = torch.bool if vector.dtype is torch.bool else torch.int64
        rows = vector.to(torch.float64 if vector.is_floating_point() else whole, copy=True)
        return cls(log, [Chunk(ItemFormat(rows.dtype, None), rows, rows.shape[0])])

    @property
    def length(self) -> Any:
        return sum(map(count_of, self.parts))

    def append(self, item: Any) -> None:
        self.parts += (item,)

    def extend(self, items: Iterable[Any]) -> None:
        self.parts += parts_of(items)

    def insert(self, index: Any, item: Any) -> None:
        if not (isinstance(index, int) and index == 0):
            _refuse("inserts elsewhere than at the start of")
        self.parts = (item, *self.parts)

    def pop(self, index: Any = -1) -> Any:
        if not (isinstance(index, int) and index in (0, -1)):
            _refuse("takes an item from the middle of")
        scalars.require(self.length > 0, "IndexError: pop from empty list")
        item, self.parts = self[index], (self[:-1] if index else self[1:]).parts
        return item

    def reverse(self) -> None:
        self.parts = self[::-1].parts

    def copy(self) -> "GrowingList":
        return GrowingList(self._log, self.parts)

    def __iadd__(self, items: Iterable[Any]) -> "GrowingList":
        self.extend(items)
        return self

    def __add__(self, items: Iterable[Any]) -> "GrowingList":
        return GrowingList(self._log, self.parts + parts_of(items))

    def __radd__(self, items: Iterable[Any]) -> "GrowingList":
        return GrowingList(self._log, parts_of(items) + self.parts)

    def __len__(self) -> int:
        return int(self.length)

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            known = self.parts[: index + 1] if index >= 0 else self.parts[index:]
            if not any(isinstance(part, Chunk | Record) for part in known):
                return self.parts[index]
        if fields := self._fields():
            kind, found = fields[0], [column[index] for column in fields[1]]
            if not isinstance(index, slice):
                return Record(kind, tuple(found)).item()
            if any(type(x) is list for x in self.parts):  # The model may still change that.
                _refuse("slices, just after it has appended a list to it,")
            return GrowingList(self._log, [Record(kind, tuple(x.parts[0] for x in found))])
        rows, format = self._rows(None)
        if format.rank is not None:
            self._log.may_be(rows, self._tensors())
        if isinstance(index, slice):
            if index == slice(None, None, -1):
                self._log.may_be(part := rows.flip(0), [rows])
            else:
                part = rows[index]
            return GrowingList(self._log, [Chunk(format, part, part.shape[0])])
        if format.rank is None:
            return rows[index].item()
        return rows[index]

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(self.length))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(list, name):
            raise AttributeError(name)
        _refuse(f"calls {name} on")

    def __eq__(self, other: object) -> NoReturn:
        _refuse("compares")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse("assigns to an item of")

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def joined(tensors: GrowingList, dim: int = 0, *, axis: int | None = None) -> Tensor:
            scalars.require(tensors.length > 0, f"{func.__name__} expects a non-empty list")
            dim = dim if axis is None else axis
            if func is torch.stack:
                return tensors._rows(None)[0].movedim(0, dim).contiguous()
            dim %= len(item_shape(tensors.parts[0]))
            return tensors._rows(dim)[0].movedim(0, dim).contiguous()

        if func is torch.tensor or func is torch.as_tensor:
            return args[0].as_tensor(*args[1:], **kwargs or {})
        if func is Tensor.__getitem__ or func is Tensor.__setitem__:
            entries = args[1] if type(args[1]) is tuple else args[1:2]
            index = tuple(x._as_index() if type(x) is cls else x for x in entries)
            return func(args[0], index, *args[2:])
        if func is not torch.stack and func not in _JOINING:
            _refuse(f"calls {func.__name__} on")
        return joined(*args, **kwargs or {})

    def reader(self) -> Callable[[Any], Any]:
        """Gives the items by position, to a loop whose count is the present length."""
        parts = self.parts

        def item(position: Any) -> Any:
            if list(map(id, self.parts)) != list(map(id, parts)):
                _refuse("loops over and changes")
            return self[position]

        return item

    def matches(self, item: Any) -> Tensor:
        """For each of its items, whether that equals `item`."""
        if fields := self._fields():
            kind: Any = list if fields[0] is _ListItem else tuple
            if not isinstance(item, kind) or len(item) != len(fields[1]):
                _refuse("looks for an item of another kind in")
            return torch.stack([x.matches(y) for x, y in zip(fields[1], item, strict=True)]).all(0)
        rows, format = self._rows(None)
        is_narrow = isinstance(item, Tensor) and item.is_floating_point()
        if format.rank is None:
            rows = rows.to(item.dtype if is_narrow else torch.float64)
        found: Tensor = rows == item
        return found

    def total(self, start: Any = 0) -> Any:
        rows, format = self._rows(None)
        if format.rank is None:
            return start + rows.sum().item()
        if format.rank:
            scalars.require(self.length > 0, "the sum of an empty list has no shape")
        return start + rows.sum(0, dtype=None if rows.dtype is torch.bool else rows.dtype)

    def as_tensor(self, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
        if fields := self._fields():
            scalars.require(self.length > 0, "torch.tensor of an empty list has another rank")
            return torch.stack([column.as_tensor(dtype) for column in fields[1]], 1)
        rows, format = self._rows(None)
        is_float = format.rank is None and format.dtype.is_floating_point
        if dtype is None and not format.dtype.is_floating_point:
            # Eager would give an empty list the default dtype.
            scalars.require(self.length > 0, "torch.tensor of an empty list needs a dtype")
        return rows.to(dtype or (torch.get_default_dtype() if is_float else format.dtype))

    def columns(self) -> "list[GrowingList] | None":
        """What `zip(*self)` gives, if its items are tuples or lists."""
        if not (fields := self._fields()):
            return None
        scalars.require(self.length > 0, "zip(*rows) of an empty list has no columns")
        return fields[1]

    def _fields(self) -> "tuple[type, list[GrowingList]] | None":
        """If its items are records, their kind and a list for each field."""
        parts = [Record.of(x, x) for x in self.parts]
        if not (first := common_record(parts)):
            return None
        columns = zip(*(x.fields for x in parts), strict=True)
        return first.kind, [GrowingList(self._log, x) for x in columns]

    def _as_index(self) -> Tensor:
        rows, format = self._rows(None)
        if format.rank is not None or format.dtype is not torch.int64:
            _refuse("indexes a tensor with other items than integers in")
        return rows

    def _tensors(self) -> list[Any]:
        return [x.rows if isinstance(x, Chunk) else x for x in self.parts]

    def _rows(self, axis: int | None) -> tuple[Tensor, ItemFormat]:
        self._log.require_fresh(self._tensors())
        found = common_format(self.parts, lambda _: True)
        if found is None or found.axis not in (None, axis):
            refuse(
                "needs the items of a list whose length depends on data, and they differ in shape",
                "give them one dtype and shape, or join them along the axis in which they differ",
            )
        format = ItemFormat(found.dtype, found.rank, axis)
        return torch.cat([format.rows(part) for part in self.parts]), format


@dataclass(frozen=True)
class StaleItem:
    """All that is left in a list which a `GrowingList` has replaced."""

    site: Site

    def refuse(self) -> NoReturn:
        action = "changes the length of a list while an expression holds it, in a branch on data"
        refuse(action, "make the call that changes it in a statement before", str(self.site))

    @classmethod
    def __torch_function__(cls, _func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        next(x for x in leaves([args, [*(kwargs or {}).values()]]) if type(x) is cls).refuse()


def _flattened(items: GrowingList) -> tuple[list[Any], GrowingList]:
    """PyTorch's own `tree_map` must pass it on whole. The model's would miss its items."""
    callers = (x.f_code.co_filename for x, _ in traceback.walk_stack(sys._getframe(1)))
    if not origins.is_framework_file(next(x for x in callers if "pytree" not in x)):
        _refuse("maps a function over")
    return [], items


torch_compat.register_container(GrowingList, _flattened, lambda _, items: items)


def parts_of(items: Iterable[Any]) -> tuple[Any, ...]:
    return items.parts if isinstance(items, GrowingList) else tuple(items)


def _refuse(action: str) -> NoReturn:
    refuse(
        f"{action} a list whose length depends on data",
        "only add and take items at its ends, index it, and give it to torch.stack, torch.cat or "
        "torch.tensor",
    )
