"""Joins calls into chains, which run a band of lines at a time.

A tensor that one kernel writes and the next reads may be far larger than the cache. In a chain
it never exists whole. Each thread keeps a sliding window of its lines in scratch memory, and the
producer fills that just ahead of the consumer, as under Halide's `compute_at`. The runtime chooses
the height of a band for its CPU, so the Plan says only what is chained.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ingot.ir import sizes
from ingot.ir.bands import Bands, bands_of
from ingot.ir.chains import MOST_OPERANDS, MOST_STAGES, joined, stages
from ingot.ir.dtypes import DType
from ingot.ir.identity import SharedKernels
from ingot.ir.plan import Call, Kernel, Plan, Procedure, Space, Step, accesses, map_blocks
from ingot.ir.sizes import Size

_FEWEST_BYTES = 1 << 20
"""A smaller tensor stays in the caches of the threads that share it."""
_FEWEST_BANDS = 16
"""Threads share a chain by bands, and each computes again what lies under its first window."""
_MOST_WEIGHT_BYTES = 1 << 19
"""Every band reads all the weights, so they must stay in the cache too."""
_TILE_ROWS = 12


def chain_calls(procedures: Sequence[Procedure], for_memory: bool = False) -> tuple[Procedure, ...]:
    """With `for_memory`, it chains what takes less memory that way, whatever the speed."""
    kernels, kind = SharedKernels(), _MemoryChainer if for_memory else _Chainer
    return tuple(kind(procedure, kernels).run() for procedure in procedures)


def peak_bytes(plan: Plan) -> int:
    """An estimate of the largest arena, with the windows of chains that take a line at a time."""
    windows = [_window_bytes(kernel) for kernel in plan.kernels if kernel.windows]
    return max(sizes.typical(arena.size) for arena in plan.arenas) + max(windows, default=0)


def _window_bytes(chain: Kernel) -> int:
    """The least that they take, for a band of one line or of a tile's rows."""
    total, later = 0, [stage.bands for stage in reversed(stages(chain)[1:])]
    lines = 1 if sizes.typical(later[0].line_rows) > 1 else _TILE_ROWS
    for bands, before in zip(later, reversed(stages(chain)[:-1]), strict=True):
        elements = ((lines - 1) * bands.step + bands.reach) * sizes.typical(bands.input_line)
        line = sizes.typical(before.bands.line_rows * before.bands.width)
        lines = -(-elements // line)
        total += lines * line * before.bands.element_bytes
    return total


class _Chainer:
    def __init__(self, procedure: Procedure, kernels: SharedKernels) -> None:
        self.procedure, self.kernels = procedure, kernels
        self.uses = Counter(
            x for step in accesses(procedure.steps) for x in step.reads + step.writes
        )

    def run(self) -> Procedure:
        return replace(self.procedure, steps=map_blocks(self.procedure.steps, self._block))

    def _block(self, steps: Sequence[Step]) -> Iterator[Step]:
        chain: list[Call] = []
        for step in steps:
            if not (isinstance(step, Call) and chain and self._can_extend(chain, step)):
                yield from self._finished(chain)
                chain = []
            if isinstance(step, Call):
                chain.append(step)
            else:
                yield step
        yield from self._finished(chain)

    def _finished(self, chain: Sequence[Call]) -> Sequence[Call]:
        if len(chain) < 2:
            return chain
        call = joined(chain)
        return [replace(call, kernel=self.kernels.share(call.kernel))]

    def _can_extend(self, chain: Sequence[Call], consumer: Call) -> bool:
        producer, calls = chain[-1], [*chain, consumer]
        fits = all(len(x.reads + x.writes) <= MOST_OPERANDS for x in (producer, consumer))
        # Two loop nests that gain by running together are fused already.
        has_hot_end = producer.kernel.hot_node or consumer.kernel.hot_node
        if len(calls) > MOST_STAGES or len(producer.writes) != 1 or not (fits and has_hot_end):
            return False
        (between,) = producer.writes
        is_private = between.space is Space.ARENA and self.uses[between] == 2
        is_usual = between.type.dtype in (DType.float32, DType.uint8)
        # A band must not overwrite what another thread's first stage has yet to read.
        is_apart = all(set(consumer.writes).isdisjoint(call.reads) for call in calls)
        if not (is_private and is_usual and is_apart and between in consumer.reads):
            return False
        streamed = consumer.kernel.body.params[consumer.reads.index(between)]
        bands = bands_of(consumer.kernel, streamed)
        can_start = len(chain) > 1 or bands_of(producer.kernel, None) is not None
        return bands is not None and can_start and self._pays(calls, bands)

    def _pays(self, calls: Sequence[Call], last: Bands) -> bool:
        """Whether the last link pays at the smallest sizes that a call may have."""
        nodes = filter(None, (call.kernel.hot_node for call in calls))
        weights = sum(sizes.typical(node.inputs[1].type.nbytes) for node in nodes)
        lines = _least(last.rows) // _least(last.line_rows) * last.step
        is_large = _least(calls[-2].writes[0].type.nbytes) >= _FEWEST_BYTES
        return is_large and lines >= _FEWEST_BANDS * last.reach and weights <= _MOST_WEIGHT_BYTES


class _MemoryChainer(_Chainer):
    def _pays(self, calls: Sequence[Call], last: Bands) -> bool:
        return True

    def _finished(self, chain: Sequence[Call]) -> Sequence[Call]:
        """Cuts the run where the most that any of its parts needs is least."""
        best: list[tuple[int, list[Call]]] = [(0, [])]
        for end in range(1, len(chain) + 1):
            ways = []
            for start in reversed(range(end)):
                if start == end - 1 or bands_of(chain[start].kernel, None):
                    (peak, calls), (last,) = best[start], super()._finished(chain[start:end])
                    ways.append((max(peak, _needed(last)), [*calls, last]))
            best.append(min(ways, key=lambda way: way[0]))
        return best[-1][1]


def _needed(call: Call) -> int:
    in_arena = (x for x in {*call.reads, *call.writes} if x.space is Space.ARENA)
    windows = _window_bytes(call.kernel) if call.kernel.windows else 0
    return windows + sum(sizes.typical(x.type.nbytes) for x in in_arena)


def _least(size: Size) -> int:
    """A size at the low end of each range, apart from an empty call."""
    return max(1, int(sizes.evaluate(size, lambda symbol: max(1, symbol.low))))
