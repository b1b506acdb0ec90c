"""Removes the copies by which a tensor passes through a branch, by giving both ends one buffer.

Without this, a write to one row in an arm would copy the whole tensor in and out. The method is
that of register allocators: two buffers can be one unless one is written while the other is live.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace

from ingot.ir import sizes
from ingot.ir.plan import (
    Buffer,
    BufferStep,
    Call,
    Choose,
    Copy,
    Leave,
    Procedure,
    Repeat,
    Space,
    Step,
    accesses,
    map_blocks,
    renamed,
    walk,
)
from ingot.ir.primitives import COPY


def coalesce(procedures: Sequence[Procedure]) -> tuple[Procedure, ...]:
    return tuple(map(_coalesced, procedures))


def _coalesced(procedure: Procedure) -> Procedure:
    if not any(isinstance(step, Choose) for step in walk(procedure.steps)):
        return procedure
    moves = [ends for step in accesses(procedure.steps) if (ends := _move(step))]
    moves.sort(key=lambda ends: -sizes.typical(ends[0].type.nbytes))
    conflicts = _Interference(procedure, {x for ends in moves for x in ends}).conflicts
    updated = {procedure.ports[at] for at in procedure.signature.mutated}
    excluded = {*updated, *procedure.buffers(Space.STATE)} if procedure.has_unbounded_size else ()
    names: dict[Buffer, Buffer] = {}
    for ends in moves:
        gone, kept = sorted(
            (names.get(x, x) for x in ends), key=lambda x: x.space is not Space.ARENA
        )
        if gone is kept or gone.space is not Space.ARENA or kept in excluded:
            continue
        if all(names.get(x, x) is not kept for x in conflicts[gone]):
            names = {x: kept if y is gone else y for x, y in names.items()} | {gone: kept}
            conflicts[kept] |= conflicts[gone]
    steps = map_blocks(renamed(procedure.steps, names), _without_idle_moves)
    return replace(procedure, steps=steps)


def _move(step: Step) -> tuple[Buffer, Buffer] | None:
    """The source and the target of a step that only copies one whole buffer to another."""
    if isinstance(step, Copy) and step.offset == 0 and step.source.type == step.target.type:
        return step.source, step.target
    if isinstance(step, Call) and [node.op for node in step.kernel.body.nodes] == [COPY]:
        body, orders = step.kernel.body, step.kernel.orders
        if len(body.results) == 1 and orders[body.params[0]] == orders[body.results[0]]:
            return step.reads[0], step.writes[0]
    return None


def _without_idle_moves(steps: Iterable[Step]) -> Iterator[Step]:
    return (step for step in steps if not (ends := _move(step)) or ends[0] is not ends[1])


class _Interference:
    """Finds, by a backward analysis of liveness, which of some buffers cannot be one."""

    def __init__(self, procedure: Procedure, buffers: Set[Buffer]) -> None:
        self._buffers = buffers
        self.conflicts: defaultdict[Buffer, set[Buffer]] = defaultdict(set)
        lasting = {x for x in buffers if x.space is not Space.ARENA}
        self._live_before(procedure.steps, lasting, set())

    def _live_before(
        self, steps: Sequence[Step], live: Set[Buffer], after_loop: Set[Buffer]
    ) -> Set[Buffer]:
        for step in reversed(steps):
            if isinstance(step, Repeat):
                live = self._live_at_head(step, live)
                continue
            if isinstance(step, Choose):
                arms = step.then, step.otherwise
                live = {x for arm in arms for x in self._live_before(arm, live, after_loop)}
            elif isinstance(step, Leave):
                live = live | after_loop
            live = self._through(step, live)
        return live

    def _live_at_head(self, loop: Repeat, after: Set[Buffer]) -> Set[Buffer]:
        head = after
        while not (before := self._live_before(loop.steps, head, after)) <= head:
            head = head | before
        return head

    def _through(self, step: BufferStep, live: Set[Buffer]) -> Set[Buffer]:
        reads, writes = (self._buffers & set(x) for x in (step.reads, step.writes))
        is_move = _move(step) is not None
        others = live - reads if is_move else live | reads | writes
        for written in writes:
            for other in others - {written}:
                self.conflicts[written].add(other)
                self.conflicts[other].add(written)
        is_partial = isinstance(step, Copy) and step.offset != 0
        return (live if is_partial else live - writes) | reads
