"""Chooses how threads share a task, so that accesses are coalesced and no thread is idle."""

import math
from collections.abc import Sequence

from ingot.backends.gpu import tasks
from ingot.backends.gpu.tasks import BLOCK_THREADS, Step, Task, Team
from ingot.backends.gpu.unroll import lanes_for, stride_along, sweep_lanes
from ingot.ir import sizes
from ingot.ir.primitives import Known
from ingot.ir.sizes import Symbol

_ENOUGH_THREADS = 1 << 18
"""Enough to fill a large GPU."""
_COALESCED = 32
"""This many adjacent threads use whole cache lines. Nothing relies on the size of a warp."""
_SHORT_SWEEP = 8
_TRIPS_PER_MEMBER = 8
_MIN_TRIPS_PER_PART = 8
_MIN_PARTS = 4
"""Fewer parts would not repay one more launch."""
_MAX_TERMS = 1024
"""The most terms that one thread adds up, so that a float32 sum stays accurate."""
_MAX_PARTS = 1024


def choose_team(task: Task, known: Known) -> Team:
    longest = max(task.sweeps, key=lambda x: tasks.iterations(x, known), default=None)
    if longest is None or (length := tasks.iterations(longest, known)) <= _SHORT_SWEEP:
        return Team()
    units, inner = tasks.iterations(task, known), longest.counters[-1]
    along_rows = units == 1 or _runs_along(inner, task.counters[-1], [longest], known)
    if along_rows:
        length //= sweep_lanes(longest, known)
        size = max(_COALESCED, length / _TRIPS_PER_MEMBER, _ENOUGH_THREADS / max(1, units))
        size = tasks.power_of_two(min(size, length, BLOCK_THREADS))
    else:
        units //= lanes_for(task.steps, task.counters[-1], known)
        limit = BLOCK_THREADS // min(_COALESCED, tasks.power_of_two(units))
        size = max(_ENOUGH_THREADS // max(1, units), length / _MAX_TERMS)
        size = tasks.power_of_two(min(size, length / _SHORT_SWEEP, limit))
    if any(sweep.after for sweep in task.sweeps):
        return Team(size, along_rows)
    wanted = max(_ENOUGH_THREADS / max(1, units * size), length / size / _MAX_TERMS)
    # Each part may have to add up the sums of all the parts.
    possible = min(length / size / _MIN_TRIPS_PER_PART, math.sqrt(length), _MAX_PARTS)
    parts = tasks.power_of_two(min(wanted, possible))
    return Team(size, along_rows, parts if parts >= _MIN_PARTS else 1)


def _runs_along(swept: Symbol, across: Symbol, steps: Sequence[Step], known: Known) -> bool:
    """Whether memory is denser along `swept` than `across`, ignoring cached broadcasts."""
    votes = 0
    for access in tasks.accesses(steps):
        along, over = (stride_along(access, counter, known) for counter in (swept, across))
        if along and over:
            votes += 1 if abs(along) <= abs(over) else -1
    width, length = (sizes.value_at(x, known) for x in tasks.extents([across, swept]))
    return votes >= 0 or width < _SHORT_SWEEP <= length
