"""Merges a thread's accesses to adjacent elements into vector loads and stores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from ingot.backends.gpu.tasks import Step, Sweep, Task
from ingot.ir import sizes
from ingot.ir.dtypes import item_size
from ingot.ir.loops import Load, Memory, Move, Reserve, Statement, Store
from ingot.ir.primitives import Known
from ingot.ir.sizes import Size

WIDEST_ACCESS = 16
"""The bytes of the widest load or store."""


@dataclass(frozen=True)
class _Chunk:
    """`count` adjacent elements of `memory`, which are moved at once to or from `local`."""

    memory: Memory
    start: Size
    count: int
    local: Memory


def is_multiple(size: Size, factor: int, known: Known) -> bool:
    """Whether a size is a multiple of `factor` for all values of the counters."""
    return all(x % factor == 0 for x in sizes.terms(sizes.substitute(size, known)).values())


def coalesced(task: Task, known: Known) -> Task:
    """Vectorizes a task's accesses. Every operand must be aligned to `WIDEST_ACCESS`."""
    names = (f"wide{number}" for number in count())

    def in_sweep(step: Step) -> Step:
        if not isinstance(step, Sweep):
            return step
        body = _coalesced(step.body, known, names)
        return replace(step, body=tuple(x for x in body if not isinstance(x, Sweep)))

    return replace(task, steps=tuple(map(in_sweep, _coalesced(task.steps, known, names))))


def _coalesced(steps: Sequence[Step], known: Known, names: Iterator[str]) -> Iterator[Step]:
    accesses = {at: x for at, x in enumerate(steps) if isinstance(x, Load | Store) and _is_plain(x)}
    chunks = _chunks(list(accesses.values()), known, names)
    found = {at: chunks.get((x.memory, x.address)) for at, x in accesses.items()}
    last = {chunk: at for at, chunk in found.items()}
    started: set[_Chunk] = set()
    for at, step in enumerate(steps):
        if chunk := found.get(at):
            yield from _through(chunk, accesses[at], chunk not in started, last[chunk] == at)
            started.add(chunk)
        else:
            yield step


def _is_plain(access: Load | Store) -> bool:
    return not access.memory.scratch and (isinstance(access, Load) or not access.combiner)


def _chunks(
    accesses: Sequence[Load | Store], known: Known, names: Iterator[str]
) -> dict[tuple[Memory, Size], _Chunk]:
    """Maps elements to their chunks. All of a chunk is accessed anyway, so it is in bounds."""
    offsets: defaultdict[tuple[Memory, Size], set[int]] = defaultdict(set)
    for access in accesses:
        offset = sizes.terms(access.address).get((), 0)
        offsets[access.memory, access.address - offset].add(offset)
    chunks: dict[tuple[Memory, Size], _Chunk] = {}
    for (memory, base), remaining in offsets.items():
        width = WIDEST_ACCESS // item_size(memory.dtype)
        while width > 1:
            for first in sorted(remaining):
                covered = set(range(first, first + width))
                if covered <= remaining and is_multiple(base + first, width, known):
                    local = Memory(next(names), memory.dtype, scratch=True)
                    chunk = _Chunk(memory, base + first, width, local)
                    chunks |= {(memory, base + offset): chunk for offset in covered}
                    remaining -= covered
            width //= 2
    return chunks


def _through(
    chunk: _Chunk, access: Load | Store, is_first: bool, is_last: bool
) -> Iterator[Statement]:
    """Redirects an access to a chunk's local copy, which is loaded first or stored last."""
    if is_first:
        yield Reserve(chunk.local, chunk.count)
    if is_first and isinstance(access, Load):
        yield Move(chunk.local, 0, chunk.memory, chunk.start, chunk.count)
    yield replace(access, memory=chunk.local, address=access.address - chunk.start)
    if is_last and isinstance(access, Store):
        yield Move(chunk.memory, chunk.start, chunk.local, 0, chunk.count)
