"""`linalg.lstsq`, by QR or the SVD. Where eager's result depends on its method, the run fails."""

import math

import torch

from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.lower.lowering import Context, Lowered, RefusedError, Table
from ingot.lower.ops.common import check, operand
from ingot.lower.ops.linalg.elimination import substitute
from ingot.lower.ops.linalg.householder import apply_q, qr_factor
from ingot.lower.ops.linalg.matrices import (
    batched_like,
    branch,
    combined,
    identity,
    magnitude,
    part,
    results,
    transposed,
    upper_triangle,
    zeros,
)
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.linalg.vectors import singular_triplets
from ingot.lower.ops.terms import Term, where
from ingot.lower.tensors import torch_dtype

_RESIDUALS, _VALUES = 1, 3


def _product(left: Term, right: Term) -> Term:
    return matmul(left, right.value)


def _kept(values: Term, source: Value, rcond: float | None, driver: str) -> Term:
    """Says which singular values count as more than zero, as each of LAPACK's drivers decides."""
    largest, epsilon = combined(values, "max", -2), torch.finfo(torch_dtype(source.dtype)).eps
    noise = largest * largest.lift(sizes.maximum(*source.shape[-2:])) * epsilon
    if driver == "gels":
        check(~values.equals(0) | largest.equals(0), "lstsq with driver='gels' needs full rank")
        return values > 0
    if rcond is not None and rcond >= 1:
        raise RefusedError("its rcond must be less than 1; pass a share of the largest value")
    if rcond is not None and driver == "gelsd" and rcond <= 0:
        rcond = epsilon / 2
    elif rcond is not None and driver == "gelss" and rcond < 0:
        rcond = epsilon
    kept = values > (noise if rcond is None else largest * max(rcond, 0))
    if driver == "gelsy":
        # It truncates a pivoted QR factorization, which agrees with a truncated SVD only if what
        # is dropped is rounding error, far below what is kept.
        dropped = combined(where(kept, 0, values), "max", -2)
        is_clear = ~(dropped > noise) & (~kept | (values * math.sqrt(epsilon) > dropped))
        check(
            is_clear, "the matrix of lstsq has no clear rank; pass driver='gelsd', or use float64"
        )
    return kept


def _norm(x: Term) -> Term:
    return combined(x * x, "add", -2, -1).map("sqrt")


def _by_qr(a: Term, b: Term, least_share: Term) -> tuple[Term, Term]:
    """Returns the solution, and whether all singular values surely exceed `least_share`.

    That is a share of the largest. The Frobenius norms of R and its inverse bound them.
    """
    is_wide, scale = not sizes.at_most(a.shape[-1], a.shape[-2]), magnitude(a)
    packed, weights = qr_factor(transposed(a, is_wide) / scale)
    length, count = packed.shape[-2:]
    triangle = upper_triangle(part(packed, -2, 0, count))
    inverse = substitute(triangle, identity(triangle, count, count), upper=True)
    if is_wide:
        shortest = substitute(transposed(triangle), b, upper=False)
        padded = a.builder.pad(shortest.value, len(shortest.shape) - 2, 0, length - count, 0)
        solution = apply_q(packed, weights, Term(a.builder, padded))
    else:
        projected = apply_q(packed, weights, batched_like(b, a), transpose=True)
        solution = substitute(triangle, part(projected, -2, 0, count), upper=True)
    return solution / scale, _norm(triangle) * _norm(inverse) * least_share < 1


def _least_squares(
    context: Context, source: Value, given: Value, rcond: float | None, *, driver: str | None
) -> Lowered:
    driver = (driver or "gelsy").lower()
    a, b = (operand(context, x, DType.float64) for x in (source, given))
    if len(context.result.shape) < source.rank:
        b = b.reshape((*b.shape, 1))
    if 0 in a.shape:
        solution = _product(transposed(a), b)
        return results(context, solution, zeros(solution, 1, b.shape[-1]), zeros(a, 1, 1), None)
    check(abs(a) < math.inf, "the matrix of lstsq is not finite")

    def is_wanted(position: int) -> bool:
        type = context.results[position]
        return type is not None and 0 not in type.shape and position not in context.unused

    def by_svd(a: Term, b: Term) -> list[Term]:
        left, values, right = singular_triplets(a, full=False)
        kept = _kept(values, source, rcond, driver)
        if driver != "gels" and is_wanted(_RESIDUALS):
            check(kept, "lstsq gives no residuals unless each matrix has full rank")
        weights = where(kept, _product(transposed(left), b) / values, 0)
        rank = combined(kept.cast(DType.int64), "add", -2)
        return [_product(transposed(right), weights), rank, values]

    rows, columns = a.shape[-2:]
    values: Term | None
    if is_wanted(_VALUES) or not (sizes.at_most(rows, columns) or sizes.at_most(columns, rows)):
        solution, rank, values = by_svd(a, b)
    else:
        epsilon, values = torch.finfo(torch_dtype(source.dtype)).eps, None
        least_share = (a.lift(sizes.maximum(rows, columns)) * epsilon).clamp(low=rcond or 0)
        quick, has_full_rank = _by_qr(a, b, least_share)
        full = has_full_rank.cast(DType.int64) * sizes.minimum(rows, columns)
        solution, rank = branch(
            has_full_rank, lambda *x: x[2:], lambda *x: by_svd(*x[:2])[:2], a, b, quick, full
        )
    errors = _product(a, solution) - b
    return results(context, solution, combined(errors * errors, "add", -2), rank, values)


TABLE: Table = {"linalg_lstsq": _least_squares}
