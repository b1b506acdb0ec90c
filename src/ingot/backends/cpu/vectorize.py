"""Chooses which loop of each nest to vectorize, by estimated cost. It need not be the innermost.

So a sum over columns keeps a vector of sums, and a short inner axis leaves the lanes to a long one.
"""

from dataclasses import replace

from ingot.backends.cpu.cost import cost
from ingot.backends.cpu.lanes import Lanes
from ingot.ir import loops, sizes
from ingot.ir.dtypes import FLOATS
from ingot.ir.loops import Block, For, Sort, Store, Transpose


def vectorize(block: Block) -> Block:
    return tuple(_cheapest(x) if isinstance(x, For) else x for x in block)


def _cheapest(loop: For) -> For:
    choices = [replace(loop, body=vectorize(loop.body))]
    if _can_run_in_lanes(loop) and _has_vector_work(loop):
        choices.append(replace(loop, vector=True))
    return min(choices, key=lambda choice: sizes.typical(cost((choice,))))


def _can_run_in_lanes(loop: For) -> bool:
    inside = list(loops.walk(loop.body))
    if any(isinstance(statement, Sort | Transpose) for statement in inside):
        return False
    own = {loops.result_of(statement) for statement in inside}
    stores = (x for x in inside if isinstance(x, Store) and x.memory not in own)
    apart = all(loop.counter in sizes.symbols(store.address) for store in stores)
    return apart and (not loop.after or _may_regroup(loop))


def _may_regroup(scan: For) -> bool:
    """Whether the order of its operations does not show.

    Otherwise a running sum of numbers that are not negative might fall, by rounding.
    """
    assert scan.fold
    return scan.fold.result.dtype not in FLOATS or scan.fold.combiner.name in ("max", "min")


def _has_vector_work(loop: For) -> bool:
    """Whether any statement has a vector form. If none has, vectorizing only spills values."""
    lanes = Lanes.of(loop)
    return any(lanes.touch(x) and lanes.has_vector_form(x) for x in loops.walk(loop.body))
