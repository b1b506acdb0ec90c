"""Splits a task into launches, since blocks cannot synchronize within one.

A reduction that several blocks share ends a launch. Each block leaves its partial result in memory,
and in the later launches every block combines those.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ingot.backends.gpu import tasks
from ingot.backends.gpu.find_tasks import needed
from ingot.backends.gpu.tasks import PART, Step, Sweep, Task
from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.loops import Fold, Load, Memory, Store, Temp
from ingot.ir.primitives import Known
from ingot.ir.sizes import Size


def in_stages(task: Task, known: Known, reserve: Callable[[DType, Size], Memory]) -> Iterator[Task]:
    """Yields a task for each launch. `reserve` allocates a buffer that outlasts a launch."""
    team, units, unit = task.team, tasks.count(task.counters), tasks.position(task.counters)
    if team.parts == 1:
        yield task
        return
    pending: list[Step] = []
    for step in task.steps:
        if not isinstance(step, Sweep) or tasks.iterations(step, known) < team.parts * team.size:
            pending.append(step)
            continue
        parted = replace(step, is_parted=True)
        if not step.folds:
            pending.append(parted)
            continue
        counter = sizes.counter(f"part{len(pending)}", team.parts)
        stores, loads, folds = list[Store](), list[Load](), list[Fold]()
        for fold in step.folds:
            partial = reserve(fold.result.dtype, team.parts * units)
            term = Temp(f"{fold.result}_part", fold.result.dtype)
            stores.append(Store(partial, PART * units + unit, fold.result))
            loads.append(Load(term, partial, counter * units + unit))
            folds.append(replace(fold, value=term))
        computing = [x for x in pending if not tasks.writes_result(x)]
        yield replace(task, steps=needed([*computing, parted, *stores]))
        pending.append(Sweep((counter,), tuple(loads), tuple(folds)))
    is_parted = any(isinstance(step, Sweep) and step.is_parted for step in pending)
    yield Task(task.counters, needed(pending), team if is_parted else replace(team, parts=1))
