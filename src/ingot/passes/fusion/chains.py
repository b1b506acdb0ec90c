"""Joins calls of hot kernels into chains, which run a band of rows at a time.

A tensor that one hot kernel writes and the next reads may be far larger than the cache. In a chain
it never exists whole. Each thread keeps a sliding window of its lines in scratch memory, and the
producer fills that just ahead of the consumer, as under Halide's `compute_at`. The runtime chooses
the height of a band for its CPU, so the Plan says only what is chained.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from ingot.ir import indexing, layout, sizes
from ingot.ir.chains import MOST_OPERANDS, MOST_STAGES, joined
from ingot.ir.graph import Node
from ingot.ir.hot import HotOp, Lines
from ingot.ir.identity import canonical_form
from ingot.ir.plan import Buffer, Call, Choose, Kernel, Procedure, Repeat, Space, Step, accesses
from ingot.ir.sizes import Size

_FEWEST_BYTES = 1 << 20
"""A smaller tensor stays in the caches of the threads that share it."""
_FEWEST_BANDS = 16
"""Threads share a chain by bands, and each computes again what lies under its first window."""
_MOST_WEIGHT_BYTES = 1 << 19
"""Every band reads all the weights, so they must stay in the cache too."""


def chain_calls(procedures: Sequence[Procedure]) -> tuple[Procedure, ...]:
    kernels: dict[Hashable, Kernel] = {}
    return tuple(_Chainer(procedure, kernels).run() for procedure in procedures)


class _Chainer:
    def __init__(self, procedure: Procedure, kernels: dict[Hashable, Kernel]) -> None:
        self.procedure, self.kernels = procedure, kernels
        self.uses = Counter(
            x for step in accesses(procedure.steps) for x in step.reads + step.writes
        )

    def run(self) -> Procedure:
        return replace(self.procedure, steps=self._steps(self.procedure.steps))

    def _steps(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        result: list[Step] = []
        chain: list[Call] = []
        for step in steps:
            if not (isinstance(step, Call) and chain and self._can_extend(chain, step)):
                result += self._finished(chain)
                chain = []
            match step:
                case Call():
                    chain.append(step)
                case Repeat(counter, inner):
                    result.append(Repeat(counter, self._steps(inner)))
                case Choose(condition, then, otherwise):
                    result.append(Choose(condition, self._steps(then), self._steps(otherwise)))
                case _:
                    result.append(step)
        return (*result, *self._finished(chain))

    def _finished(self, chain: Sequence[Call]) -> Iterator[Call]:
        if len(chain) < 2:
            yield from chain
            return
        call = joined(chain)
        key = (canonical_form(call.kernel), *(node.op for node in call.kernel.body.nodes))
        yield replace(call, kernel=self.kernels.setdefault(key, call.kernel))

    def _can_extend(self, chain: Sequence[Call], consumer: Call) -> bool:
        producer, calls = chain[-1], [*chain, consumer]
        if len(calls) > MOST_STAGES or not (_has_bands(producer) and _has_bands(consumer)):
            return False
        (between,) = producer.writes
        is_private = between.space is Space.ARENA and self.uses[between] == 2
        # A band must not overwrite what another thread's first stage has yet to read.
        is_apart = all(set(consumer.writes).isdisjoint(call.reads) for call in calls)
        return is_private and is_apart and _streams(consumer, between) and _pays(calls)


def _hot_node(call: Call) -> Node:
    assert call.kernel.hot_node
    return call.kernel.hot_node


def _lines(node: Node) -> Lines | None:
    assert isinstance(node.op, HotOp)
    return node.op.lines(*(value.type for value in node.inputs))


def _has_bands(call: Call) -> bool:
    node, kernel = call.kernel.hot_node, call.kernel
    fits = len(call.reads + call.writes) <= MOST_OPERANDS and not kernel.has_sizes_from_data
    return node is not None and fits and _lines(node) is not None


def _streams(consumer: Call, buffer: Buffer) -> bool:
    """Whether only its hot kernel reads the buffer: all of it, in order, as its first operand."""
    if buffer not in consumer.reads:
        return False
    kernel, node = consumer.kernel, _hot_node(consumer)
    param, operand = kernel.body.params[consumer.reads.index(buffer)], node.inputs[0]
    users = kernel.body.users()
    is_only_use = users[operand] == [node] and (operand is param or users[param] == [operand.node])
    in_order = indexing.address(indexing.axes(operand.shape), indexing.dense_strides(operand.shape))
    address = layout.offset(*layout.beneath(operand), kernel.orders)
    # Padding gives rows to the result of an empty image, and a chain with an empty stage is idle.
    has_pixels = _lines(node) == Lines() or all(sizes.at_most(1, x) for x in operand.shape[1:])
    is_whole = address == in_order and operand.type.numel == param.type.numel
    return is_only_use and has_pixels and is_whole


def _pays(calls: Sequence[Call]) -> bool:
    """Whether the last link pays at the smallest sizes that a call may have."""
    nodes = [_hot_node(call) for call in calls]
    lines = _lines(nodes[-1])
    assert lines is not None
    *outer, _ = nodes[-1].output.shape
    bands = _least(sizes.product(outer)) // _least(lines.rows) * lines.window.step
    weights = sum(sizes.typical(node.inputs[1].type.nbytes) for node in nodes)
    is_large = _least(nodes[-1].inputs[0].type.nbytes) >= _FEWEST_BYTES
    return (
        is_large and bands >= _FEWEST_BANDS * lines.window.reach and weights <= _MOST_WEIGHT_BYTES
    )


def _least(size: Size) -> int:
    """A size at the low end of each range, apart from an empty call."""
    return max(1, int(sizes.evaluate(size, lambda symbol: max(1, symbol.low))))
