"""Makes an epilogue prefetch its operands and results for the next tile, the one below its own."""

from collections.abc import Iterator
from dataclasses import replace

from ingot.backends.cpu.lanes import Lanes
from ingot.backends.loops.build_loops import ROWS, TILE
from ingot.ir import loops, sizes
from ingot.ir.loops import Block, For, Load, Prefetch, Statement, Store

_CACHED_ELEMENTS = 1 << 15
"""A result this small is still in L2 from its last use."""


def prefetch_next_tile(block: Block) -> Block:
    *before, rows = block
    assert isinstance(rows, For)

    def fetching(columns: For) -> Iterator[Statement]:
        lanes = Lanes.of(columns)
        for statement in columns.body:
            if isinstance(statement, Load | Store) and statement.memory != TILE:
                line = sizes.linear_in(statement.address, rows.counter)
                if line and line[0] != 0 and lanes.stride(statement) == 1:
                    yield Prefetch(statement.memory, statement.address + line[0] * ROWS)
            yield statement

    def changed(columns: For) -> list[For]:
        large = sizes.typical(rows.extent * columns.extent) > _CACHED_ELEMENTS
        return [
            replace(columns, body=(*fetching(columns),)) if columns.vector and large else columns
        ]

    return (*before, replace(rows, body=loops.map_loops(rows.body, changed)))
