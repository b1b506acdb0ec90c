"""Merges the Python state at the ends of several paths into one, as phi nodes do in SSA form.

The values are compared in parallel. Containers and objects that are built alike are rebuilt, and
the tensors and numbers in which they differ become slots. A variable whose values have no common
form is left unbound, so that the model is only refused if it reads that variable.
"""

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow import markers, scalars, snapshots
from ingot.capture.flow.exits import Ending
from ingot.capture.flow.lists import (
    Chunk,
    GrowingList,
    Record,
    common_format,
    common_record,
    count_of,
)
from ingot.capture.flow.regions import Regions, TraceRegion
from ingot.capture.flow.signals import Mismatch, Site, StagingStop, UnmergedStop
from ingot.capture.flow.slots import DEAD, JoinSlot, VaryingSize
from ingot.capture.flow.snapshots import Snapshot, places_in
from ingot.capture.python.heap import Heap
from ingot.capture.python.observer import unobserved
from ingot.capture.python.places import ABSENT, MUTABLE, ContainerContents, Place, is_a, is_same
from ingot.capture.state import skeletons
from ingot.torch_compat import facts

_FLOAT32 = torch.finfo(torch.float32)

_Values: TypeAlias = Sequence[Any]
"""One for each path."""


@dataclass
class PathEnd:
    ending: Ending
    snapshot: Snapshot | None
    """None if the path raises."""
    region: TraceRegion


@dataclass(frozen=True)
class _Later:
    """A merged value that can only be made once the slots have their results."""

    make: Callable[[], Any]


