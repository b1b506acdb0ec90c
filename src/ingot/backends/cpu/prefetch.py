"""Has loops prefetch what comes next, where the hardware's prefetcher would ask too late."""

from collections.abc import Iterator
from dataclasses import replace

from ingot.backends.cpu.cost import iteration_cost
from ingot.backends.cpu.lanes import Lanes
from ingot.backends.loops.build_loops import ROWS, TILES
from ingot.ir import loops, sizes
from ingot.ir.loops import Block, For, Load, Locate, Prefetch, Statement, Store, Temp
from ingot.ir.sizes import Size, Symbol

_CACHED_ELEMENTS = 1 << 15
"""A result this small is still in L2 from its last use."""
_UNCACHED_ELEMENTS = 1 << 18
_ROWS_AHEAD = 16
_LONGEST_ROW = 512
"""The hardware's prefetcher follows a longer row."""
_SHORT_BODY, _ROW_UNROLL = 6, 4
"""A short row's loop is unrolled, so that the CPU has more rows on their way at once."""


def prefetch_next_tile(block: Block) -> Block:
    """Has an epilogue prefetch its operands and results for the tile below its own."""
    *before, rows = block
    assert isinstance(rows, For)

    def fetching(columns: For) -> Iterator[Statement]:
        steps = dict(_streams(columns, rows.counter))
        for statement in columns.body:
            if isinstance(statement, Load | Store) and statement in steps:
                yield Prefetch(statement.memory, statement.address + steps[statement] * ROWS)
            yield statement

    def changed(columns: For) -> list[For]:
        large = sizes.typical(rows.extent * columns.extent) > _CACHED_ELEMENTS
        return [
            replace(columns, body=(*fetching(columns),)) if columns.vector and large else columns
        ]

    return (*before, replace(rows, body=loops.map_loops(rows.body, changed)))


def prefetch_next_row(block: Block) -> Block:
    """Where a row is read and then worked on, as by a norm, overlaps the two with the next row."""

    def changed(rows: For) -> list[For]:
        passes = [x for x in rows.body if isinstance(x, For) and x.vector]
        if len(passes) < 2:
            return [rows]
        busiest = max(passes, key=lambda loop: sizes.typical(iteration_cost(loop)))
        if sizes.typical(rows.extent * busiest.extent) <= _CACHED_ELEMENTS:
            return [rows]
        ahead = dict.fromkeys(
            Prefetch(
                load.memory, sizes.substitute(load.address + step, {x.counter: busiest.counter})
            )
            for x in passes
            if x is not busiest and x.extent == busiest.extent
            for load, step in _streams(x, rows.counter)
            if isinstance(load, Load) and _is_known(load, x, rows)
        )
        fetching = replace(busiest, body=(*ahead, *busiest.body))
        return [replace(rows, body=tuple(fetching if x is busiest else x for x in rows.body))]

    return loops.map_loops(block, changed)


def prefetch_gathered_rows(block: Block) -> Block:
    """Where indices pick rows of a large table, reads an index ahead, and prefetches its row."""

    def changed(rows: For) -> list[For]:
        loads = {x.result: x for x in rows.body if isinstance(x, Load) and not x.memory.scratch}
        for locate in (x for x in rows.body if isinstance(x, Locate) and x.index in loads):
            if not rows.vector and _is_known(loads[locate.index], rows, rows):
                rows = _looking_ahead(rows, loads[locate.index], locate)
        return [rows]

    return loops.map_loops(block, changed)


def _looking_ahead(rows: For, load: Load, locate: Locate) -> For:
    row = locate.result
    later = replace(locate, index=Temp(f"{load.result}_ahead", load.result.dtype))
    later = replace(later, result=sizes.counter(f"{row}_ahead", locate.limit))
    step = sizes.minimum(rows.counter + _ROWS_AHEAD, rows.extent - 1)

    def fetching(columns: For) -> list[For]:
        ahead = [
            Prefetch(x.memory, sizes.substitute(x.address, {row: later.result}))
            for x, stride in _streams(columns, row)
            if columns.vector
            and isinstance(x, Load)
            and sizes.typical(stride * locate.limit) >= _UNCACHED_ELEMENTS
            and sizes.typical(columns.extent) <= _LONGEST_ROW
            and _is_known(x, columns, columns)
        ]
        unroll = _ROW_UNROLL if ahead and len(columns.body) <= _SHORT_BODY else 1
        return [replace(columns, body=(*ahead, *columns.body), unroll=unroll)]

    body = loops.map_loops(rows.body, fetching)
    if body == rows.body or rows.counter not in sizes.symbols(load.address):
        return rows
    at = body.index(locate) + 1
    index = Load(later.index, load.memory, sizes.substitute(load.address, {rows.counter: step}))
    return replace(rows, body=(*body[:at], index, later, *body[at:]))


def _is_known(load: Load, columns: For, rows: For) -> bool:
    """Whether its address depends on nothing that a row computes."""
    computed = {loops.result_of(x) for x in loops.walk(rows.body)} - {columns.counter}
    return computed.isdisjoint(sizes.symbols(load.address))


def _streams(columns: For, row: Symbol) -> Iterator[tuple[Load | Store, Size]]:
    """A vector loop's dense accesses to operands that move with the row, and by how much."""
    lanes = Lanes.of(columns)
    for x in columns.body:
        if isinstance(x, Load | Store) and x.memory not in TILES.values() and not x.memory.scratch:
            line = sizes.linear_in(x.address, row)
            if line and line[0] != 0 and lanes.stride(x) == 1:
                yield x, line[0]
