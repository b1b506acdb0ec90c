"""Turns nested loops into tasks. A loop is mapped to the grid unless its iterations share work."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from ingot.backends.gpu import tasks
from ingot.backends.gpu.tasks import Step, Sweep, Task
from ingot.backends.loops.merge_loops import same_fold
from ingot.ir import loops, sizes
from ingot.ir.loops import Block, For, Locate, Reserve, Store, Variable
from ingot.ir.primitives import Known
from ingot.ir.sizes import Size, Symbol

_FEW_TRIPS = 8
"""A loop of at most this many iterations is cheap enough for every thread to repeat."""
_MAX_FUSED_STATEMENTS = 256

_Step = TypeVar("_Step", bound=Step)


def find_tasks(block: Block, known: Known) -> Iterator[Task]:
    for counters, body in _flattened((), block, known):
        has_long_loop = any(tasks.trips([x], known) > _FEW_TRIPS for x in body)
        steps: list[Step] = []
        for statement in body:
            is_short = has_long_loop and tasks.trips([statement], known) <= _FEW_TRIPS
            if isinstance(statement, For) and (loops.writes_result(statement) or not is_short):
                steps += _sweeps(statement, known)
            else:
                steps.append(statement)
        yield Task(counters, _fused_sweeps(steps))


def needed(steps: Sequence[_Step]) -> tuple[_Step, ...]:
    """Removes dead steps. A bounds check stays, even if no address depends on it."""
    wanted: set[Variable] = set()
    kept = []
    for step in reversed(steps):
        has_effect = tasks.writes_result(step) or isinstance(step, Locate)
        if has_effect or not wanted.isdisjoint(tasks.defines(step)):
            kept.append(step)
            wanted |= tasks.reads(step)
    return tuple(reversed(kept))


def _flattened(
    counters: tuple[Symbol, ...], block: Block, known: Known
) -> Iterator[tuple[tuple[Symbol, ...], Block]]:
    """Splits a block into perfect nests, by sinking what comes before a loop into that loop."""
    shared = [x for x in block if not loops.writes_result(x)]
    writers = [x for x in block if loops.writes_result(x)]
    nests = [x for x in writers if isinstance(x, For) and not x.fold]
    affordable = max(_FEW_TRIPS, min((tasks.trips(x.body, known) for x in nests), default=0))
    if not nests or tasks.trips(shared, known) > affordable:
        yield counters, block
        return
    if direct := [x for x in writers if not isinstance(x, For) or x.fold]:
        yield counters, needed([*shared, *direct])
    for nest in _fused_loops(nests):
        yield from _flattened((*counters, nest.counter), needed([*shared, *nest.body]), known)


def _fused_loops(nests: Iterable[For]) -> list[For]:
    """Fuses adjacent loops of one extent, since the pieces of a concatenation often share reads."""
    fused: list[For] = []
    for nest in nests:
        last = fused[-1] if fused else None
        if last and _are_compatible([last.counter], last.body, [nest.counter], nest.body):
            moved = _with_counters(nest.body, [nest.counter], [last.counter])
            fused[-1] = replace(last, body=last.body + moved)
        else:
            fused.append(nest)
    return fused


def _sweeps(loop: For, known: Known) -> Iterator[Sweep]:
    if not loop.fold and loops.writes_result(loop):
        yield from (Sweep(*nest) for nest in _flattened((loop.counter,), loop.body, known))
        return
    counters, result = [loop.counter], loop.fold and loop.fold.result
    while loop.body and isinstance(inner := loop.body[-1], For) and same_fold(loop, inner):
        before = loop.body[:-1]
        if loop.after or inner.after or any(isinstance(x, For | Store | Reserve) for x in before):
            break
        counters.append(inner.counter)
        loop = replace(inner, body=before + inner.body)
    folds = (replace(loop.fold, result=result),) if loop.fold and result else ()
    yield Sweep(tuple(counters), loop.body, folds, loop.after)


def _fused_sweeps(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Fuses reductions of one shape that do not depend on each other.

    A step's wave is the number of sweeps in the longest chain that it depends on.
    """
    ready: dict[Variable, int] = {}
    waves: list[int] = []
    for step in steps:
        waves.append(max((ready.get(x, 0) for x in tasks.reads(step)), default=0))
        ready |= dict.fromkeys(tasks.defines(step), waves[-1] + isinstance(step, Sweep))
    fused: list[Step] = []
    for wave in sorted(set(waves)):
        members = [step for step, own in zip(steps, waves, strict=True) if own == wave]
        fused += [step for step in members if not isinstance(step, Sweep)]
        first = len(fused)
        for sweep in (step for step in members if isinstance(step, Sweep)):
            for at, other in enumerate(fused[first:], first):
                if isinstance(other, Sweep) and _can_fuse(other, sweep):
                    body = other.body + _with_counters(sweep.body, sweep.counters, other.counters)
                    fused[at] = replace(other, body=body, folds=other.folds + sweep.folds)
                    break
            else:
                fused.append(sweep)
    return tuple(fused)


def _can_fuse(left: Sweep, right: Sweep) -> bool:
    both_reduce = all(x.folds and not x.after for x in (left, right))
    return both_reduce and _are_compatible(left.counters, left.body, right.counters, right.body)


def _are_compatible(
    counters: Sequence[Symbol], body: Block, others: Sequence[Symbol], other_body: Block
) -> bool:
    both = list(loops.walk(body + other_body))
    # Pieces share their inner counters, and a piece of one row has no outer loop. So a body
    # may already loop over one of `counters`, and renaming would then capture it.
    is_captured = any(isinstance(x, For) and x.counter in counters for x in both)
    alike = tasks.extents(counters) == tasks.extents(others)
    return alike and not is_captured and len(both) <= _MAX_FUSED_STATEMENTS


def _with_counters(block: Block, old: Sequence[Symbol], new: Sequence[Size]) -> Block:
    moved = dict(zip(old, new, strict=True))
    return loops.map_formulas(block, lambda size: sizes.substitute(size, moved))
