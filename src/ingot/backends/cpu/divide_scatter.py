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
        store = next((x for x in loop.body if isinstance(x, Store) and not x.memory.scratch), None)
        if store is None:
            return [loop]
        lanes, length = Lanes.of(loop), sizes.typical(loop.extent)
        is_innermost = not any(isinstance(x, For) for x in loop.body)
        loop = replace(
            loop, vector=is_innermost and lanes.stride(store) == 1 and length >= _FEWEST_LANES
        )
        for stride in (strides[axis] for axis in reversed(order) if length >= _SHORTEST_RUN):
            if sizes.at_most(1, stride) and lanes.varying.isdisjoint(
                sizes.symbols(row := store.address // stride)
            ):
                most = result.type.numel // stride
                inside = sizes.minimum(row - first + 1, end - row)
                once = sizes.counter(f"owns_{loop.counter}", 1)
                return [For(once, 0, sizes.clamp(inside, 0, 1), (loop,))]
        return [loop]

    block = loops.map_loops(block, changed)
    share = Define(first, BEGIN * most // UNITS), Define(end, END * most // UNITS)
    return block if most == 0 else (*share, *block), sizes.maximum(most, 1)