class _DifferError(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason


class Merge:
    def __init__(
        self,
        paths: Sequence[PathEnd],
        start: TraceRegion,
        regions: Regions,
        heap: Heap,
        site: Site,
        choice: torch.SymBool | None = None,
    ) -> None:
        """What is older than the region `start` needs no slot, unless the paths differ in it.

        `choice` is the condition of the first path, if there are two.
        """
        self._choice = choice
        self._paths, self._start, self._regions = paths, start, regions
        self._heap, self._site = heap, site
        self._snapshots = [path.snapshot for path in paths]
        self.exits = frozenset().union(*(path.ending.exits for path in paths))
        self.unbound: dict[Place, Mismatch] = {}
        self.known_sizes: dict[VaryingSize, Any] = {}
        with regions.log.unchecked():
            while not self._plan():
                pass

    @property
    def form(self) -> Hashable:
        """Equal for two merges if their slots have the same places and types."""
        sizes: dict[VaryingSize, int] = {}

        def describe(size: Any) -> Any:
            if isinstance(size, VaryingSize):
                return "varying", sizes.setdefault(size, len(sizes))
            return torch_compat.expression(size)

        types = tuple((x.dtype, x.format, *map(describe, x.dims)) for x in self.slots)
        return tuple(self._visits), types, frozenset(self.unbound)

    def install(self, make: Callable[[int, list[Any]], Tensor]) -> Ending:
        """Makes each slot's result from its position and shape, and installs the merged state."""
        log, sizes = self._regions.log, self.known_sizes
        for position, slot in enumerate(self.slots):
            dims = (
                sizes.get(x, markers.NEW_SIZE) if isinstance(x, VaryingSize) else x
                for x in slot.dims
            )
            slot.result = make(position, list(dims))
            for axis, size in enumerate(slot.dims):
                if isinstance(size, VaryingSize) and size not in sizes:
                    self._regions.trust(sizes.setdefault(size, slot.result.shape[axis]))
            if slot.is_memory:
                log.assign(slot.values[0], slot.result)
        for place in self._older_places.keys() - self._heap.given:
            self._heap.load(place)  # A path that leaves it alone passes on what it held.
        snapshots.assign({place: self._built(x) for place, x in self._assigned.items()})
        if len(self.exits) < 2:
            return Ending.of(*self.exits)
        return Ending(self.exits, self.slots[0].result.item())

    def ambiguous_objects(self) -> list[Any]:
        """The mutable objects whose aliases depend on the path. The model must not change them."""
        uses = collections.Counter(x for key in self._objects for x in set(key) if x != id(DEAD))
        uses.update(self._absorbed)
        identities, found = self._regions.log.identities, []
        for key, (values, merged) in self._objects.items():
            sources, is_shared = [x for x in values if x is not DEAD], any(uses[x] > 1 for x in key)
            if merged is not sources[0]:
                was_shared = identities.add(merged, sources, self._site, is_shared)
                # A loop passes its list on from round to round, and the old names are gone.
                is_shared |= was_shared and type(merged) is not GrowingList
            found += [merged, *sources] if is_shared else []
        return found

    def replaced_lists(self) -> list[list[Any]]:
        """The lists in whose place every name now has a `GrowingList`."""
        pairs = (
            ({id(x): x for x in values if x is not DEAD}, merged)
            for values, merged in self._objects.values()
        )
        grown = ([*sources.values()] for sources, merged in pairs if type(merged) is GrowingList)
        return [x[0] for x in grown if len(x) == 1 and type(x[0]) is list]

    @unobserved
    def _plan(self) -> bool:
        """Returns False if it has found another variable to leave unbound, and must start again."""
        self.slots: list[JoinSlot] = []
        self._visits: list[Hashable] = []
        self._leaves: dict[Hashable, tuple[int, _Later]] = {}
        self._objects: dict[tuple[int, ...], tuple[_Values, Any]] = {}
        self._absorbed: set[int] = set()
        """The `id` of each list that has become a row of another."""
        self._assigned: dict[Place, Any] = {}
        self._made: dict[_Later, Any] = {}
        self._integers: dict[JoinSlot, VaryingSize] = {}
        live = [x for x in self._snapshots if x]
        if len(self.exits) > 1:
            statuses = [x.ending.status if x.snapshot else DEAD for x in self._paths]
            self.slots.append(JoinSlot(torch.int64, [], statuses))
        written = {k: x.tensor for path in self._paths for k, x in path.region.writes.items()}
        for memory, tensor in written.items():
            self._visits.append(memory)
            values = [tensor] * len(self._paths)
            self.slots.append(JoinSlot(tensor.dtype, list(tensor.shape), values, is_memory=True))
        originals = {place: value for x in live for place, value in x.originals.items()}
        self._older_places = {place: None for x in live for place in x.changed}
        for place in self._older_places:
            values = self._each(lambda x, at=place: x.changed.get(at, originals.get(at)))
            self._require(place.path, lambda at=place, x=values: self._place(at, x, (at,)))
        for value in live[0].held if live else ():
            self._require("an object", lambda x=value: self._held(x))
        for place in {place: None for x in live for place in x.variables}:
            try:
                values = self._each(lambda x, at=place: x.variables.get(at, DEAD))
                self._place(place, [ABSENT] if place in self.unbound else values, (place,))
            except _DifferError as error:
                self.unbound[place] = Mismatch(self._site, place.path, error.reason)
                return False
        sizes = {x for slot in self.slots for x in slot.dims if isinstance(x, VaryingSize)}
        self._integers = {slot: x for slot, x in self._integers.items() if x in sizes}
        self._visits += (at for at, slot in enumerate(self.slots) if slot in self._integers)
        self.slots = [slot for slot in self.slots if slot not in self._integers]
        return True

    def _each(self, read: Callable[..., Any]) -> list[Any]:
        return [read(x) if x else DEAD for x in self._snapshots]

    def _require(self, subject: str, merge: Callable[..., None]) -> None:
        try:
            merge()
        except _DifferError as error:
            raise UnmergedStop(Mismatch(self._site, subject, error.reason)) from None

    def _held(self, value: Any) -> None:
        if is_a(value, Tensor) or scalars.dtype_of(value):
            return
        if self._value(self._each(lambda _: value), ("held", id(value))) is not value:
            raise SharedListStop(self._site)

    def _place(self, place: Place, values: _Values, at: tuple[Any, ...]) -> None:
        live = [x for x in values if x is not DEAD]
        if isinstance(place, ContainerContents):
            _require_same_keys(place, live)
            if place.key in (np.ndarray, bytearray, set):
                self._assigned[place] = live[0]
                return
        self._assigned[place] = self._value(values, at)

    def _value(self, values: _Values, at: tuple[Any, ...]) -> Any:
        if not (live := [x for x in values if x is not DEAD]):
            return DEAD
        first, *others = live
        if any(x is ABSENT for x in live) and not all(x is ABSENT for x in live):
            raise _DifferError("is set on some paths only")
        if all(is_a(x, Tensor) or scalars.dtype_of(x) for x in live):
            return self._leaf(values, at)
        if all(type(x) in (list, GrowingList) for x in live) and self._is_growing(values):
            return self._object(values, at, self._growing_list)
        if any(type(x) is not type(first) for x in others):
            kinds = dict.fromkeys(map(_kind, live))
            raise _DifferError(f"is {' or '.join(kinds)}")
        if is_a(first, tuple):
            return self._tuple(values, at)
        is_recorded = any(x and id(first) in x.contents for x in self._snapshots)
        if is_recorded and not any(map(self._heap.knows, live)):
            return self._object(values, at, self._mutable)
        if not all(is_same(first, x) for x in others):
            raise _DifferError(f"is one {type(first).__name__} or another")
        positions = [
            x.positions[id(first)] for x in self._snapshots if x and id(first) in x.positions
        ]
        if any(position != positions[0][1] for _, position in positions):
            raise _DifferError("is an iterator that advances on some paths only")
        return first

    def _tuple(self, values: _Values, at: tuple[Any, ...]) -> Any:
        first, *others = (x for x in values if x is not DEAD)
        if any(len(x) != len(first) for x in others):
            raise _DifferError("differs in length")
        items = [
            self._value([x if x is DEAD else x[index] for x in values], (*at, index))
            for index in range(len(first))
        ]
        if all(new is old for new, old in zip(items, first, strict=True)):
            return first
        make = getattr(type(first), "_make", type(first))

        def merged() -> Any:
            made = make(list(map(self._built, items)))
            self._regions.log.identities.add(made, [first, *others], self._site, is_shared=False)
            return made

        return _Later(merged)

    def _object(self, values: _Values, at: tuple[Any, ...], merge: Callable[..., None]) -> Any:
        """Merges mutable objects: in place if they are one, and otherwise into a new one."""
        key = tuple(map(id, values))
        first, *others = (x for x in values if x is not DEAD)
        is_list = merge == self._growing_list
        is_one = all(x is first for x in others) and is_list == (type(first) is GrowingList)
        if is_one:  # Its contents count on all paths that can reach it, by whatever name.
            values = self._each(lambda x: first if id(first) in x.contents else DEAD)
            key = tuple(map(id, values))
        if is_new := key not in self._objects:
            made = first if is_one else GrowingList(self._regions.log) if is_list else _empty(first)
            self._objects[key] = values, made
        if not is_one:
            self._visits.append((at, list(self._objects).index(key)))
        if is_new:
            merge(self._objects[key][1], values, at)
        return self._objects[key][1]

    def _contents(self, values: _Values) -> list[Any]:
        pairs = list(zip(self._snapshots, values, strict=True))
        if any(taken and x is not DEAD and id(x) not in taken.contents for taken, x in pairs):
            raise _DifferError("is held by an iterator on some paths only")
        return [DEAD if x is DEAD or not taken else taken.contents[id(x)][1] for taken, x in pairs]

    def _mutable(self, merged: Any, values: _Values, at: tuple[Any, ...]) -> None:
        contents = self._contents(values)
        for index, place in enumerate(places_in(merged)):
            self._place(place, [x if x is DEAD else x[index] for x in contents], (*at, index))

    def _parts(self, values: _Values) -> list[Any]:
        """The items and chunks of a list on each path."""
        if any(map(self._heap.knows, values)):
            raise _DifferError("is a list that outlives the call, and differs in length")
        return [DEAD if x is DEAD else x[0] for x in self._contents(values)]

    def _is_growing(self, values: _Values) -> bool:
        if any(type(x) is GrowingList for x in values):
            return True
        if any(map(self._heap.knows, values)):
            return False
        return len({len(x) for x in self._parts(values) if x is not DEAD}) > 1

    def _growing_list(self, merged: GrowingList, values: _Values, at: tuple[Any, ...]) -> None:
        parts = list(map(self._with_records, self._snapshots, self._parts(values)))
        live, shared = [x for x in parts if x is not DEAD], 0
        for first, *others in zip(*live, strict=False):
            if not all(is_same(first, x) for x in others) or not self._is_older(first):
                break
            shared += 1
        kept, tails = live[0][:shared], [x if x is DEAD else x[shared:] for x in parts]
        for item in (x for x in kept if not isinstance(x, Chunk | Record)):
            self._held(item)
        (place,) = places_in(merged)
        if not any(tail is not DEAD and tail for tail in tails):
            self._assigned[place] = kept
            return
        chunk = self._chunk(tails, (*at, shared))
        self._assigned[place] = _Later(lambda: (*kept, chunk.make()))

    def _with_records(self, snapshot: Snapshot | None, parts: Any) -> Any:
        def converted(part: Any) -> Any:
            if not (snapshot and isinstance(part, list)):
                return Record.of(part, part)
            fields = snapshot.contents[id(part)][1][0] if id(part) in snapshot.contents else ()
            self._absorbed.add(id(part))
            return Record.of(part, fields)

        return parts if parts is DEAD else tuple(map(converted, parts))

    def _chunk(self, tails: _Values, at: tuple[Any, ...]) -> _Later:
        """Merges the parts that a list has gained on each path into one."""
        added = [part for tail in tails if tail is not DEAD for part in tail]
        if first := common_record(added):
            fields = [
                self._chunk([x if x is DEAD else [y.fields[n] for y in x] for x in tails], (*at, n))
                for n in range(len(first.fields))
            ]
            return _Later(lambda: Record(first.kind, tuple(x.make() for x in fields)))
        if (format := common_format(added, self._is_older)) is None:
            raise _DifferError("is a list that differs in length, of items that are not alike")

        def totals(size: Callable[[Any], Any]) -> list[Any]:
            return [DEAD if x is DEAD else sum(map(size, x)) for x in tails]

        rows = VaryingSize(_formulas(totals(format.row_count)))
        slot = JoinSlot(format.dtype, [rows, *format.row_shape(added[0])], tails, format)
        self._visits.append((at, len(self.slots)))
        self.slots.append(slot)
        count = None if format.axis is None else self._leaf(totals(count_of), (*at, "count"))

        def chunk() -> Chunk:
            items = slot.result.shape[0] if count is None else self._built(count)
            return Chunk(format, slot.result, items)

        return _Later(chunk)

    def _is_older(self, value: Any) -> bool:
        if isinstance(value, Record):
            return all(map(self._is_older, value.fields))
        return self._regions.is_older(
            value.rows if isinstance(value, Chunk) else value, self._start
        )

    def _leaf(self, values: _Values, at: tuple[Any, ...]) -> Any:
        live = [x for x in values if x is not DEAD]
        key = tuple(map(_identity, values))
        if len(set(map(_identity, live))) == 1 and self._is_older(live[0]):
            return live[0]
        if (integer := self._by_input_sizes(values)) is not None:
            return integer
        if key not in self._leaves:
            tensors = [x for x in live if isinstance(x, Tensor)]
            slot, later = self._tensor(values, tensors) if tensors else self._number(values, live)
            self._leaves[key] = len(self.slots), later
            self.slots.append(slot)
        self._visits.append((at, self._leaves[key][0]))
        return self._leaves[key][1]

    def _by_input_sizes(self, values: _Values) -> Any:
        """One formula for an integer, if the inputs' sizes decide it. That is no data size."""
        if self._choice is None or any(scalars.dtype_of(x) is not torch.int64 for x in values):
            return None
        common = facts.common_integer(self._choice, *values)  # As after `if n != m: n = m`.
        if common is not None and not facts.is_from_data(common):
            return common
        return facts.chosen_size(self._choice, *values)

    def _tensor(self, values: _Values, tensors: Sequence[Tensor]) -> tuple[JoinSlot, _Later]:
        first = tensors[0]
        live = [x for x in values if x is not DEAD]
        if not all(_fits(x, first) for x in live):
            raise _DifferError(f"is {' or '.join(dict.fromkeys(map(_kind, live)))}")
        dims = []
        for axis, size in enumerate(first.shape):
            sizes = [x if x is DEAD else x.shape[axis] for x in values]
            # A formula such as `n - 1` may be negative on a path that has no such tensor.
            formulas = set(_formulas(sizes))
            is_valid = len(formulas) == 1 or all(x is DEAD or x.is_Atom for x in formulas)
            if len(formulas - {DEAD}) > 1 or not (is_valid and self._is_older(size)):
                size = self._by_input_sizes(sizes)
            dims.append(VaryingSize(_formulas(sizes)) if size is None else size)
        slot, log = JoinSlot(first.dtype, dims, values), self._regions.log
        is_mixed = len(tensors) < len(live) or any(map(log.ambiguities.of, tensors))
        may_be_int = first.is_floating_point() and any(map(self._may_be_int, live))
        is_dense = all(facts.is_dense(x) for x in tensors) and log.memories(tensors).isdisjoint(
            log.ambiguities.layouts
        )
        self._visits.append((is_mixed, may_be_int, is_dense))
        if first.dtype is torch.float32 and any(map(self._loses_digits, live)):
            log.ambiguities.rounded.add(self._site)

        def make() -> Any:
            if is_mixed:
                log.ambiguities.add(slot.result, self._site, may_be_int)
            if not is_dense:
                log.ambiguities.layouts[torch_compat.memory_id(slot.result)] = self._site
            return slot.result

        return slot, _Later(make)

    def _loses_digits(self, leaf: Any) -> bool:
        ambiguities = self._regions.log.ambiguities
        if found := ambiguities.of(leaf):
            return found[0] in ambiguities.rounded
        return type(leaf) is float and math.isfinite(leaf) and float(np.float32(leaf)) != leaf

    def _may_be_int(self, leaf: Any) -> bool:
        found = self._regions.log.ambiguities.of(leaf)
        return scalars.dtype_of(leaf) is torch.int64 or bool(found and found[1])

    def _number(self, values: _Values, live: _Values) -> tuple[JoinSlot, _Later]:
        dtypes = {scalars.dtype_of(x) for x in live}
        if torch.bool in dtypes and len(dtypes) > 1:
            raise _DifferError("is a bool or another number")
        dtype = next(x for x in (torch.float64, torch.int64, torch.bool) if x in dtypes)
        may_be_int = dtype is torch.float64 and any(map(self._may_be_int, live))
        slot = JoinSlot(dtype, [], values)
        is_natural = dtypes == {torch.int64} and all(map(scalars.is_natural, live))
        self._visits.append((is_natural, may_be_int))
        if dtypes == {torch.int64}:  # If a tensor has this size on every path, it has the number.
            self._integers[slot] = VaryingSize(_formulas(values))

        def make() -> Any:
            if slot in self._integers:
                return self.known_sizes[self._integers[slot]]
            number = slot.result.item()
            if may_be_int:
                self._regions.log.ambiguities.add(number, self._site, may_be_int)
            return self._regions.trust(number) if is_natural else number

        return slot, _Later(make)

    def _built(self, merged: Any) -> Any:
        if isinstance(merged, _Later) and merged not in self._made:
            self._made[merged] = merged.make()
        return self._made[merged] if isinstance(merged, _Later) else merged


class SharedListStop(StagingStop):
    """A list has to become a `GrowingList`, but a caller's frame or a closed object holds it."""

    def __init__(self, site: Site) -> None:
        super().__init__(
            "changes the length of a list that other code holds, in a branch or loop on data",
            "collect the items in a list of the function's own, and return that",
            str(site),
        )


def _identity(leaf: Any) -> Hashable:
    if leaf is DEAD or isinstance(leaf, Tensor):
        return id(leaf)
    is_symbolic = isinstance(leaf, torch_compat.Symbolic)
    return scalars.dtype_of(leaf), torch_compat.expression(leaf) if is_symbolic else repr(leaf)


def _formulas(sizes: _Values) -> tuple[Any, ...]:
    return tuple(x if x is DEAD else torch_compat.expression(x) for x in sizes)


def _fits(leaf: Any, tensor: Tensor) -> bool:
    """A number fits a tensor without axes, if that holds it and computes as it does."""
    if isinstance(leaf, Tensor):
        return (leaf.dtype, leaf.ndim) == (tensor.dtype, tensor.ndim)
    dtype = scalars.dtype_of(leaf)
    if tensor.ndim:
        return False
    if tensor.dtype is torch.float32 and type(leaf) is float:
        return leaf == 0 or not math.isfinite(leaf) or _FLOAT32.tiny < abs(leaf) < _FLOAT32.max
    if tensor.dtype.is_floating_point and type(leaf) is int:
        return abs(leaf) <= 1 / torch.finfo(tensor.dtype).eps
    return tensor.dtype is dtype


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of rank {value.ndim}"
    if scalars.dtype_of(value):
        return "a number"
    return "None" if value is None else f"a {type(value).__name__}"


def _require_same_keys(place: ContainerContents, contents: _Values) -> None:
    """Only values can differ, not a dict's keys, nor what a set or an array holds."""
    if place.key in (np.ndarray, bytearray, set) or issubclass(place.key, dict):
        step = 2 if issubclass(place.key, dict) else 1
        if not all(is_same(contents[0][::step], x[::step]) for x in contents):
            raise _DifferError("has other keys, attributes or elements on some paths")


def _empty(like: Any) -> Any:
    kind: Any = type(like)
    if kind is collections.deque:
        return kind(maxlen=like.maxlen)
    if kind is collections.defaultdict:
        return kind(like.default_factory)
    if is_a(like, np.ndarray):
        return like.copy()
    if (
        not is_a(like, MUTABLE)
        and kind.__new__ is not object.__new__
        and not skeletons.can_split(like)
    ):
        raise _DifferError(f"is one {kind.__name__} or another")
    base: Any = next((x for x in MUTABLE if is_a(like, x)), kind)
    return base.__new__(kind)
