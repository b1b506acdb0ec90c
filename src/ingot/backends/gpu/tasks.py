"""Loops as a GPU sees them: independent units, in each of which a team of threads sweeps rows."""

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
"""Of every block. With no more than this, a thread may have all the registers that it can name."""
PART = sizes.variable("part")
"""Which of the teams that share a unit this one is."""
TRIP = sizes.variable("trip")
"""How many times a thread has been through an unrolled sweep."""


@dataclass(frozen=True)
class Sweep:
    """A nest of loops whose iterations are dealt out to the members of a team."""

    counters: tuple[Symbol, ...]
    body: Block
    folds: tuple[Fold, ...] = ()
    """Every member gets their results."""
    after: Block = ()
    """As in a `Loop`."""
    is_parted: bool = False
    """Whether they are dealt out to all the teams of its unit, so that its folds are partial."""
    lanes: int | None = None
    """The neighbouring elements that a member must take at a time, if it has no choice."""
    trips: int | None = None
    """If it is unrolled, the most iterations that one member does."""


Step: TypeAlias = Statement | Sweep


@dataclass(frozen=True)
class Team:
    """The threads that work on a unit. All the numbers are powers of two."""

    size: int = 1
    along_rows: bool = False
    """Whether its members are neighbours. If not, neighbours work on neighbouring units."""
    parts: int = 1
    """How many such teams, each in another block, share a unit."""

    @property
    def per_block(self) -> int:
        return BLOCK_THREADS // self.size

    @property
    def spacing(self) -> int:
        """From the thread of one member to that of the next."""
        return 1 if self.along_rows else self.per_block


@dataclass(frozen=True)
class Task:
    """It has a unit for each value of its counters. All members run each step but a sweep."""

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


def value_of(size: Size, known: Known) -> int:
    return int(sizes.evaluate(size, known.__getitem__))


def iterations(nest: Task | Sweep, known: Known) -> int:
    return value_of(count(nest.counters), known)


def statements(steps: Iterable[Step]) -> Iterator[Statement]:
    for step in steps:
        yield from loops.walk(step.body + step.after if isinstance(step, Sweep) else [step])


def accesses(steps: Iterable[Step]) -> list[Load | Store]:
    """Those to the device's memory."""
    return [x for x in statements(steps) if isinstance(x, Load | Store) and not x.memory.scratch]


def reads(step: Step) -> set[Variable]:
    """All that it uses, what it defines within itself included."""
    used = {variable for statement in statements([step]) for variable in loops.uses(statement)}
    return used | {fold.value for fold in step.folds} if isinstance(step, Sweep) else used


def defines(step: Step) -> set[Variable]:
    """What later steps can use. A loop that fills scratch memory counts as defining that."""
    filled = {x.memory for x in statements([step]) if isinstance(x, Store) and x.memory.scratch}
    if isinstance(step, Sweep):
        return {*filled, *(fold.result for fold in step.folds)}
    result = loops.result_of(step)
    return {*filled} if result is None else {*filled, result}


def writes_result(step: Step) -> bool:
    return any(map(loops.writes_result, statements([step])))


def trips(block: Iterable[Statement], known: Known) -> int:
    """The iterations of its innermost loops."""
    nests = (x for x in block if isinstance(x, For))
    return sum(value_of(x.extent, known) * max(1, trips(x.body, known)) for x in nests)


def power_of_two(least: float) -> int:
    """The smallest that is at least that."""
    return 1 << (max(1, math.ceil(least)) - 1).bit_length()
