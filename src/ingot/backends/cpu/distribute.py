"""Parallelizes a kernel: divides its loops into units of work, which threads take in ranges."""

from dataclasses import replace

from ingot.backends.cpu.cost import cost, iteration_cost
from ingot.backends.cpu.lanes import MOST_LANES
from ingot.ir import indexing, loops, sizes
from ingot.ir.loops import Block, Define, For, Statement, Store
from ingot.ir.sizes import Size

BEGIN, END, UNITS = map(sizes.variable, ("begin", "end", "units"))

_UNIT_COST = 1024
"""The cycles in a unit: enough to hide the index arithmetic at its start."""
_REPEATABLE_COST = 64
"""So many cycles of work outside a loop may be repeated for each of its units."""
_WORTH_DIVIDING = 16 * _UNIT_COST


def distribute(block: Block) -> tuple[Block, Size]:
    """The loops, restricted to the units from `BEGIN` up to `END`, and the number of units."""
    if sizes.typical(cost(block)) > _WORTH_DIVIDING:
        block = tuple(_as_loop(at, x) for at, x in enumerate(block))
    nests = [statement for statement in block if loops.writes_result(statement)]
    shared = sizes.typical(cost(tuple(x for x in block if not loops.writes_result(x))))
    dominant = shared > max(_REPEATABLE_COST, sizes.typical(cost(block)) // 16)
    if dominant or not all(map(_is_independent, nests)):
        return block, 1
    result: list[Statement] = []
    first: Size = 0
    for statement in block:
        if isinstance(statement, For) and loops.writes_result(statement):
            statement, units = _divided(statement, BEGIN - first, END - first)
            first += units
        result.append(statement)
    return tuple(result), first


def _as_loop(at: int, statement: Statement) -> Statement:
    """A lone store, such as the corner of a padded image, must not keep the rest on one thread."""
    if not isinstance(statement, Store) or not loops.writes_result(statement):
        return statement
    return For(sizes.counter(f"once{at}", 1), 0, 1, (statement,))


def _is_independent(statement: Statement) -> bool:
    return isinstance(statement, For) and statement.fold is None


def _divided(loop: For, begin: Size, end: Size) -> tuple[For, Size]:
    """Flattens outer loops until an iteration is small, and takes the next one in chunks."""
    outer: list[For] = []
    while inner := _only_nest(loop):
        outer.append(loop)
        loop = inner
    chunk = max(1, _UNIT_COST // max(1, sizes.typical(iteration_cost(loop))))
    chunk *= MOST_LANES if loop.vector else 1
    shape = (*(each.extent for each in outer), sizes.ceil_divide(loop.extent, chunk))
    units, begin = sizes.product(shape), sizes.maximum(begin, 0)

    def chunks(start: Size, stop: Size) -> For:
        return replace(loop, start=start * chunk, stop=sizes.minimum(stop * chunk, loop.extent))

    if not outer:
        return chunks(begin, end), units
    unit = sizes.counter(f"unit_{loop.counter}", units)
    part = sizes.counter(f"chunk_{loop.counter}", shape[-1])
    counters = (*(each.counter for each in outer), part)
    body = (*(x for each in outer for x in each.body[:-1]), chunks(part, part + 1))
    used = {variable for statement in loops.walk(body) for variable in loops.uses(statement)}
    found = [x for x in map(Define, counters, indexing.unflatten(unit, shape)) if x.result in used]
    return For(unit, begin, sizes.minimum(end, units), (*found, *body)), units


def _only_nest(loop: For) -> For | None:
    """The inner loop, if `loop`'s iterations are too large for units and do little else."""
    *before, last = loop.body
    if loop.vector or sizes.typical(iteration_cost(loop)) <= 2 * _UNIT_COST:
        return None
    light = sizes.typical(cost(tuple(before))) <= _REPEATABLE_COST
    alone = not any(map(loops.writes_result, before))
    return last if isinstance(last, For) and not last.fold and light and alone else None
