"""Loop fission: cuts a pass over a row where a long function would wait for a chain of operations.

A core overlaps iterations only as far as its scheduler holds their waiting instructions, so a long
body runs at the latency of its chain. Shorter loops, with rows in L1 between them, fill the pipes.
"""

from collections.abc import Iterator
from dataclasses import replace

from ingot.backends.cpu.cost import cost, is_long_function
from ingot.backends.cpu.lanes import Lanes
from ingot.ir import loops, sizes
from ingot.ir.loops import Apply, Block, For, Load, Memory, Reserve, Statement, Store, Temp

_LONG_CHAIN = 3
"""So many additions, each waiting for the last, are worth a store and a load."""
_SHORTEST_ROW, _LONGEST_ROW = 128, 2048


def split_chains(block: Block) -> Block:
    """Leaves a row's only pass whole, since its arithmetic hides the wait for memory."""

    def changed(rows: For) -> list[For]:
        if sum(isinstance(x, For) and x.vector for x in rows.body) < 2:
            return [rows]
        return [replace(rows, body=tuple(x for each in rows.body for x in _split(each)))]

    return loops.map_loops(block, changed)


def _split(loop: Statement) -> Iterator[Statement]:
    if not (isinstance(loop, For) and _is_splittable(loop) and (cuts := _cuts(loop.body))):
        yield loop
        return
    at = min(cuts, key=lambda at: sum(not _is_in_row(x) for x in _live(loop, at)))
    live = _live(loop, at)
    rows = {
        x.result: Memory(f"{x.result}_row", x.result.dtype, scratch=True)
        for x in live
        if not _is_in_row(x)
    }
    stores = [Store(row, loop.counter, x) for x, row in rows.items()]
    loads = [Load(x.result, rows[x.result], loop.counter) if x.result in rows else x for x in live]
    yield from (Reserve(row, loop.extent) for row in rows.values())
    yield replace(loop, body=_without_dead((*loop.body[:at], *stores)), fold=None)
    yield from _split(replace(loop, body=(*loads, *loop.body[at:])))


def _is_splittable(loop: For) -> bool:
    fits = sizes.at_most(_SHORTEST_ROW, loop.extent) and sizes.at_most(loop.extent, _LONGEST_ROW)
    if not (fits and loop.vector) or loop.after:
        return False
    lanes, written = Lanes.of(loop), {x.memory for x in loop.body if isinstance(x, Store)}
    return not any(isinstance(x, Load) and x.memory in written for x in loop.body) and all(
        isinstance(x, Load | Apply | Store) and lanes.touch(x) and not loops.can_fail(x)
        for x in loop.body
    )


def _cuts(body: Block) -> list[int]:
    """The places just before the first long function that follows a chain, the nearest first."""
    depths: dict[Temp, int] = {}
    costs = [sizes.typical(cost((x,))) for x in body]
    for at, statement in enumerate(body):
        if not isinstance(statement, Apply):
            continue
        if is_long_function(statement) and max(depths.values(), default=0) >= _LONG_CHAIN:
            return [x for x in range(at, 0, -1) if sum(costs[x:at]) < _LONG_CHAIN]
        depths[statement.result] = costs[at] + max(depths.get(x, 0) for x in statement.operands)
    return []


def _live(loop: For, at: int) -> list[Load | Apply]:
    """The statements before a cut whose results are used after it."""
    used = {x for each in (*loop.body[at:], loop) for x in loops.uses(each)}
    return [x for x in loop.body[:at] if isinstance(x, Load | Apply) and x.result in used]


def _is_in_row(statement: Statement) -> bool:
    return isinstance(statement, Load) and statement.memory.scratch


def _without_dead(body: Block) -> Block:
    used = {x for statement in body for x in loops.uses(statement)}
    return tuple(x for x in body if not isinstance(x, Load) or x.result in used)
