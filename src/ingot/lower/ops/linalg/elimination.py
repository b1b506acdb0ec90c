"""The Cholesky and LU factorizations, and the solves, inverses and determinants that use them."""

from __future__ import annotations

from dataclasses import dataclass

from ingot import torch_compat
from ingot.ir import indexing, sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.hot import LU, Cholesky, Substitute
from ingot.lower.lowering import Context, DeclinedError, EagerLayout, Lowered, RefusedError, Table
from ingot.lower.ops.common import check, demand_at_most, operand
from ingot.lower.ops.linalg.matrices import (
    MAX_EXACT_FLOAT32,
    Iteration,
    batched_like,
    column_numbers,
    combined,
    diagonal,
    expanded,
    first_failure,
    flipped,
    identity,
    is_large,
    largest_row,
    offsets,
    on_kernel,
    part,
    repeat,
    results,
    row_numbers,
    swap_rows,
    symmetric,
    take_rows,
    transposed,
    upper_triangle,
    zeros,
)
from ingot.lower.ops.terms import Term, where

_SINGULAR = "the matrix is singular"
_INDEFINITE = "the matrix is not positive-definite"


def substitute(triangle: Term, given: Term, upper: bool, unit: bool = False) -> Term:
    """Solves `triangle @ x = given` by substitution. The other triangle affects no result."""

    def step(at: Iteration, rest: Term) -> tuple[Term, Term]:
        column = at.column(triangle)
        solved = at.row(rest) if unit else at.row(rest) / at.row(column)
        # This overwrites the rows that are already solved, but they are not read again.
        return rest - column * solved, solved

    given = batched_like(given, triangle)
    given.builder.demand_equal(triangle.shape[-1], given.shape[-2])
    if is_large(triangle) and 0 not in given.shape:
        # An upper triangle is a lower one, read from its end.
        rows, both = ((-2,), (-2, -1)) if upper else ((), ())
        square = expanded(triangle, (*triangle.shape[:-2], *[given.shape[-2]] * 2))
        solution = on_kernel(Substitute(unit), flipped(square, *both), flipped(given, *rows))
        return flipped(solution, *rows)
    return given if 0 in given.shape else repeat(given.shape[-2], step, given, backward=upper)[1]


def _upper_factor(matrix: Term) -> Term:
    """Computes the upper Cholesky factor, from the upper triangle alone."""

    def step(at: Iteration, rest: Term) -> tuple[Term, Term]:
        top, columns = at.row(rest), column_numbers(rest)
        root = at.column(top).map("sqrt")
        row = where(columns > at.index, top / root, where(columns < at.index, 0, root))
        return rest - transposed(row) * row, row

    if is_large(matrix):
        return on_kernel(Cholesky(), matrix)
    return matrix if 0 in matrix.shape else repeat(matrix.shape[-1], step, matrix)[1]


def _cholesky_ex(context: Context, source: Value, *, upper: bool, check_errors: bool) -> Lowered:
    factor = _upper_factor(transposed(operand(context, source), not upper))
    positive = diagonal(factor) > 0
    if check_errors:
        check(positive, _INDEFINITE)
    terms = transposed(factor, not upper), first_failure(~positive)
    return results(context, *terms[: len(context.results)])


def _solve_by_factor(factor: Term, given: Term, upper: bool) -> Term:
    halfway = substitute(transposed(factor, upper), given, upper=False)
    return substitute(transposed(factor, not upper), halfway, upper=True)


def _cholesky_solve(context: Context, given: Value, factor: Value, upper: bool) -> Lowered:
    solution = _solve_by_factor(operand(context, factor), operand(context, given), upper)
    return results(context, solution)


def _cholesky_inverse(context: Context, source: Value, upper: bool) -> Lowered:
    factor = operand(context, source)
    check(diagonal(factor).differs(0), _SINGULAR)
    inverse = _solve_by_factor(factor, identity(factor, *factor.shape[-2:]), upper)
    return results(context, symmetric(inverse))


