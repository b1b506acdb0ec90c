"""Chooses the loops that run in lanes. Any loop of a nest may: the cheapest choice wins.

So a sum over columns keeps a vector of sums, and a short inner axis leaves the lanes to a long one.
"""

from dataclasses import replace

from ingot.codegen import loops
from ingot.codegen.cost import cost
from ingot.codegen.lanes import VECTOR_DTYPES
from ingot.codegen.loops import Block, Loop, Sort, Store
from ingot.ir import sizes


def vectorize(block: Block) -> Block:
    return tuple(_cheapest(x) if isinstance(x, Loop) else x for x in block)


def _cheapest(loop: Loop) -> Loop:
    choices = [replace(loop, body=vectorize(loop.body))]
    if _can_run_in_lanes(loop):
        choices.append(replace(loop, vector=True))
    return min(choices, key=lambda choice: sizes.typical(cost((choice,))))


def _can_run_in_lanes(loop: Loop) -> bool:
    inside = list(loops.walk(loop.body))
    if any(isinstance(statement, Sort) for statement in inside):
        return False
    own = {loops.result_of(statement) for statement in inside}
    stores = (x for x in inside if isinstance(x, Store) and x.memory not in own)
    apart = all(loop.counter in sizes.symbols(store.address) for store in stores)
    return apart and not loop.after and (not loop.fold or loop.fold.result.dtype in VECTOR_DTYPES)
