"""Finds the pointwise work that each hot kernel can do on an output tile before storing it."""

import heapq
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from ingot.ir import indexing, layout
from ingot.ir.dtypes import DType
from ingot.ir.graph import Graph, Node, Value
from ingot.ir.hot import HotOp
from ingot.ir.layout import Orders
from ingot.ir.plan import can_fail
from ingot.ir.primitives import Concat, Elementwise, Reduce, View

_LONGEST = 64


@dataclass(frozen=True)
class Epilogue:
    """A hot node, and the nodes that its whole result flows through on the way to `tail`."""

    nodes: tuple[Node, ...]

    @property
    def tail(self) -> Value:
        return self.nodes[-1].output


def find_epilogues(graph: Graph, orders: Orders, limits: Mapping[Node, int]) -> list[Epilogue]:
    """`limits` gives, for some nodes, the place in the Graph before which they must run."""
    users = graph.users()
    places = {node: place for place, node in enumerate(graph.nodes)}
    claimed: set[Node] = set()
    epilogues = []
    # Backward, so that the sum of two products goes to the later one: both are ready by then.
    for node in reversed(graph.nodes):
        if isinstance(node.op, HotOp):
            epilogues.append(_grow(node, graph.nodes, users, places, limits, claimed, orders))
            claimed.update(epilogues[-1].nodes)
    return epilogues


def _grow(
    start: Node,
    nodes: Sequence[Node],
    users: Mapping[Value, Sequence[Node | None]],
    places: Mapping[Node, int],
    limits: Mapping[Node, int],
    claimed: Set[Node],
    orders: Orders,
) -> Epilogue:
    chain, length, up_to_bytes = [start], 1, 0
    waiting: list[int] = []
    while len(chain) < _LONGEST:
        for user in users[chain[-1].output]:
            place = len(nodes) if user is None else places[user]
            if place not in waiting:
                heapq.heappush(waiting, place)
        if not waiting or (place := heapq.heappop(waiting)) == len(nodes):
            break
        node = nodes[place]
        if node in claimed or not _keeps_order(node, chain, orders):
            if node in claimed or isinstance(node.op, Reduce | Concat | View):
                length = up_to_bytes or length  # What reads them can dequantize on its way.
            break
        if any(limits.get(earlier, len(nodes)) <= place for earlier in chain):
            break
        chain.append(node)
        if not waiting and not isinstance(node.op, View):
            length = len(chain)
            up_to_bytes = length if node.output.dtype is DType.uint8 else up_to_bytes
    return Epilogue(tuple(chain[:length]))


def _keeps_order(node: Node, chain: Sequence[Node], orders: Orders) -> bool:
    """Whether each element of the node's result has the same offset as its source element."""
    if isinstance(node.op, Elementwise) and not can_fail(node):
        sources = [value for value in node.inputs if value.node in chain]
        return all(orders[value] == orders[node.output] for value in sources)
    if isinstance(node.op, View):
        view, source = node.output, node.inputs[0]
        own = layout.offset(view, indexing.axes(view.shape), orders)
        same_size = view.type.numel == source.type.numel
        return same_size and own == layout.offset(source, node.op.index, orders)
    return False
