"""Has a loop that only fills a huge tensor, such as an embedding's gradient, bypass the caches."""

from dataclasses import replace

from ingot.backends.cpu.lanes import Lanes
from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.loops import Block, For, Store

_FEWEST_ELEMENTS = 1 << 22
"""Of a larger tensor, little would still be in a cache when the next kernel reads it."""


def stream_fill(block: Block) -> Block:
    """An ordinary store reads its cache line first, so this halves the traffic."""
    match block:
        case (*before, For(body=(Store(combiner=None) as store,)) as loop) if loop.vector:
            is_dense = store.memory.dtype is DType.float32 and Lanes.of(loop).stride(store) == 1
            if is_dense and sizes.typical(loop.extent) >= _FEWEST_ELEMENTS:
                return (*before, replace(loop, body=(replace(store, streams=True),)))
    return block
