"""Loop fusion: reduces a row in the pass that computes it, which hides the latency of the sum."""

from dataclasses import replace

from ingot.backends.cpu.cost import is_long_function
from ingot.ir import loops, sizes
from ingot.ir.loops import Apply, Block, For, Load, Prefetch, Statement, Store
from ingot.ir.primitives import COPY


def join_passes(block: Block) -> Block:
    return loops.map_loops(block, lambda rows: [replace(rows, body=_with_joins(rows.body))])


def _with_joins(body: Block) -> Block:
    result: list[Statement] = []
    for statement in body:
        if result and (joined := _joined(result[-1], statement)):
            result[-1] = joined
        else:
            result.append(statement)
    return tuple(result)


def _joined(fill: Statement, total: Statement) -> For | None:
    if not (isinstance(fill, For) and isinstance(total, For) and fill.vector and total.vector):
        return None
    if fill.fold or not total.fold or total.after or fill.stop != total.stop:
        return None
    if any(map(is_long_function, fill.body)):  # Its loop has no room for more waiting work.
        return None
    *computing, store = fill.body
    if not (isinstance(store, Store) and store.memory.scratch and store.address == fill.counter):
        return None
    reading = loops.map_formulas(
        total.body, lambda size: sizes.substitute(size, {total.counter: fill.counter})
    )
    row_loads = [x for x in reading if isinstance(x, Load) and x.memory == store.memory]
    if any(x.address != store.address for x in row_loads):
        return None
    if not all(map(_has_no_effect, (*computing, *reading))):
        return None
    forwarded = {x: Apply(x.result, COPY, (store.value,)) for x in row_loads}
    body = (*fill.body, *(forwarded.get(x, x) if isinstance(x, Load) else x for x in reading))
    return replace(fill, body=body, fold=total.fold)


def _has_no_effect(statement: Statement) -> bool:
    return isinstance(statement, Load | Apply | Prefetch) and not loops.can_fail(statement)
