"""Checks a Plan: buffers are written before they are read, in one layout, and never overlap."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

from ingot.ir import sizes
from ingot.ir.graph import require
from ingot.ir.layout import Order, row_major
from ingot.ir.plan import ALIGNMENT, Buffer, Call, Plan, Procedure, Region, Space, accesses
from ingot.ir.primitives import Scatter
from ingot.ir.sizes import Size, Symbol
from ingot.ir.verify import verify_graph


def verify_plan(plan: Plan) -> None:
    for region in (plan.weights, plan.state):
        _verify_region(region, dict.fromkeys(region.offsets, range(1)), sizes.typical, {})
    for procedure, arena in zip(plan.procedures, plan.arenas, strict=True):
        _verify_steps(procedure, {*plan.weights.offsets, *plan.state.offsets})
        _verify_orders(procedure)
        require(set(arena.offsets) == set(procedure.buffers(Space.ARENA)), "a buffer has no place")
        for measure in _measures(procedure):
            tops = _verify_region(arena, procedure.lifetimes(), measure, procedure.capacities)
            for moment, step in enumerate(accesses(procedure.steps)):
                if isinstance(step, Call) and step.kernel in arena.tops:
                    clear = tops.get(moment, 0) <= measure(arena.tops[step.kernel])
                    require(clear, "a live buffer lies in a kernel's scratch")


def _verify_steps(procedure: Procedure, written: set[Buffer]) -> None:
    written.update(procedure.ports[: len(procedure.signature.inputs)])
    for step in accesses(procedure.steps):
        require(written.issuperset(step.reads), "a buffer is read before it is written")
        in_place = isinstance(step, Call) and (
            step.kernel.overwrites or isinstance(step.kernel.body.nodes[-1].op, Scatter)
        )
        require(in_place or set(step.reads).isdisjoint(step.writes), "a step overwrites its input")
        require(all(b.space is not Space.WEIGHTS for b in step.writes), "a weight is written")
        written.update(step.writes)
        if isinstance(step, Call):
            body = step.kernel.body
            expected = [value.type.squeezed for value in body.params + body.results]
            actual = [buffer.type.squeezed for buffer in step.reads + step.writes]
            require(expected == actual, "a call's buffers do not fit its kernel")
    require(written.issuperset(procedure.ports), "an output is never written")
    known = procedure.symbols
    bound = known - procedure.counters
    for kernel in procedure.kernels:
        verify_graph(kernel.body, known)
        shapes = (size for value in kernel.orders for size in value.shape)
        require(all(sizes.symbols(size) <= bound for size in shapes), "a size varies in a loop")


def _verify_orders(procedure: Procedure) -> None:
    """Only a buffer that goes from kernel to kernel, in the arena, may be other than row-major."""
    agreed: dict[Buffer, Order] = {}
    for step in accesses(procedure.steps):
        for position, buffer in enumerate(step.reads + step.writes):
            order = plain = row_major(buffer.type.shape)
            if isinstance(step, Call):
                body = step.kernel.body
                value = (body.params + body.results)[position]
                order, plain = step.kernel.orders[value], row_major(value.shape)
            expected = agreed.setdefault(buffer, order) if buffer.space is Space.ARENA else plain
            require(order == expected, "a buffer's axes are taken in another order than they lie")


def _measures(procedure: Procedure) -> Iterable[Callable[[Size], int]]:
    """Evaluators of sizes at a few points that the entry point accepts."""

    def at(point: Callable[[Symbol], int]) -> Callable[[Size], int]:
        return lambda size: int(sizes.evaluate(size, point))

    is_dynamic = procedure.signature.bindings or procedure.limits
    extremes = [at(lambda s: s.low), at(lambda s: s.high)] if is_dynamic else []
    for measure in (sizes.typical, *extremes):
        if all(measure(condition.margin) >= 0 for condition in procedure.signature.conditions):
            yield measure


def _verify_region(
    region: Region,
    lifetimes: Mapping[Buffer, range],
    measure: Callable[[Size], int],
    capacities: Mapping[Symbol, Size],
) -> dict[int, int]:
    """Checks for overlaps, and gives the end of the highest live buffer at each moment."""
    live: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    size = measure(region.size)
    for buffer, offset in region.offsets.items():
        start, stop = measure(offset), measure(offset + buffer.type.at_capacity(capacities).nbytes)
        require(start % ALIGNMENT == 0, "a buffer is not aligned")
        require(0 <= start <= stop <= size, "a buffer lies outside its region")
        for moment in lifetimes[buffer] if start < stop else ():
            live[moment].append((start, stop))
    for spans in live.values():
        apart = all(first[1] <= second[0] for first, second in pairwise(sorted(spans)))
        require(apart, "two live buffers overlap")
    return {moment: max(spans)[1] for moment, spans in live.items()}
