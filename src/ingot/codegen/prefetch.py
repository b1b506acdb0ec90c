"""Has an epilogue ask for the memory of the tile below its own, which is computed next."""

from collections.abc import Iterator
from dataclasses import replace

from ingot.codegen import loops
from ingot.codegen.build_loops import ROWS, TILE
from ingot.codegen.lanes import Lanes
from ingot.codegen.loops import Block, Load, Loop, Prefetch, Statement, Store
from ingot.ir import sizes

_CACHED_ELEMENTS = 1 << 15
"""A result this small is still in the cache from its last use."""


def prefetch_next_tile(block: Block) -> Block:
    *before, rows = block
    assert isinstance(rows, Loop)

    def fetching(columns: Loop) -> Iterator[Statement]:
        lanes = Lanes.of(columns)
        for statement in columns.body:
            if isinstance(statement, Load | Store) and statement.memory != TILE:
                line = sizes.linear_in(statement.address, rows.counter)
                if line and line[0] != 0 and lanes.stride(statement) == 1:
                    yield Prefetch(statement.memory, statement.address + line[0] * ROWS)
            yield statement

    def changed(columns: Loop) -> list[Loop]:
        large = sizes.typical(rows.extent * columns.extent) > _CACHED_ELEMENTS
        return [
            replace(columns, body=(*fetching(columns),)) if columns.vector and large else columns
        ]

    return (*before, replace(rows, body=loops.map_loops(rows.body, changed)))
