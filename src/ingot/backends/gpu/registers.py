"""Keeps staged rows in registers, which works if each member reads back only what it wrote."""

import math
from dataclasses import replace

from ingot.backends.gpu import tasks
from ingot.backends.gpu.tasks import TRIP, Step, Sweep, Task
from ingot.backends.gpu.unroll import lanes_for, sweep_lanes
from ingot.ir import sizes
from ingot.ir.dtypes import item_size
from ingot.ir.loops import Load, Reserve, Statement, Store
from ingot.ir.primitives import Known

_REGISTER_BYTES = 4
_MAX_BYTES = 256
"""The most bytes of staged rows that one thread may hold."""
_MAX_STATEMENTS = 4096
"""The most statements in the sweeps, once they are unrolled."""


def rows_in_registers(task: Task, known: Known, is_aligned: bool) -> Task | None:
    """Unrolls the sweeps that use staged rows. Returns None if those do not fit in registers."""
    rows = [x.result for x in tasks.statements(task.steps) if isinstance(x, Reserve)]
    users = [x for x in task.steps if any(map(_is_staged, tasks.statements([x])))]
    if not rows:
        return task
    sweeps = [x for x in users if isinstance(x, Sweep) and _is_thread_private(x)]
    lengths = {tasks.iterations(sweep, known) for sweep in sweeps}
    if len(sweeps) < len(users) or len(lengths) != 1 or task.team.parts > 1:
        return None
    lanes = across = 1
    if is_aligned and task.team.along_rows:
        lanes = max(sweep_lanes(sweep, known) for sweep in sweeps)
    elif is_aligned and task.counters:
        across = lanes_for(task.steps, task.counters[-1], known)
    if any(sizes.value_at(tasks.count(x.counters[-1:]), known) % lanes for x in sweeps):
        return None
    trips = max(1, math.ceil(lengths.pop() / (lanes * task.team.size)))
    if not isinstance(tasks.count(sweeps[0].counters), int):
        trips = tasks.power_of_two(trips)  # So that one kernel serves more sizes.
    copies = trips * lanes * across
    is_long = copies * sum(1 for _ in tasks.statements(sweeps)) > _MAX_STATEMENTS
    if (
        is_long
        or copies * sum(max(_REGISTER_BYTES, item_size(row.dtype)) for row in rows) > _MAX_BYTES
    ):
        return None

    def changed(step: Step) -> Step:
        if isinstance(step, Reserve):
            return replace(step, length=trips * lanes)
        if not isinstance(step, Sweep) or step not in sweeps:
            return step
        own = TRIP * lanes + step.counters[-1] % lanes
        body = (
            replace(x, address=own) if isinstance(x, Load | Store) and x.memory.scratch else x
            for x in step.body
        )
        return replace(step, body=tuple(body), lanes=lanes, trips=trips)

    return replace(task, steps=tuple(map(changed, task.steps)))


def _is_staged(statement: Statement) -> bool:
    return isinstance(statement, Load | Store) and statement.memory.scratch


def _is_thread_private(sweep: Sweep) -> bool:
    """Whether an iteration touches only its own element of a row."""
    own = tasks.position(sweep.counters)
    direct = [x for x in sweep.body if isinstance(x, Load | Store) and x.memory.scratch]
    inside = list(tasks.statements([sweep]))
    is_flat = len(direct) == sum(map(_is_staged, inside)) and not sweep.after
    has_own_row = any(isinstance(x, Reserve) for x in inside)
    return is_flat and not has_own_row and all(x.address == own for x in direct)
