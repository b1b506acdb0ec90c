"""A rough count of cycles, to choose among schedules and to tell small kernels from large."""

from ingot.backends.c import vectors
from ingot.backends.cpu.lanes import MOST_LANES, Lanes
from ingot.ir import loops, sizes
from ingot.ir.dtypes import item_size
from ingot.ir.loops import Apply, Block, For, Literal, Load, Sort, Statement, Store, Temp, Transpose
from ingot.ir.primitives import Pointwise
from ingot.ir.sizes import Size

SHUFFLED_STRIDES = (-1, 2, 3, 4)
_ACROSS_LANES = 8
_LONG_FUNCTION = 16
_PIECEWISE_COST = 3
_SORT_COST = 64
_TRANSPOSE_COST = 2048


def cost(block: Block, lanes: Lanes | None = None) -> Size:
    return sizes.total(_statement_cost(statement, lanes) for statement in block)


def iteration_cost(loop: For, lanes: Lanes | None = None) -> Size:
    """The cost of one iteration, which in a vector loop covers several elements."""
    overhead = _ACROSS_LANES if loop.after and loop.vector else 3 if loop.fold else 1
    return overhead + cost(loop.body + loop.after, Lanes.of(loop) if loop.vector else lanes)


def is_long_function(statement: Statement) -> bool:
    """Whether it costs as much as a polynomial approximation, such as that of exp."""
    return isinstance(statement, Apply) and sizes.typical(cost((statement,))) >= _LONG_FUNCTION


def _statement_cost(statement: Statement, lanes: Lanes | None) -> Size:
    if isinstance(statement, For):
        trips = sizes.ceil_divide(statement.extent, MOST_LANES if statement.vector else 1)
        finish = _ACROSS_LANES if statement.vector and statement.fold else 0
        return trips * iteration_cost(statement, lanes) + finish
    if isinstance(statement, Sort):
        return 8 * statement.count + _SORT_COST * statement.keep
    if isinstance(statement, Transpose):
        return _TRANSPOSE_COST
    each = 0 if isinstance(statement, Literal) else 1
    if isinstance(statement, Apply) and isinstance(statement.op, Pointwise):
        each = statement.op.function.cost
    if not lanes or not lanes.touch(statement):
        return each
    if not lanes.has_vector_form(statement):
        if isinstance(statement, Load) and lanes.usual_stride(statement):
            return _PIECEWISE_COST + _edge_share(statement, lanes, 2 * MOST_LANES)
        return each * MOST_LANES + 2
    if isinstance(statement, Load | Store) and (stride := lanes.stride(statement)) != 1:
        is_shuffled = isinstance(statement, Load) and stride in SHUFFLED_STRIDES
        is_narrow = item_size(statement.memory.dtype) < 4  # Each is inserted on its own.
        return 4 if is_shuffled else (1 + is_narrow) * MOST_LANES + 2
    temps = (x for x in (loops.result_of(statement), *loops.uses(statement)) if isinstance(x, Temp))
    return each * (2 if any(vectors.is_wide(x.dtype) for x in temps) else 1)


def _edge_share(load: Load, lanes: Lanes, whole: int) -> int:
    """The part of a cost that falls on each vector, if only those that cross an edge pay it."""
    assert lanes.counter.extent is not None
    run = min(map(sizes.typical, (lanes.counter.extent, *lanes.periods(load))))
    return whole * MOST_LANES // max(run, MOST_LANES)
