"""Chains: Kernels with several stages, which run band by band."""

from collections.abc import Sequence
from dataclasses import dataclass

from ingot.ir import indexing
from ingot.ir.bands import Bands, bands_of
from ingot.ir.graph import Graph, Node, Value
from ingot.ir.layout import Order
from ingot.ir.plan import Buffer, Call, Kernel, stored_value

MOST_STAGES = 6
MOST_OPERANDS = 16
"""For one stage. This and `MOST_STAGES` are also the limits of chain.h."""


@dataclass(frozen=True)
class Stage:
    kernel: Kernel
    operands: tuple[Value, ...]
    """For each of its parameters and for its result, the value in the chain's body."""
    streamed: Value | None
    """The parameter that the stage before computes."""

    @property
    def bands(self) -> Bands:
        bands = bands_of(self.kernel, self.streamed)
        assert bands
        return bands


def joined(calls: Sequence[Call]) -> Call:
    """One call for a run of calls, each of which gives its only result to the next alone."""
    values: dict[Buffer, Value] = {}
    reads: list[Buffer] = []
    nodes: list[Node] = []
    orders: dict[Value, Order] = {}
    staged: dict[Value, tuple[int, ...]] = {}
    for call in calls:
        body = call.kernel.body
        for param, buffer in zip(body.params, call.reads, strict=True):
            if buffer not in values:
                values[buffer] = Value(param.type)
                reads.append(buffer)
        new = {param: values[x] for param, x in zip(body.params, call.reads, strict=True)}
        nodes += _copied(body.nodes, new)
        values[call.writes[0]] = new[body.results[0]]
        orders |= {new[value]: order for value, order in call.kernel.orders.items()}
        staged |= {new[value]: row for value, row in call.kernel.staged.items()}
    *windows, result = (values[call.writes[0]] for call in calls)
    body = Graph(tuple(values[buffer] for buffer in reads), tuple(nodes), (result,))
    origins = tuple(origin for call in calls for origin in call.origins)
    kernel = _kernel(body, orders, staged, tuple(windows))
    return Call(kernel, tuple(reads), calls[-1].writes, origins)


def stages(chain: Kernel) -> list[Stage]:
    """Takes a chain apart again."""
    found: list[Stage] = []
    pending: list[Node] = []
    for node in chain.body.nodes:
        pending.append(node)
        if node.output in (*chain.windows, *chain.body.results):
            reads = Graph((), tuple(pending), ()).free_values()
            new = {value: Value(value.type) for value in reads}
            body = Graph(tuple(new.values()), _copied(pending, new), (new[node.output],))
            orders = {inner: chain.orders[outer] for outer, inner in new.items()}
            staged = {new[x]: row for x, row in chain.staged.items() if x.node in pending}
            streamed = new[found[-1].operands[-1]] if found else None
            found.append(Stage(_kernel(body, orders, staged), (*reads, node.output), streamed))
            pending = []
    return found


def _copied(nodes: Sequence[Node], new: dict[Value, Value]) -> tuple[Node, ...]:
    """Copies nodes onto the values in `new`, and adds their results to it."""
    copies = []
    for node in nodes:
        copies.append(Node(node.op, tuple(new[value] for value in node.inputs), node.origin))
        new[node.output] = copies[-1].output
    return tuple(copies)


def _kernel(
    body: Graph,
    orders: dict[Value, Order],
    staged: dict[Value, tuple[int, ...]],
    windows: tuple[Value, ...] = (),
) -> Kernel:
    (stored,) = map(stored_value, body.results)
    positions = (indexing.axes(stored.shape),)
    return Kernel(body, stored.shape, orders[stored], positions, orders, staged, windows=windows)
