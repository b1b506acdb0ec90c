"""Chooses how threads share a task, so that neighbours touch neighbouring memory and none idle."""

import math
from collections.abc import Sequence

from ingot.backends.gpu import tasks
from ingot.backends.gpu.tasks import BLOCK_THREADS, Step, Task, Team
from ingot.backends.gpu.unroll import lanes_for, stride_along, sweep_lanes
from ingot.ir.primitives import Known
from ingot.ir.sizes import Symbol

_ENOUGH_THREADS = 1 << 18
"""To fill a large GPU."""
_COALESCED = 32
"""So many threads side by side use whole lines of the cache. Nothing relies on a warp's size."""
_SHORT_SWEEP = 8
_TRIPS_IN_A_ROW = 8
_FEWEST_TRIPS_IN_A_PART = 8
_FEWEST_PARTS = 4
"""Fewer would not pay for one more launch."""
_MOST_TERMS = 1024
"""That one thread adds up, lest a float32 sum lose its accuracy."""
_MOST_PARTS = 1024


def choose_team(task: Task, known: Known) -> Team:
    longest = max(task.sweeps, key=lambda x: tasks.iterations(x, known), default=None)
    if longest is None or (length := tasks.iterations(longest, known)) <= _SHORT_SWEEP:
        return Team()
    units, inner = tasks.iterations(task, known), longest.counters[-1]
    along_rows = units == 1 or _runs_along(inner, task.counters[-1], [longest], known)
    if along_rows:
        length //= sweep_lanes(longest, known)
        size = max(_COALESCED, length / _TRIPS_IN_A_ROW, _ENOUGH_THREADS / max(1, units))
        size = tasks.power_of_two(min(size, length, BLOCK_THREADS))
    else:
        units //= lanes_for(task.steps, task.counters[-1], known)
        most = BLOCK_THREADS // min(_COALESCED, tasks.power_of_two(units))
        size = max(_ENOUGH_THREADS // max(1, units), length / _MOST_TERMS)
        size = tasks.power_of_two(min(size, length / _SHORT_SWEEP, most))
    if any(sweep.after for sweep in task.sweeps):
        return Team(size, along_rows)
    wanted = max(_ENOUGH_THREADS / max(1, units * size), length / size / _MOST_TERMS)
    # Each part may have to add up the sums of all the parts.
    possible = min(length / size / _FEWEST_TRIPS_IN_A_PART, math.sqrt(length), _MOST_PARTS)
    parts = tasks.power_of_two(min(wanted, possible))
    return Team(size, along_rows, parts if parts >= _FEWEST_PARTS else 1)


def _runs_along(swept: Symbol, across: Symbol, steps: Sequence[Step], known: Known) -> bool:
    """Whether memory is denser along `swept`. What all rows or columns share is cached."""
    votes = 0
    for access in tasks.accesses(steps):
        along, over = (stride_along(access, counter, known) for counter in (swept, across))
        if along and over:
            votes += 1 if abs(along) <= abs(over) else -1
    width, length = (tasks.value_of(x, known) for x in tasks.extents([across, swept]))
    return votes >= 0 or width < _SHORT_SWEEP <= length
