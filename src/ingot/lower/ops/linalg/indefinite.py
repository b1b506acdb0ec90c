"""The LDL factorization of a symmetric matrix, with LAPACK's Bunch-Kaufman pivoting.

D has blocks of one row or two. A block of two is eliminated at the step of its first row, and that
matrix of the batch is left unchanged at the step of the second.
"""

from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.hot import LDL
from ingot.lower.lowering import Context, Lowered, RefusedError, Table
from ingot.lower.ops.common import check, operand
from ingot.lower.ops.linalg.matrices import (
    Iteration,
    batched_like,
    combined,
    diagonal,
    first_failure,
    is_large,
    largest_row,
    offsets,
    on_kernel,
    part,
    repeat,
    results,
    row_at,
    row_numbers,
    swap_rows,
    symmetric,
    transposed,
    zeros,
)
from ingot.lower.ops.terms import Term, where


def _choose_pivot(at: Iteration, matrix: Term) -> tuple[Term, Term]:
    """Chooses the pivot row, and whether the block has two rows."""
    rows, column = row_numbers(matrix), abs(at.column(matrix))
    below = where(rows > at.index, column, 0)
    candidate, peak, own = largest_row(below), combined(below, "max", -2), at.row(column)
    across = abs(transposed(row_at(matrix, candidate)))
    row_peak = combined(where((rows < at.index) | rows.equals(candidate), 0, across), "max", -2)
    moves = (own < LDL.THRESHOLD * peak) & (own < LDL.THRESHOLD * peak * (peak / row_peak))
    chosen = where(moves, candidate, at.index)
    return chosen, moves & (row_at(across, candidate) < LDL.THRESHOLD * row_peak)


def _block_solve(own: Term, coupling: Term, other: Term, x: Term, y: Term) -> Term:
    """Solves a 2 by 2 block for its first unknown, scaled by `coupling`, its largest element."""
    return (other / coupling * x - y) / coupling / (own / coupling * (other / coupling) - 1)


def _eliminate(at: Iteration, matrix: Term, held: Term, waiting: Term) -> tuple[Term, ...]:
    """Does one step. In a second row, `held` is its column and `waiting` its negative pivot."""
    rows, idle = row_numbers(matrix), waiting < 0
    chosen, paired = _choose_pivot(at, matrix)
    last = where(paired, chosen.lift(at.index + 1), at.index)
    swapped = transposed(swap_rows(transposed(swap_rows(matrix, last, chosen)[0]), last, chosen)[0])
    after = Iteration(at.builder, sizes.minimum(at.index + 1, matrix.shape[-1] - 1))
    first, second = at.column(swapped), after.column(swapped)
    own, coupling, other = at.row(first), after.row(first), after.row(second)
    alone = first / where(own.equals(0), 1, own)
    left = where(paired, _block_solve(own, coupling, other, first, second), alone)
    right = _block_solve(other, coupling, own, second, first)
    rest = swapped - left * transposed(first) - where(paired, right * transposed(second), 0)
    pivot = where(paired, -1 - chosen, chosen + 1).cast(waiting.dtype)
    return (
        where(idle, matrix, symmetric(rest)),
        where(rows > last, right, second),
        where(paired & ~idle, pivot, 0),
        transposed(where(idle, held, where(rows > last, left, first))),
        where(idle, waiting, pivot),
    )


def _factor(context: Context, source: Value, *, hermitian: bool, check_errors: bool) -> Lowered:
    if source.shape[-2] != source.shape[-1]:
        raise RefusedError("its matrix may not be square; select the same rows and columns")
    matrix, size = symmetric(operand(context, source)), source.shape[-1]
    if 0 in source.shape:
        return results(context, None, None, zeros(matrix, 1, 1))
    if is_large(matrix):
        both = on_kernel(LDL(), matrix)
        columns, pivots = part(both, -1, 0, size), part(both, -1, size, 1)
    else:
        start = matrix, zeros(matrix, size, 1), zeros(matrix, 1, 1)
        *_, columns, pivots = repeat(size, _eliminate, *start)
    failed = (pivots > 0) & diagonal(columns).equals(0)
    if check_errors:
        check(~failed, "the matrix is singular")
    packed = where(offsets(matrix) > 0, 0, transposed(columns))
    return results(context, packed, pivots, first_failure(failed))


def _shifted(column: Term, by: int) -> Term:
    """Moves each row up by `by`, which is 1 or -1, and fills in 0."""
    builder, axis = column.builder, len(column.shape) - 2
    padded = Term(builder, builder.pad(column.value, axis, 1, 1, 0))
    return part(padded, -2, 1 + by, column.shape[-2])


def _solve(context: Context, factors: Value, order: Value, given: Value, **_: bool) -> Lowered:
    packed, size = operand(context, factors), factors.shape[-1]
    pivots = operand(context, order, DType.float64).reshape((*order.shape, 1))
    check((abs(pivots) > 0) & (abs(pivots) <= size), "a pivot is out of bounds")
    numbers = row_numbers(pivots)
    # Negative pivots come in pairs, so a block starts at every other one.
    earlier = combined(((pivots < 0) & (offsets(packed) >= 0)).cast(DType.int64), "add", -2)
    is_first = (pivots < 0) & transposed(earlier).map("and", 1).equals(1)
    is_second = (pivots < 0) & ~is_first
    last = where(is_first, numbers + 1, numbers).clamp(high=size - 1)
    chosen = where(is_second, numbers, abs(pivots) - 1)
    lower = where(numbers > transposed(last), packed, 0)

    def forward(at: Iteration, x: Term) -> list[Term]:
        x = swap_rows(x, at.row(last), at.row(chosen))[0]
        return [x - at.column(lower) * at.row(x)]

    def backward(at: Iteration, x: Term) -> list[Term]:
        known = combined(at.column(lower) * x, "add", -2)
        x = where(row_numbers(x).equals(at.index), x - known, x)
        return [swap_rows(x, at.row(last), at.row(chosen))[0]]

    (x,) = repeat(size, forward, batched_like(operand(context, given), packed))
    own, beneath = diagonal(packed), diagonal(_shifted(packed, 1))
    other, y = (where(is_first, _shifted(z, 1), _shifted(z, -1)) for z in (own, x))
    coupling = where(is_first, beneath, _shifted(beneath, -1))
    x = where(pivots > 0, x / own, _block_solve(own, coupling, other, x, y))
    return results(context, *repeat(size, backward, x, backward=True))


TABLE: Table = {"linalg_ldl_factor_ex": _factor, "linalg_ldl_solve": _solve}
