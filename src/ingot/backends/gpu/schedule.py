"""The passes from a Kernel to the launches that a GPU runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from ingot.backends.gpu import tasks
from ingot.backends.gpu.coalesce import coalesced
from ingot.backends.gpu.find_tasks import find_tasks
from ingot.backends.gpu.registers import rows_in_registers
from ingot.backends.gpu.stages import in_stages
from ingot.backends.gpu.tasks import BLOCK_THREADS, PART, TRIP, Sweep, Task
from ingot.backends.gpu.teams import choose_team
from ingot.backends.gpu.unroll import unrolled
from ingot.backends.loops.block_sums import block_sums
from ingot.backends.loops.build_loops import build_loops
from ingot.backends.loops.merge_loops import merge_loops
from ingot.ir import loops, sizes
from ingot.ir.dtypes import DType
from ingot.ir.loops import Memory
from ingot.ir.plan import Kernel
from ingot.ir.primitives import Known
from ingot.ir.sizes import Scaled, Size, Symbol

_INT32_LIMIT = 2**31 - 2**21
"""The margin is for a counter that overshoots its end by the number of threads that share it."""


@dataclass(frozen=True)
class LaunchGrid:
    """One launch. Its tasks take consecutive blocks."""

    tasks: tuple[Task, ...]
    is_wide: bool
    """Whether indices need 64 bits."""

    @property
    def blocks(self) -> Size:
        return sizes.total(task.blocks for task in self.tasks)


@dataclass(frozen=True)
class Launches:
    grids: tuple[LaunchGrid, ...]
    partials: Mapping[Memory, Size]
    """The buffers of partial results that pass between launches, each with its length."""


def schedule_for_gpu(kernel: Kernel, known: Known, is_aligned: bool) -> Launches:
    """The sizes in `known` steer the choices, but the code still takes them as parameters."""
    if sizes.value_at(sizes.product(kernel.domain), known) == 0:
        return Launches((), {})
    placed = []
    for task in find_tasks(merge_loops(build_loops(kernel)), known):
        kept = rows_in_registers(replace(task, team=choose_team(task, known)), known, is_aligned)
        if kept is None:
            # The staged rows do not fit in registers, so recompute them instead.
            return schedule_for_gpu(replace(kernel, staged={}), known, is_aligned)
        placed.append(kept)
    partials: dict[Memory, Size] = {}

    def reserve(dtype: DType, length: Size) -> Memory:
        partials[memory := Memory(f"partial{len(partials)}", dtype)] = length
        return memory

    grids = []
    for stage in zip_longest(*(in_stages(task, known, reserve) for task in placed)):
        found = [task for task in stage if task]
        if is_aligned:
            found = [coalesced(x, known) for task in found for x in unrolled(task, known)]
        grids.append(LaunchGrid(tuple(map(_with_accurate_sums, found)), _is_wide(found, known)))
    return Launches(tuple(grids), partials)


def _with_accurate_sums(task: Task) -> Task:
    """Sums in blocks within the loops that a single thread runs, to limit rounding errors."""
    steps = (replace(x, body=block_sums(x.body)) if isinstance(x, Sweep) else x for x in task.steps)
    return replace(task, steps=tuple(steps))


def formulas(task: Task) -> Iterator[Size]:
    """All the sizes that a task's code computes."""
    for counters in (task.counters, *(sweep.counters for sweep in task.sweeps)):
        yield from (*tasks.extents(counters), tasks.count(counters))
    for statement in tasks.statements(task.steps):
        yield from loops.formulas(statement)


def _is_wide(found: Sequence[Task], known: Known) -> bool:
    parts = max(task.team.parts for task in found)
    bounds = {**known, PART: parts, TRIP: BLOCK_THREADS}
    every = {size for task in found for size in formulas(task)}
    return any(_bounds(size, bounds)[1] > _INT32_LIMIT for size in every)


def _bounds(size: Size, known: Known) -> tuple[int, int]:
    """Upper bounds on the magnitude of a size, and on that of any intermediate result in it."""
    total = peak = 0
    for monomial, coefficient in sizes.terms(size).items():
        term = abs(coefficient)
        for atom in monomial:
            own, intermediate = _atom_bounds(atom, known)
            term, peak = term * max(1, own), max(peak, intermediate)
        total += term
    return total, max(total, peak)


def _atom_bounds(atom: sizes.Atom, known: Known) -> tuple[int, int]:
    if not any(symbol.extent is not None for symbol in atom.symbols):
        inner = (_bounds(operand, known)[1] for operand in atom.operands)
        return abs(sizes.value_at(atom, known)), max(inner, default=0)
    if isinstance(atom, Symbol):
        return _bounds(tasks.count([atom]), known)
    own, peak = map(max, zip(*(_bounds(operand, known) for operand in atom.operands), strict=True))
    return (int(own * abs(atom.factor)) + 1 if isinstance(atom, Scaled) else own), peak
