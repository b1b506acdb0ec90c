"""Schedules a scatter, in which two updates may hit one element, and must keep their order.

Each thread owns some rows of the result. It goes through all the indices, and makes only the
updates that land in its own rows.
"""

from dataclasses import replace

from ingot.backends.cpu.distribute import BEGIN, END, UNITS
from ingot.backends.cpu.lanes import Lanes
from ingot.ir import indexing, loops, sizes
from ingot.ir.loops import Block, Define, For, Store
from ingot.ir.plan import Kernel
from ingot.ir.sizes import Size

_SHORTEST_RUN = 32
"""Skipping fewer updates than this would save less than the branch costs."""
_FEWEST_LANES = 4


def divide_scatter(block: Block, kernel: Kernel) -> tuple[Block, Size]:
    """The loops, restricted to the units from `BEGIN` up to `END`, and the most units."""
    (result,) = kernel.body.results
    order = kernel.orders[result]
    strides = indexing.dense_strides(result.shape, order)
    most: Size = 0
    first, end = (sizes.counter(name, result.type.numel + 1) for name in ("first_row", "end_row"))

    def changed(loop: For) -> list[For]:
        nonlocal most
        inside = list(loops.walk(loop.body))
        store = next((x for x in inside if isinstance(x, Store) and not x.memory.scratch), None)
        if most != 0 or store is None:
            return [loop]
        if not any(isinstance(x, For) for x in inside) and _run(loop) >= _FEWEST_LANES:
            loop = replace(loop, vector=Lanes.of(loop).stride(store) == 1)
        moving = {loop.counter, *map(loops.result_of, inside)}
        moving |= {x.counter for x in inside if isinstance(x, For)}
        for stride in (strides[axis] for axis in reversed(order) if _run(loop) >= _SHORTEST_RUN):
            if sizes.at_most(1, stride) and moving.isdisjoint(
                sizes.symbols(row := store.address // stride)
            ):
                most = result.type.numel // stride
                owned = sizes.minimum(row - first + 1, end - row)
                once = sizes.counter(f"owns_{loop.counter}", 1)
                return [For(once, 0, sizes.clamp(owned, 0, 1), (loop,))]
        return [loop]

    block = loops.map_loops(block, changed)
    share = Define(first, BEGIN * most // UNITS), Define(end, END * most // UNITS)
    return block if most == 0 else (*share, *block), sizes.maximum(most, 1)


def _run(loop: For) -> int:
    """How many updates the loop typically makes."""
    updating = [x for x in loop.body if isinstance(x, For) and loops.writes_result(x)]
    return sizes.typical(loop.extent) * max(map(_run, updating), default=1)
