"""Decides how much room each size from data gets. Buffers are then placed for that capacity.

A size's capacity is its bound. But a bound may be missing, or far above what real data needs, so
the runtime can also impose a *limit* on the size. A run that meets a larger value stops, raises the
limit, and starts again. That is only right if it has changed nothing yet that outlasts the run.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ingot.errors import UnsupportedError
from ingot.ir import sizes
from ingot.ir.custom import Custom
from ingot.ir.plan import Call, Procedure, ReadSize, Repeat, Space, Step, inner_steps, walk
from ingot.ir.sizes import LARGEST_SIZE, Size, Symbol


def assign_capacities(procedures: Sequence[Procedure]) -> tuple[Procedure, ...]:
    return tuple(map(_assign, procedures))


def _assign(procedure: Procedure) -> Procedure:
    can_restart = _can_restart(procedure)
    capacities: dict[Symbol, Size] = {}
    limits: dict[Symbol, Symbol] = {}
    for step in procedure.definitions:
        symbol = step.symbol
        assert symbol.bound is not None
        capacity = sizes.maximum(sizes.upper_bound(symbol.bound, capacities), 0)
        if can_restart:
            limits[symbol] = Symbol(f"{symbol.name}_limit", likely=symbol.likely)
            capacity = sizes.minimum(limits[symbol], capacity)
        elif symbol.bound == LARGEST_SIZE:
            raise UnsupportedError(
                f"nothing bounds the size from {step.origin}, and the model has called custom code "
                "with effects by then; give it a bound with torch._check(size <= ...)"
            )
        capacities[symbol] = capacity
    return replace(procedure, capacities=capacities, limits=limits)


def _can_restart(procedure: Procedure) -> bool:
    """Whether every size is defined before the first lasting effect."""
    lasting = {procedure.ports[at] for at in procedure.signature.mutated}
    lasting.update(procedure.buffers(Space.STATE))

    def has_effect(step: Step) -> bool:
        if isinstance(step, Call) and (node := step.kernel.custom_node):
            assert isinstance(node.op, Custom)
            if node.op.is_ordered:
                return True
        return not isinstance(step, Repeat) and not lasting.isdisjoint(step.writes)

    def in_running_order(steps: Iterable[Step]) -> Iterable[Step]:
        """A loop's steps come twice, since its end precedes the start of its next round."""
        for step in steps:
            yield step
            yield from in_running_order(inner_steps(step))
            if isinstance(step, Repeat):
                yield from walk(step.steps)

    is_changed = False
    for step in in_running_order(procedure.steps):
        if isinstance(step, ReadSize) and is_changed:
            return False
        is_changed = is_changed or has_effect(step)
    return True
