"""Decides which values are stored, and which stored values share a loop nest.

The walk goes from the last node to the first, so that when it reaches a value it knows every index
at which any kernel needs it. The value is inlined there if that repeats little work. A statement
is hoisted out of the loops that it does not depend on, so a row's maximum is not repeated for
each element, and softmax and the norms become one kernel with no pattern written for them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ingot.ir import access, indexing, layout, sizes
from ingot.ir.graph import Graph, Node, Value
from ingot.ir.hot_ops import HotOp
from ingot.ir.indexing import Index
from ingot.ir.layout import Orders
from ingot.ir.plan import can_fail
from ingot.ir.primitives import (
    Argsort,
    Concat,
    Constant,
    Full,
    Iota,
    Primitive,
    Reduce,
    Scan,
    Scatter,
    View,
)
from ingot.ir.sizes import Quotient, Symbol
from ingot.passes.fusion.estimates import COST_TO_REPEAT, COST_TO_REREAD, Estimates, Sequential
from ingot.passes.fusion.find_epilogues import find_epilogues
from ingot.passes.fusion.groups import Access, Group, GroupKind, Level

_MANY_REPEATS = 256
_FEW_RESULTS = 128
_MOST_ACCESSES = 16
_MOST_NODES = 96
_MOST_STORES = 8
_MOST_INDEX_ATOMS = 100
_MOST_ROW_BYTES = 1 << 18
_SIBLINGS_TRIED = 4


@dataclass(frozen=True)
class Fusion:
    units: list[Group | Node]
    """Kernels, and nodes that are steps of their own, in the order in which they run."""
    reasons: dict[Value, str]
    """Why each computed value is stored."""


@dataclass(frozen=True)
class _Inlining:
    """How a kernel can compute a value itself."""

    hoisted: tuple[Level, ...] = ()
    row: tuple[int, ...] | None = None
    """If it is staged, the axes of a row."""


def fuse(graph: Graph, orders: Orders, traffic_cost: int) -> Fusion:
    """`traffic_cost` is that of storing an element and loading it again, in additions."""
    return _Fuser(graph, orders, traffic_cost).run()


class _Fuser:
    def __init__(self, graph: Graph, orders: Orders, traffic_cost: int) -> None:
        self.graph, self.orders = graph, orders
        self.limits = _read_before_overwritten(graph)
        epilogues = find_epilogues(graph, orders, self.limits)
        self.tails = {epilogue.tail for epilogue in epilogues}
        self.in_epilogue = {node for epilogue in epilogues for node in epilogue.nodes[:-1]}
        self.needs: defaultdict[Value, dict[Group, dict[Index | None, float]]] = defaultdict(dict)
        """For each kernel that needs a value, the fields of each `Access` to it."""
        self.pinned = dict.fromkeys(graph.results, len(graph.nodes))
        """Values that must be in memory, with the place by which they must be there."""
        self.groups: list[Group] = []
        self.reasons: dict[Value, str] = {}
        self.estimates = Estimates(graph, self.tails, traffic_cost)

    def run(self) -> Fusion:
        units: dict[int, Group | Node] = {}
        for place, node in reversed(list(enumerate(self.graph.nodes))):
            if not isinstance(node.op, Primitive):
                units[place] = node
                self.pinned.update(dict.fromkeys(node.reads, place))
            elif not isinstance(node.op, Constant):
                self._decide(node, place)
        units.update((group.place, group) for group in self.groups)
        return Fusion([units[place] for place in sorted(units)], self.reasons)

    def _decide(self, node: Node, place: int) -> None:
        value = node.output
        needs = {
            group: [Access(index, share) for index, share in shares.items()]
            for group, shares in self.needs.pop(value, {}).items()
        }
        if not needs and value not in self.pinned and not node.has_effect:
            return
        if isinstance(node.op, View | Full | Iota) or node in self.in_epilogue:
            for group, accesses in needs.items():
                self._inline(node, group, accesses, _Inlining())
            return
        if reason := self._reason_for_own_kernel(node):
            self.reasons[value] = reason
            self._start_group(node, place)
            return
        ways = {group: self._way(node, group, needs[group]) for group in needs}
        obstacles = [way for way in ways.values() if isinstance(way, str)]
        if value in self.pinned or node.has_effect:
            obstacles.insert(0, "it is a result, a check, or used by control flow or custom C")
        limit = self.limits.get(node, len(self.graph.nodes))
        if any(group.place >= limit for group in needs):
            obstacles.append("what it reads is written over before it is needed")
        if len(needs) > 1 and not self.estimates.worth_duplicating(value, len(needs)):
            obstacles.append("several kernels need it")
        if not obstacles:
            for group, way in ways.items():
                assert isinstance(way, _Inlining)
                self._inline(node, group, needs[group], way)
            return
        self.reasons[value] = obstacles[0]
        deadline = min(self.pinned.get(value, limit), limit)
        first = min(needs, key=lambda group: group.place, default=None)
        if first and first.place < deadline:
            deadline, way, accesses = first.place, ways[first], needs[first]
            if isinstance(way, _Inlining) and self._store_on_the_way(value, first, accesses):
                self._inline(node, first, accesses, way)
                return
        if sibling := self._sibling(node, deadline):
            self._store(node, sibling)
        else:
            self._start_group(node, place)

    def _reason_for_own_kernel(self, node: Node) -> str | None:
        if node.output in self.tails:
            return "what follows cannot run in its epilogue, a tile at a time"
        if isinstance(node.op, Sequential):
            return "its elements are computed in order"
        pieces = access.pieces(node) if isinstance(node.op, Concat) else []
        if not all(sizes.at_most(piece.start + 1, piece.stop) for piece in pieces):
            return "it joins pieces that may be empty"
        return None

    def _way(self, node: Node, group: Group, accesses: Sequence[Access]) -> _Inlining | str:
        """How `group` can compute the node's value itself, or why it should not."""
        value = node.output
        indices = [each.index for each in accesses if each.index is not None]
        if len(indices) < len(accesses):
            return "a library call or a lookup needs it in memory"
        if group.size >= _MOST_NODES:
            return "the kernel that needs it is large enough"
        if max(sum(map(sizes.complexity, index)) for index in indices) > _MOST_INDEX_ATOMS:
            return "its index is too intricate"
        if group.kind is GroupKind.EPILOGUE and (
            isinstance(node.op, Reduce | Concat) or can_fail(node)
        ):
            return "an epilogue cannot compute it"
        if isinstance(node.op, Concat):
            tensors = sum(not isinstance(piece.op, Full) for piece in node.inputs)
            if tensors > 2 and not all(_is_cut(node, index) for index in indices):
                return "all of its pieces would be read for each element"
        reduces = isinstance(node.op, Reduce)
        if reduces and len(accesses) > 1:
            return "it is a reduction that is needed in several places"
        if self._crosses(node, group):
            return "it reduces along rows where another reduces across them, or the reverse"
        is_partial = sizes.typical(value.type.numel) > sizes.typical(sizes.product(group.domain))
        if is_partial and self._along_rows(node) is not None and _is_narrow(group):
            return "the kernel that needs it has too few results to share it among threads"
        if is_partial and self._along_rows(node) is False:
            return "threads share it better by rows"
        levels = [group.level(index) for index in indices]
        trips = sum(
            a.share * group.trips(x, reduces) for a, x in zip(accesses, levels, strict=True)
        )
        allowed = 1.01 * max(1, sizes.typical(value.type.numel))
        cost = self.estimates.cost(value)
        few = len(accesses) <= _MOST_ACCESSES
        if trips > _MANY_REPEATS * allowed and any(map(_divides_its_index, node.inputs)):
            return "inlining would break up the loop that repeats it"
        if few and cost <= COST_TO_REREAD:
            return _Inlining()
        if few and trips <= allowed:
            return _Inlining(tuple(level for level in levels if group.can_hoist(level, reduces)))
        if len(accesses) > 1 and (staging := self._staging(value, group, indices, allowed)):
            return staging
        return _Inlining() if few and cost <= COST_TO_REPEAT else "inlining would repeat its work"

    def _along_rows(self, node: Node) -> bool | None:
        """For a large reduction, or the second step of one, whether it runs along rows."""
        if not isinstance(node.op, Reduce):
            return None
        if (first := node.inputs[0].node) and self._along_rows(first) is False:
            return False
        is_large = sizes.typical(node.inputs[0].type.numel) >= layout.LARGE_REDUCTION
        return layout.runs_along_rows(node.op, node.inputs[0], self.orders) if is_large else None

    def _crosses(self, node: Node, group: Group) -> bool:
        return {self._along_rows(node), group.along_rows} == {True, False}

    def _staging(
        self, value: Value, group: Group, indices: Sequence[Index], allowed: float
    ) -> _Inlining | None:
        """A row of scratch memory, if the accesses agree outside it and a reduction walks it."""
        row = tuple(axis for axis in range(value.rank) if len({x[axis] for x in indices}) > 1)
        level = group.level(at for axis, at in enumerate(indices[0]) if axis not in row)
        length = sizes.typical(sizes.product(value.shape[axis] for axis in row))
        walked = any(not group.level(index) <= group.innermost | level for index in indices)
        fits = length * sizes.typical(value.type.nbytes) <= _MOST_ROW_BYTES * allowed
        if row and walked and fits and group.can_hoist(level, reorder=False):
            return _Inlining((level,), row) if group.trips(level) * length <= allowed else None
        return None

    def _inline(self, node: Node, group: Group, accesses: Sequence[Access], way: _Inlining) -> None:
        group.nodes.add(node)
        if (along_rows := self._along_rows(node)) is not None:
            group.along_rows = along_rows
        group.size += not isinstance(node.op, View | Full)
        for level in way.hoisted:
            group.hoist(level)
        if way.row is not None:
            group.staged[node.output] = way.row
            extents = {axis: node.output.shape[axis] for axis in way.row}
            counters = group.open_loops(way.hoisted[0], extents)
            fixed = enumerate(accesses[0].index or ())
            accesses = [Access(tuple(counters.get(axis, at) for axis, at in fixed))]
        for each in accesses:
            for operand, needed in self._operand_accesses(node, group, each):
                shares = self.needs[operand].setdefault(group, {})
                shares[needed.index] = min(1, shares.get(needed.index, 0) + needed.share)
                group.needed.add(operand)

    def _operand_accesses(self, node: Node, group: Group, at: Access) -> list[tuple[Value, Access]]:
        if at.index is None or isinstance(node.op, HotOp):
            return [(operand, Access(None)) for operand in node.inputs]
        if isinstance(node.op, Scatter):
            return [(node.inputs[0], Access(None)), *((x, at) for x in node.inputs[1:])]
        reduced = node.op.axes if isinstance(node.op, Reduce) else ()
        extents = {axis: node.inputs[0].shape[axis] for axis in reduced}
        counters = group.open_loops(group.level(at.index), extents) if reduced else {}
        operands = list(access.operand_indices(node, at.index, lambda axis, _: counters[axis]))
        shared = isinstance(node.op, Concat) and len(operands) > 1 and _is_cut(node, at.index)
        whole = max(1, sizes.typical(node.output.type.numel)) if shared else 1
        return [
            (x, Access(index, at.share * (sizes.typical(x.type.numel) / whole if shared else 1)))
            for x, index in operands
        ]

    def _store_on_the_way(self, value: Value, group: Group, accesses: Sequence[Access]) -> bool:
        """Has `group` store `value` too, if it computes each element of it exactly once."""
        if group.kind is not GroupKind.OPEN or len(group.stores) >= _MOST_STORES:
            return False
        for each in accesses:
            assert each.index is not None
            spanned = [(at, n) for at, n in zip(each.index, value.shape, strict=True) if n != 1]
            level = frozenset(at for at, n in spanned if isinstance(at, Symbol) and at.extent == n)
            others = (symbol.extent for symbol in group.innermost - level)
            covers = len(level) == len(spanned) and level <= group.innermost
            never_empty = all(size is not None and sizes.at_most(1, size) for size in others)
            if covers and never_empty and group.can_hoist(level, reorder=False):
                group.hoist(level)
                group.stores[value] = each.index
                return True
        return False

    def _sibling(self, node: Node, deadline: int) -> Group | None:
        """A kernel that runs in time, loops over the same shape, and loads some of the same."""
        value = node.output
        for group in reversed(self.groups[-_SIBLINGS_TRIED:]):
            room = len(group.stores) < _MOST_STORES and group.size < _MOST_NODES // 2
            alike = (group.domain, group.order) == (value.shape, self.orders[value])
            related = not group.sources.isdisjoint(self.estimates.sources[value])
            is_free = group.kind is GroupKind.OPEN and group.place < deadline and room
            if is_free and alike and related and not self._crosses(node, group):
                return group
        return None

    def _start_group(self, node: Node, place: int) -> None:
        value = node.output
        shape, order = value.shape, self.orders[value]
        if isinstance(node.op, Scatter):
            shape = node.inputs[1].shape
            order = layout.row_major(shape)
        elif isinstance(node.op, Scan | Argsort):
            shape, along = node.inputs[0].shape, node.op.axis
            order = tuple(sorted(layout.row_major(shape), key=lambda axis: axis == along))
        kind = GroupKind.CLOSED if self._reason_for_own_kernel(node) else GroupKind.OPEN
        self.groups.append(
            Group(place, GroupKind.EPILOGUE if value in self.tails else kind, shape, order)
        )
        self._store(node, self.groups[-1])

    def _store(self, node: Node, group: Group) -> None:
        index = indexing.axes(group.domain)
        group.stores[node.output] = index
        group.sources.update(self.estimates.sources.get(node.output, ()))
        self._inline(node, group, [Access(index)], _Inlining())


def _read_before_overwritten(graph: Graph) -> dict[Node, int]:
    """For each node that reads the base of a scatter, the place of that scatter."""
    ends = {x.inputs[0]: at for at, x in enumerate(graph.nodes) if isinstance(x.op, Scatter)}
    limits = {}
    for node in graph.nodes if ends else ():
        sources = (layout.beneath(value)[0] for value in node.inputs)
        if found := [ends[source] for source in sources if source in ends]:
            limits[node] = min(found)
    return limits


def _is_narrow(group: Group) -> bool:
    return sizes.typical(sizes.product(group.domain)) < _FEW_RESULTS


def _divides_its_index(value: Value) -> bool:
    index = value.op.index if isinstance(value.op, View) else ()
    return any(isinstance(atom, Quotient) for at in index for atom in sizes.atoms(at))


def _is_cut(concat: Node, index: Index) -> bool:
    """Whether one loop moves along the joined axis, so that it can be cut at the pieces' edges."""
    assert isinstance(concat.op, Concat)
    return sum(s.extent is not None for s in sizes.symbols(index[concat.op.axis])) <= 1
