"""Tiles the loops that write along one axis what they read along another.

Each tile of such an operand is first transposed into scratch memory, in registers, so that every
cache line is fetched once and the loops see only adjacent elements.
"""

from collections.abc import Iterator
from dataclasses import replace

from ingot.backends.cpu.cost import SHUFFLED_STRIDES
from ingot.ir import loops, sizes
from ingot.ir.loops import Block, For, Load, Memory, Reserve, Statement, Store, Transpose
from ingot.ir.sizes import Size, Symbol

_SIDE = 64
"""Of a tile. It equals IG_TILE_SIDE."""
_SHORTEST_SIDE = 8
_FEWEST_ELEMENTS = 1 << 14
_MOST_TILES = 4


def tile_transposes(block: Block) -> Block:
    return _in_block(block, 1)


def _in_block(block: Block, repeats: int) -> Block:
    return tuple(y for x in block for y in (_in_loop(x, repeats) if isinstance(x, For) else [x]))


def _in_loop(loop: For, repeats: int) -> Iterator[Statement]:
    if loop.fold:
        yield loop
    elif repeats * _elements(loop) >= _FEWEST_ELEMENTS and _runs_along_operand(loop):
        yield from _sunk(loop)
    else:
        yield replace(loop, body=_in_block(loop.body, repeats * sizes.typical(loop.extent)))


def _elements(loop: For) -> int:
    inner = sum(_elements(x) for x in loop.body if isinstance(x, For))
    return sizes.typical(loop.extent) * max(1, inner)


def _runs_along_operand(rows: For) -> bool:
    inside = list(loops.walk(rows.body))
    nests = [x for x in inside if isinstance(x, For)]
    # Only then may its loops be taken apart and reordered.
    is_plain = not any(x.fold for x in nests) and not any(isinstance(x, Reserve) for x in inside)
    is_long = sizes.typical(rows.extent) >= _SHORTEST_SIDE
    return is_plain and is_long and any(_transposed_loads(rows, x) for x in nests)


def _transposed_loads(rows: For, columns: For) -> list[tuple[Load, Size]]:
    """The loads of an innermost loop that are dense along `rows`, each with its stride."""
    is_innermost = not any(isinstance(x, For) for x in columns.body)
    if not is_innermost or sizes.typical(columns.extent) < _SHORTEST_SIDE:
        return []
    computed = {loops.result_of(x) for x in loops.walk(rows.body)}
    found = []
    for load in (x for x in columns.body if isinstance(x, Load)):
        down, across = (sizes.linear_in(load.address, x.counter) for x in (rows, columns))
        is_known = computed.isdisjoint(sizes.symbols(load.address))
        if is_known and down and across and down[0] == 1 and across[0] not in (0, 1):
            found += [] if across[0] in SHUFFLED_STRIDES else [(load, across[0])]
    return found[:_MOST_TILES]


def _sunk(rows: For) -> Iterator[For]:
    """Moves a loop inward, by fission and interchange, until it is around an innermost one."""
    for part in _fissioned(rows):
        *before, inner = part.body
        if not isinstance(inner, For) or not _runs_along_operand(part):
            yield part
        elif loads := _transposed_loads(part, inner):
            yield _tiled(part, inner, loads)
        else:
            yield replace(inner, body=tuple(_sunk(replace(part, body=(*before, *inner.body)))))


def _fissioned(rows: For) -> Iterator[For]:
    """A loop for each statement that stores, with the statements that it needs."""
    for at, last in enumerate(rows.body):
        if isinstance(last, For | Store):
            needed = {x for each in loops.walk([last]) for x in loops.uses(each)}
            body: list[Statement] = [last]
            for statement in reversed(rows.body[:at]):
                # One that can fail must run, even if nothing uses its result.
                if loops.result_of(statement) in needed or loops.can_fail(statement):
                    body.insert(0, statement)
                    needed |= loops.uses(statement)
            yield replace(rows, body=tuple(body))


def _tiled(rows: For, columns: For, loads: list[tuple[Load, Size]]) -> For:
    (down, height, row), (across, width, column) = _blocks(rows), _blocks(columns)
    corner: dict[Symbol, Size] = {rows.counter: down * _SIDE, columns.counter: across * _SIDE}
    moved = {rows.counter: down * _SIDE + row, columns.counter: across * _SIDE + column}
    staging: list[Statement] = []
    inner = list(columns.body)
    for load, stride in loads:
        tile = Memory(f"{load.result}_tile", load.memory.dtype, scratch=True)
        start = sizes.substitute(load.address, corner)
        staging += [
            Reserve(tile, _SIDE * _SIDE),
            Transpose(tile, load.memory, start, stride, height, width),
        ]
        inner[inner.index(load)] = Load(load.result, tile, row * _SIDE + column)
    nest = For(row, 0, height, (*rows.body[:-1], For(column, 0, width, tuple(inner))))
    body = loops.map_formulas((nest,), lambda size: sizes.substitute(size, moved))
    assert down.extent is not None and across.extent is not None
    return For(down, 0, down.extent, (For(across, 0, across.extent, (*staging, *body)),))


def _blocks(loop: For) -> tuple[Symbol, Size, Symbol]:
    """The counter of a loop's blocks, the length of one, and the counter within it."""
    block = sizes.counter(f"tile_{loop.counter}", sizes.ceil_divide(loop.extent, _SIDE))
    within = sizes.counter(f"in_{loop.counter}", sizes.minimum(_SIDE, loop.extent))
    return block, sizes.minimum(_SIDE, loop.extent - block * _SIDE), within