@dataclass(frozen=True)
class _Factors:
    """An LU factorization in LAPACK's storage format."""

    packed: Term
    """U, and below the diagonal L, whose own diagonal is 1."""
    pivots: Term
    """A column that holds, for each row in turn, the row (from 0) that it was swapped with."""

    @staticmethod
    def of(matrix: Term) -> _Factors:
        count = sizes.minimum(*matrix.shape[-2:])
        if 0 in matrix.shape:
            return _Factors(matrix, zeros(matrix, count, 1))
        # The kernel gives its pivots as floats.
        if is_large(matrix) and sizes.typical(rows := matrix.shape[-2]) <= MAX_EXACT_FLOAT32:
            demand_at_most(matrix.builder, rows, MAX_EXACT_FLOAT32, "the rows of a dynamic LU")
            both = on_kernel(LU(), matrix)
            pivots = transposed(part(part(both, -2, rows, 1), -1, 0, count))
            return _Factors(part(both, -2, 0, rows), pivots)
        return _Factors(*repeat(count, _eliminate, matrix))

    @staticmethod
    def given(context: Context, packed: Value, pivots: Value) -> _Factors:
        count = sizes.minimum(*packed.shape[-2:])
        if isinstance(surplus := pivots.shape[-1] - count, int) and surplus:
            raise RefusedError(f"its matrix needs {count} pivots; pass those that lu_factor gave")
        context.builder.demand_equal(pivots.shape[-1], count)
        from_one = operand(context, pivots, DType.int32).reshape((*pivots.shape, 1))
        check((from_one > 0) & (from_one <= packed.shape[-2]), "a pivot is out of bounds")
        return _Factors(operand(context, packed, packed.dtype), from_one - 1)

    def stored(self) -> tuple[Term, Term]:
        """Returns them as PyTorch keeps them, with pivots that count from 1."""
        return self.packed, self.pivots.cast(DType.int32) + 1

    def info(self, checked: bool) -> Term:
        regular = diagonal(self.packed).differs(0)
        if checked:
            check(regular, _SINGULAR)
        return first_failure(~regular)

    def order(self, inverse: bool = False) -> Term:
        """Returns, as a column, the matrix's row for each row of `L @ U`; or the inverse map."""

        def step(at: Iteration, order: Term) -> list[Term]:
            return [swap_rows(order, at.index, at.row(self.pivots))[0]]

        numbers = batched_like(row_numbers(self.packed), self.pivots)
        count = 0 if 0 in numbers.shape else self.pivots.shape[-2]
        return repeat(count, step, numbers, backward=inverse)[0].cast(DType.int32)

    def solve(self, given: Term, adjoint: bool = False) -> Term:
        packed = transposed(self.packed, adjoint)
        given.builder.demand_equal(packed.shape[-1], given.shape[-2])
        x = given if adjoint else take_rows(given, self.order())
        x = substitute(packed, x, upper=False, unit=not adjoint)
        x = substitute(packed, x, upper=True, unit=adjoint)
        return take_rows(x, self.order(inverse=True)) if adjoint else x

    def signed_diagonal(self) -> Term:
        """U's diagonal, negated at each swap, so that its product is the determinant."""
        entries = diagonal(self.packed)
        numbers = row_numbers(entries)
        return where(numbers.equals(self.pivots.cast(numbers.dtype)), entries, -entries)

    def unpacked(self) -> tuple[Term, Term, Term]:
        """Returns P, L and U."""
        rows, count = self.packed.shape[-2], sizes.minimum(*self.packed.shape[-2:])
        left = part(self.packed, -1, 0, count)
        return (
            row_numbers(left).cast(DType.int32).equals(transposed(self.order())),
            where(offsets(left) < 0, left, identity(left, rows, count)),
            upper_triangle(part(self.packed, -2, 0, count)),
        )


def _eliminate(at: Iteration, matrix: Term) -> tuple[Term, Term]:
    """Eliminates one column. The pivot is the first of the column's largest elements."""
    rows, columns = row_numbers(matrix), column_numbers(matrix)
    chosen = largest_row(where(rows < at.index, -1, abs(at.column(matrix))))
    exchanged, top = swap_rows(matrix, at.index, chosen)
    column, pivot = swap_rows(at.column(matrix), at.index, chosen)
    factors = column / where(pivot.equals(0), 1, pivot)
    reduced = where(columns > at.index, exchanged - factors * top, factors)
    return where((rows > at.index) & (columns >= at.index), reduced, exchanged), chosen


def _factors(context: Context, source: Value, pivot: bool = True) -> _Factors:
    if not pivot:
        raise RefusedError("on the CPU, PyTorch has no LU without pivoting; pass pivot=True")
    return _Factors.of(operand(context, source))


def _is_contiguous(layout: EagerLayout) -> bool:
    shape = layout.value.shape
    rows = zip(shape, layout.strides, indexing.dense_strides(shape), strict=True)
    gaps = [stride - dense for size, stride, dense in rows if size != 1]
    if 0 in shape or all(gap == 0 for gap in gaps):
        return True
    is_transposed = layout.strides[-2] == 1 and shape[-1] != 1
    if is_transposed or any(isinstance(gap, int) and gap for gap in gaps):
        return False
    raise DeclinedError("its gradient depends on its matrix's strides; call .contiguous() first")


