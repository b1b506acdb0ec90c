"""Decides which values are stored, and which stored values share a loop nest.

The walk goes from the last node to the first, so that when it reaches a value it knows every index
at which any kernel needs it. The value is inlined there if that repeats little work. A statement
is hoisted out of the loops that it does not depend on, so a row's maximum is not repeated for
each element, and softmax and the norms become one kernel with no pattern written for them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ingot.ir import access, indexing, layout, sizes
from ingot.ir.graph import Graph, Node, Value
from ingot.ir.hot import HotOp
from ingot.ir.indexing import Index
from ingot.ir.layout import Orders
from ingot.ir.plan import can_fail
from ingot.ir.primitives import (
    Check,
    Concat,
    Constant,
    Elementwise,
    Full,
    Iota,
    Primitive,
    Ranking,
    Reduce,
    Scan,
    Scatter,
    Sequential,
    View,
)
from ingot.ir.sizes import Symbol
from ingot.passes.fusion.estimates import Estimates
from ingot.passes.fusion.find_epilogues import find_epilogues
from ingot.passes.fusion.groups import MOST_NODES, Access, Direction, Group, GroupKind
from ingot.passes.fusion.inlining import (
    Inline,
    MustStore,
    can_cut_loop,
    choose_inlining,
    direction_of,
)

_MOST_STORES = 8
_SIBLINGS_TRIED = 4
_FEWEST_PADDED = 1 << 12
_COST_BY_LANES = 32
_MOST_SCATTERED_PIECES = 2

_Choices: TypeAlias = Mapping[Group, Inline | MustStore]


@dataclass(frozen=True)
class Fusion:
    units: list[Group | Node]
    """Kernels, and nodes that are steps of their own, in the order in which they run."""
    reasons: dict[Value, str]
    """Why each computed value is stored."""


def fuse(graph: Graph, orders: Orders, traffic_cost: int) -> Fusion:
    """Groups nodes into kernels. `traffic_cost` prices a store and a reload, in additions."""
    return _Fuser(graph, orders, traffic_cost).run()


class _Fuser:
    def __init__(self, graph: Graph, orders: Orders, traffic_cost: int) -> None:
        self.graph, self.orders, self.traffic_cost = graph, orders, traffic_cost
        self.limits = _read_before_overwritten(graph)
        epilogues = find_epilogues(graph, orders, self.limits)
        self.tails = {epilogue.tail for epilogue in epilogues}
        self.in_epilogue = {node for epilogue in epilogues for node in epilogue.nodes[:-1]}
        self.needs: defaultdict[Value, dict[Group, dict[Index | None, float]]] = defaultdict(dict)
        """For each kernel that needs a value, the share of its loops that reads each index."""
        self.pinned = dict.fromkeys(graph.results, len(graph.nodes))
        """Values that must be in memory, with the place by which they must be there."""
        self.last_for_checks = len(graph.nodes)
        """The last place for a check, so that it fails before what it may be there to prevent."""
        self.groups: list[Group] = []
        self.reasons: dict[Value, str] = {}
        self.estimates = Estimates(graph, self.tails, traffic_cost)

    def run(self) -> Fusion:
        units: dict[int, Group | Node] = {}
        for place, node in reversed(list(enumerate(self.graph.nodes))):
            if not isinstance(node.op, Primitive):
                units[place] = node
                self.pinned.update(dict.fromkeys(node.reads, place))
                self.last_for_checks = place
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
                self._inline(node, group, accesses, Inline())
            return
        if isinstance(node.op, Reduce) and node.op.accumulates:
            self.reasons[value] = "it is accumulated in memory"
            readers = (group.place for group in needs)
            self._accumulate(node, place, min((self._latest_place(node), *readers)))
            return
        if reason := self._reason_for_own_kernel(node):
            self.reasons[value] = reason
            self._start_group(node, place)
            return
        cost = self.estimates.cost(value)
        choices = {x: choose_inlining(node, x, needs[x], self.orders, cost) for x in needs}
        if reason := self._reason_to_store(node, choices) or self._ragged_lanes(node, needs):
            self.reasons[value] = reason
            self._place_store(node, place, needs, choices)
            return
        for group, choice in choices.items():
            assert isinstance(choice, Inline)
            self._inline(node, group, needs[group], choice)

    def _reason_to_store(self, node: Node, choices: _Choices) -> str | None:
        if node.output in self.pinned or node.has_effect:
            return "it is a result, a check, or used by control flow or custom C"
        for choice in choices.values():
            if isinstance(choice, MustStore):
                return choice.reason
        if any(group.place >= self._deadline(node) for group in choices):
            return "what it reads is written over before it is needed"
        if len(choices) > 1 and not self.estimates.worth_duplicating(node.output, len(choices)):
            return "several kernels need it"
        return None

    def _ragged_lanes(self, node: Node, needs: Mapping[Group, Sequence[Access]]) -> str | None:
        """Where windows slide along padded rows, each lane would have to choose its own piece."""
        value = node.output
        if not isinstance(node.op, Concat) or self.orders[value][-1:] != (node.op.axis,):
            return None
        indices = (x.index for accesses in needs.values() for x in accesses if x.index)
        is_cut = all(can_cut_loop(node, index) for index in indices)
        is_large = sizes.typical(value.type.numel) >= _FEWEST_PADDED
        pays = is_large and not is_cut and self.traffic_cost < _COST_BY_LANES
        return "windows slide over its pieces" if pays else None

    def _place_store(
        self, node: Node, place: int, needs: Mapping[Group, Sequence[Access]], choices: _Choices
    ) -> None:
        """Stores the value from its first reader, from a sibling, or from a new kernel."""
        value, deadline = node.output, self._latest_place(node)
        first = min(needs, key=lambda group: group.place, default=None)
        if first and first.place < deadline:
            deadline, choice, accesses = first.place, choices[first], needs[first]
            if isinstance(choice, Inline) and self._store_on_the_way(value, first, accesses):
                self._inline(node, first, accesses, choice)
                return
        if sibling := self._sibling(value, deadline, direction_of(node, self.orders)):
            self._store(node, sibling)
        else:
            self._start_group(node, place)

    def _accumulate(self, node: Node, place: int, deadline: int) -> None:
        """Stores a reduction from loops over its operand, in their own order."""
        (source,), op = node.inputs, node.op
        assert isinstance(op, Reduce)
        group = self._sibling(source, deadline, Direction.ALONG_ROWS)
        if not (group and group.accumulates and group.domain == source.shape):
            group = Group(place, GroupKind.OPEN, source.shape, layout.row_major(source.shape))
            group.start_accumulating()
            self.groups.append(group)
        group.nodes.add(node)
        group.stores[node.output] = tuple(x for at, x in enumerate(group.axes) if at not in op.axes)
        group.sources.update(self.estimates.sources[node.output])
        self._need(source, group, Access(group.axes))

    def _latest_place(self, node: Node) -> int:
        """The place before which the node must be stored, whatever kernels read it."""
        return min(self.pinned.get(node.output, len(self.graph.nodes)), self._deadline(node))

    def _deadline(self, node: Node) -> int:
        """The place before which the node must run."""
        limit = self.limits.get(node, len(self.graph.nodes))
        return min(limit, self.last_for_checks + 1) if isinstance(node.op, Check) else limit

    def _reason_for_own_kernel(self, node: Node) -> str | None:
        if node.output in self.tails:
            return "what follows cannot run in its epilogue, a tile at a time"
        if isinstance(node.op, Sequential):
            return "its elements are computed in order"
        pieces = access.pieces(node) if isinstance(node.op, Concat) else []
        if not all(sizes.at_most(piece.start + 1, piece.stop) for piece in pieces):
            return "it joins pieces that may be empty"
        return None

    def _inline(self, node: Node, group: Group, accesses: Sequence[Access], choice: Inline) -> None:
        group.nodes.add(node)
        if can_fail(node):
            self.last_for_checks = min(self.last_for_checks, group.place)
        group.direction = direction_of(node, self.orders) or group.direction
        group.size += not isinstance(node.op, View | Full)
        for level in choice.hoisted:
            group.hoist(level)
        if choice.row is not None:
            group.staged[node.output] = choice.row
            extents = {axis: node.output.shape[axis] for axis in choice.row}
            counters = group.open_loops(choice.hoisted[0], extents)
            fixed = enumerate(accesses[0].index or ())
            accesses = [Access(tuple(counters.get(axis, at) for axis, at in fixed))]
        for each in accesses:
            for operand, needed in self._operand_accesses(node, group, each):
                self._need(operand, group, needed)

    def _need(self, value: Value, group: Group, at: Access) -> None:
        shares = self.needs[value].setdefault(group, {})
        shares[at.index] = min(1, shares.get(at.index, 0) + at.share)
        group.needed.add(value)

    def _operand_accesses(self, node: Node, group: Group, at: Access) -> list[tuple[Value, Access]]:
        if at.index is None or isinstance(node.op, HotOp):
            return [(operand, Access(None)) for operand in node.inputs]
        if isinstance(node.op, Scatter):
            base, updates, *indices = node.inputs
            updating = Access(None) if self._is_pieced_together(updates) else at
            return [(base, Access(None)), (updates, updating), *((x, at) for x in indices)]
        reduced = node.op.axes if isinstance(node.op, Reduce) else ()
        extents = {axis: node.inputs[0].shape[axis] for axis in reduced}
        counters = group.open_loops(group.level(at.index), extents) if reduced else {}
        operands = list(access.operand_indices(node, at.index, lambda axis, _: counters[axis]))
        shared = isinstance(node.op, Concat) and len(operands) > 1 and can_cut_loop(node, at.index)
        whole = max(1, sizes.typical(node.output.type.numel)) if shared else 1
        return [
            (x, Access(index, at.share * (sizes.typical(x.type.numel) / whole if shared else 1)))
            for x, index in operands
        ]

    def _is_pieced_together(self, updates: Value) -> bool:
        """A scatter's loops are not cut, so each update would compute every piece of a join."""
        reached, pending = {updates}, [updates]
        while pending and len(reached) < MOST_NODES:
            value = pending.pop()
            if isinstance(value.op, Elementwise | View | Concat) and value not in self.tails:
                pending += (x for x in value.operands if x not in reached)
                reached.update(value.operands)
        pieces = sum(len(x.operands) for x in reached if isinstance(x.op, Concat))
        is_large = sizes.typical(updates.type.numel) >= _FEWEST_PADDED
        return pieces > _MOST_SCATTERED_PIECES and is_large and self.traffic_cost < _COST_BY_LANES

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

    def _sibling(self, value: Value, deadline: int, direction: Direction | None) -> Group | None:
        """Finds a kernel before `deadline` that has the same loops and shares some loads."""
        for group in reversed(self.groups[-_SIBLINGS_TRIED:]):
            room = len(group.stores) < _MOST_STORES and group.size < MOST_NODES // 2
            alike = group.walks(value.shape, self.orders[value])
            related = not group.sources.isdisjoint(self.estimates.sources[value])
            is_free = group.kind is GroupKind.OPEN and group.place < deadline and room
            if is_free and alike and related and not group.conflicts_with(direction):
                return group
        return None

    def _start_group(self, node: Node, place: int) -> None:
        value = node.output
        shape, order = value.shape, self.orders[value]
        if isinstance(node.op, Scatter):
            shape = node.inputs[1].shape
            order = layout.row_major(shape)
        elif isinstance(node.op, Scan | Ranking):
            shape, along = node.inputs[0].shape, node.op.axis
            order = tuple(sorted(layout.row_major(shape), key=lambda axis: axis == along))
        kind = GroupKind.CLOSED if self._reason_for_own_kernel(node) else GroupKind.OPEN
        self.groups.append(
            Group(place, GroupKind.EPILOGUE if value in self.tails else kind, shape, order)
        )
        self._store(node, self.groups[-1])

    def _store(self, node: Node, group: Group) -> None:
        shape = node.output.shape
        index = indexing.reshaped(shape, group.domain) if group.accumulates else group.axes
        group.stores[node.output] = index
        if isinstance(node.op, Check):  # Stores run in order, and the others came later.
            group.stores = {node.output: index, **group.stores}
        group.sources.update(self.estimates.sources.get(node.output, ()))
        self._inline(node, group, [Access(index)], Inline())


def _read_before_overwritten(graph: Graph) -> dict[Node, int]:
    """For each node that reads the base of a scatter, the place of that scatter."""
    ends = {x.inputs[0]: at for at, x in enumerate(graph.nodes) if isinstance(x.op, Scatter)}
    limits = {}
    for node in graph.nodes if ends else ():
        sources = (layout.beneath(value)[0] for value in node.inputs)
        if found := [ends[source] for source in sources if source in ends]:
            limits[node] = min(found)
    return limits
