"""The loop IR for GPUs.

A task is a set of independent units, such as the rows of a softmax. A team of threads works on each
unit, and shares out the iterations of its inner loops, which are called sweeps.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ingot.ir import indexing, loops, sizes
from ingot.ir.loops import Block, Fold, For, Load, Statement, Store, Variable
from ingot.ir.primitives import Known
from ingot.ir.sizes import Shape, Size, Symbol

BLOCK_THREADS = 256
"""The threads in every block. Up to this many, each may use the most registers that it can name."""
PART = sizes.variable("part")
"""The index of a team among those that share a unit."""
TRIP = sizes.variable("trip")
"""The counter of a thread's iterations of an unrolled sweep."""


@dataclass(frozen=True)
class Sweep:
    """A nest of loops whose iterations are distributed cyclically over the members of a team."""

    counters: tuple[Symbol, ...]
    body: Block
    folds: tuple[Fold, ...] = ()
    """Its reductions. Every member gets their results."""
    after: Block = ()
    """What a scan does with each running total, as in a `For`."""
    is_parted: bool = False
    """Whether all the teams of a unit share the iterations, so that each has partial results."""
    lanes: int | None = None
    """How many adjacent elements a member must take at a time, or None if that is still free."""
    trips: int | None = None
    """If it is unrolled, the most iterations that one member does."""


Step: TypeAlias = Statement | Sweep


@dataclass(frozen=True)
class Team:
    """The threads that work on a unit. All the numbers are powers of two."""

    size: int = 1
    along_rows: bool = False
    """Whether its members are adjacent threads. If not, adjacent threads work on adjacent units."""
    parts: int = 1
    """How many such teams, each in a different block, share a unit."""

    @property
    def per_block(self) -> int:
        return BLOCK_THREADS // self.size

    @property
    def spacing(self) -> int:
        """The distance between the threads of consecutive members."""
        return 1 if self.along_rows else self.per_block


@dataclass(frozen=True)
class Task:
    """One unit for each value of the counters. Every member runs every step, except for sweeps."""

    counters: tuple[Symbol, ...]
    steps: tuple[Step, ...]
    team: Team = Team()

    @property
    def sweeps(self) -> list[Sweep]:
        return [step for step in self.steps if isinstance(step, Sweep)]

    @property
    def blocks(self) -> Size:
        return sizes.ceil_divide(count(self.counters), self.team.per_block) * self.team.parts


def extents(counters: Iterable[Symbol]) -> Shape:
    return tuple(counter.extent for counter in counters if counter.extent is not None)


def count(counters: Iterable[Symbol]) -> Size:
    return sizes.product(extents(counters))


def position(counters: Sequence[Symbol]) -> Size:
    """The number of an iteration, with the last counter running fastest."""
    return indexing.address(tuple(counters), indexing.dense_strides(extents(counters)))


def iterations(nest: Task | Sweep, known: Known) -> int:
    return sizes.value_at(count(nest.counters), known)


def statements(steps: Iterable[Step]) -> Iterator[Statement]:
    for step in steps:
        yield from loops.walk(step.body + step.after if isinstance(step, Sweep) else [step])


def accesses(steps: Iterable[Step]) -> list[Load | Store]:
    """The loads and stores of global memory."""
    return [x for x in statements(steps) if isinstance(x, Load | Store) and not x.memory.scratch]


def reads(step: Step) -> set[Variable]:
    """The variables that a step uses, including those that it defines itself."""
    used = {variable for statement in statements([step]) for variable in loops.uses(statement)}
    return used | {fold.value for fold in step.folds} if isinstance(step, Sweep) else used


def defines(step: Step) -> set[Variable]:
    """The variables that a step leaves for later ones, including scratch memory that it fills."""
    filled = {x.memory for x in statements([step]) if isinstance(x, Store) and x.memory.scratch}
    if isinstance(step, Sweep):
        return {*filled, *(fold.result for fold in step.folds)}
    result = loops.result_of(step)
    return {*filled} if result is None else {*filled, result}


def writes_result(step: Step) -> bool:
    return any(map(loops.writes_result, statements([step])))


def trips(block: Iterable[Statement], known: Known) -> int:
    """The total number of iterations of a block's innermost loops."""
    nests = (x for x in block if isinstance(x, For))
    return sum(sizes.value_at(x.extent, known) * max(1, trips(x.body, known)) for x in nests)


def power_of_two(least: float) -> int:
    """Rounds up to a power of two."""
    return 1 << (max(1, math.ceil(least)) - 1).bit_length()
