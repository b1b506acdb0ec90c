"""Finds interleaved loads, such as those of a pixel's colours, which can share one wide load."""

from dataclasses import replace

from ingot.backends.cpu.lanes import Lanes
from ingot.ir import loops
from ingot.ir.loops import Block, For, Load, Statement


def group_loads(block: Block) -> Block:
    return loops.map_loops(block, lambda loop: [_grouped(loop) if loop.vector else loop])


def _grouped(loop: For) -> For:
    lanes = Lanes.of(loop)
    loads = [x for x in loop.body if isinstance(x, Load) and lanes.stride(x) in (2, 3, 4)]
    addresses = {(x.memory, x.address) for x in loads}

    def grouped(load: Statement) -> Statement:
        if not isinstance(load, Load) or load not in loads:
            return load
        stride = lanes.stride(load)
        assert isinstance(stride, int)
        near = [
            x for x in range(1 - stride, stride) if (load.memory, load.address + x) in addresses
        ]
        if near[-1] - near[0] >= stride:
            return load
        return replace(load, before=-near[0], after=near[-1])

    return replace(loop, body=tuple(map(grouped, loop.body)))
