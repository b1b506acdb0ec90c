"""Gives each buffer an offset, so that buffers which are never alive together share memory.

Buffers are placed first-fit for typical sizes. Only the order of that placement is kept: which
buffer lies above which. So the offsets are formulas, and hold for all sizes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce

from ingot.ir import sizes
from ingot.ir.custom import Instance
from ingot.ir.plan import ALIGNMENT, Buffer, Call, Kernel, Plan, Procedure, Region, Space, accesses
from ingot.ir.sizes import Size, Symbol

_MOST_ALTERNATIVES = 4
"""An offset is the largest of a few sums. More than this are replaced by one bound on them all."""


def plan_memory(procedures: Sequence[Procedure]) -> Plan:
    def shared(space: Space) -> list[Buffer]:
        return [buffer for procedure in procedures for buffer in procedure.buffers(space)]

    weights, state = shared(Space.WEIGHTS), sorted(shared(Space.STATE), key=_place_in_saved_state)
    arenas = tuple(map(_arena, procedures))
    return Plan(tuple(procedures), arenas, _in_sequence(weights), _in_sequence(state))


def _place_in_saved_state(buffer: Buffer) -> tuple[bool, str]:
    """Tensors, then objects, each by name. This order is part of the format of saved state."""
    assert buffer.contents is not None
    return isinstance(buffer.contents, Instance), buffer.contents.name


def _padded(buffer: Buffer, capacities: Mapping[Symbol, Size] = {}) -> Size:
    return sizes.ceil_divide(buffer.type.at_capacity(capacities).nbytes, ALIGNMENT) * ALIGNMENT


def _in_sequence(buffers: Iterable[Buffer]) -> Region:
    offsets: dict[Buffer, Size] = {}
    end: Size = 0
    for buffer in dict.fromkeys(buffers):
        offsets[buffer], end = end, end + _padded(buffer)
    return Region(offsets, end)


def _arena(procedure: Procedure) -> Region:
    lifetimes = procedure.lifetimes()
    moments = {
        moment: step.kernel
        for moment, step in enumerate(accesses(procedure.steps))
        if isinstance(step, Call) and step.kernel.hot_node
    }
    in_arena = {x: lifetimes[x] for x in procedure.buffers(Space.ARENA)}
    return place_buffers(in_arena, procedure.capacities, moments)


def place_buffers(
    lifetimes: Mapping[Buffer, range],
    capacities: Mapping[Symbol, Size],
    kernels: Mapping[int, Kernel] = {},
) -> Region:
    """Lays out an arena. `kernels` has, by their moments, those that get a `Region.tops`."""
    buffers = list(lifetimes)
    alive: defaultdict[int, list[Buffer]] = defaultdict(list)
    for buffer in buffers:
        for moment in lifetimes[buffer]:
            alive[moment].append(buffer)
    conflicts = {b: list(dict.fromkeys(x for t in lifetimes[b] for x in alive[t])) for b in buffers}
    padded = {buffer: _padded(buffer, capacities) for buffer in buffers}
    likely = {buffer: max(1, sizes.typical(padded[buffer])) for buffer in buffers}
    pressure = {moment: sum(likely[buffer] for buffer in group) for moment, group in alive.items()}
    # No one order is best for all graphs.
    orders = (
        sorted(buffers, key=lambda b: -likely[b]),
        sorted(buffers, key=lambda b: (-max(pressure[t] for t in lifetimes[b]), -likely[b])),
        sorted(buffers, key=lambda b: -likely[b] * len(lifetimes[b])),
        buffers,
    )
    tightest = min(
        (_first_fit(order, likely, conflicts) for order in orders),
        key=lambda offsets: max((offsets[b] + likely[b] for b in buffers), default=0),
    )
    # Capacities nest many minima, among which a deep proof takes long to fail.
    largest = partial(_largest, partial(sizes.at_most, quickly=bool(capacities)))
    starts: dict[Buffer, list[Size]] = {}
    ends: dict[Buffer, list[Size]] = {}
    for buffer in sorted(buffers, key=tightest.__getitem__):
        starts[buffer] = largest(end for below in conflicts[buffer] for end in ends.get(below, ()))
        ends[buffer] = [start + padded[buffer] for start in starts[buffer]]
    size = largest(end for alternatives in ends.values() for end in alternatives)
    offsets = {buffer: reduce(sizes.maximum, starts[buffer]) for buffer in buffers}
    beside: defaultdict[Kernel, list[Buffer]] = defaultdict(list)
    for moment, kernel in kernels.items():
        beside[kernel] += alive[moment]
    tops = {
        kernel: reduce(sizes.maximum, largest(end for x in others for end in ends[x]))
        for kernel, others in beside.items()
    }
    return Region(offsets, reduce(sizes.maximum, size), tops)


def _first_fit(
    order: Sequence[Buffer], lengths: Mapping[Buffer, int], conflicts: Mapping[Buffer, list[Buffer]]
) -> dict[Buffer, int]:
    offsets: dict[Buffer, int] = {}
    for buffer in order:
        start = 0
        for taken, length in sorted(
            (offsets[x], lengths[x]) for x in conflicts[buffer] if x in offsets
        ):
            if start + lengths[buffer] <= taken:
                break
            start = max(start, taken + length)
        offsets[buffer] = start
    return offsets


def _largest(at_most: Callable[[Size, Size], bool], candidates: Iterable[Size]) -> list[Size]:
    """A few sizes whose maximum is at least 0 and at least each candidate."""
    front: list[Size] = [0]
    for candidate in dict.fromkeys(candidates):
        if not any(at_most(candidate, other) for other in front):
            front = [*(other for other in front if not at_most(other, candidate)), candidate]
        if len(front) > _MOST_ALTERNATIVES:
            front.sort(key=sizes.typical)
            front[:2] = [_bound(*front[:2])]
    return front


def _bound(left: Size, right: Size) -> Size:
    """An upper bound on both: `left`, plus each term of the difference that can be positive."""
    gains = (c * sizes.product(atoms) for atoms, c in sizes.terms(right - left).items())
    return left + sizes.total(sizes.maximum(gain, 0) for gain in gains)