def _shared_factors(context: Context, source: Value, position: int) -> tuple[_Factors, bool]:
    """Returns the factors that an operator gives its gradient, as the result at `position`.

    Also returns whether they are those of the transpose.
    """
    transposes = (
        not {position, position + 1} <= set(context.unused)
        and torch_compat.factors_transpose(context.operator)
        and _is_contiguous(context.layout(0))
    )
    return _Factors.of(transposed(operand(context, source), transposes)), transposes


def _lu_factor(context: Context, source: Value, *, pivot: bool, check_errors: bool) -> Lowered:
    factors = _factors(context, source, pivot)
    return results(context, *factors.stored(), factors.info(check_errors))


def _lu(context: Context, source: Value, *, pivot: bool) -> Lowered:
    return results(context, *_factors(context, source, pivot).unpacked())


def _lu_unpack(context: Context, packed: Value, pivots: Value, _: bool, wants_p: bool) -> Lowered:
    if wants_p:
        return results(context, *_Factors.given(context, packed, pivots).unpacked())
    matrix = operand(context, packed, packed.dtype)
    return results(context, *_Factors(matrix, row_numbers(matrix)).unpacked())


def _lu_solve(
    context: Context, packed: Value, pivots: Value, given: Value, *, left: bool, adjoint: bool
) -> Lowered:
    factors = _Factors.given(context, packed, pivots)
    solution = factors.solve(transposed(operand(context, given), not left), adjoint == left)
    return results(context, transposed(solution, not left))


def _solve(
    context: Context, matrix: Value, given: Value, *, left: bool, check_errors: bool
) -> Lowered:
    (factors, transposes), x = _shared_factors(context, matrix, 1), operand(context, given)
    if given.rank == 1 or len(context.result.shape) < matrix.rank:
        x = x.reshape((*x.shape, 1))
    solution = transposed(factors.solve(transposed(x, not left), left == transposes), not left)
    return results(context, solution, *factors.stored(), factors.info(check_errors))


def _inverse(context: Context, source: Value, *, check_errors: bool) -> Lowered:
    factors = _factors(context, source)
    inverse = factors.solve(identity(factors.packed, *source.shape[-2:]))
    return results(context, inverse, factors.info(check_errors))


def _determinant(context: Context, source: Value) -> Lowered:
    factors, _ = _shared_factors(context, source, 1)
    entries = factors.signed_diagonal().cast(DType.float64)
    return results(context, combined(entries, "mul", -2), *factors.stored())


def _log_determinant(context: Context, source: Value) -> Lowered:
    factors, _ = _shared_factors(context, source, 2)
    entries = factors.signed_diagonal()
    signs = (entries > 0).cast(entries.dtype) - (entries < 0).cast(entries.dtype)
    logarithm = combined(abs(entries).map("log"), "add", -2)
    return results(context, combined(signs, "mul", -2), logarithm, *factors.stored())


def _solve_triangular(
    context: Context, matrix: Value, given: Value, *, upper: bool, left: bool, unitriangular: bool
) -> Lowered:
    triangle, x = (transposed(operand(context, value), not left) for value in (matrix, given))
    solution = substitute(triangle, x, upper == left, unitriangular)
    return results(context, transposed(solution, not left))


def _triangular_solve(
    context: Context, given: Value, matrix: Value, upper: bool, transpose: bool, unit: bool
) -> Lowered:
    triangle, x = operand(context, matrix), operand(context, given)
    solution = substitute(transposed(triangle, transpose), x, upper != transpose, unit)
    return results(context, solution, batched_like(triangle, x))


def _check_errors(context: Context, info: Value, caller: str, **_: bool) -> None:
    message = _INDEFINITE if "cholesky" in caller else _SINGULAR
    check(operand(context, info, info.dtype).equals(0), message)


TABLE: Table = {
    "linalg_cholesky_ex": _cholesky_ex,
    "cholesky linalg_cholesky": lambda context, source, upper: _cholesky_ex(
        context, source, upper=upper, check_errors=True
    ),
    "cholesky_solve _cholesky_solve_helper": _cholesky_solve,
    "cholesky_inverse": _cholesky_inverse,
    "linalg_lu_factor_ex": _lu_factor,
    "linalg_lu": _lu,
    "lu_unpack": _lu_unpack,
    "linalg_lu_solve": _lu_solve,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
    "linalg_solve_triangular": _solve_triangular,
    "triangular_solve": _triangular_solve,
    "_linalg_check_errors": _check_errors,
}
