"""`linalg.lstsq`, by the SVD. Where eager's result would depend on its method, the run fails."""

import math

import torch

from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.lower.lowering import Context, Lowered, RefusedError, Table
from ingot.lower.ops.common import check, operand
from ingot.lower.ops.linalg.matrices import combined, results, transposed, zeros
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.linalg.vectors import singular_triplets
from ingot.lower.ops.terms import Term, where
from ingot.lower.tensors import torch_dtype

_RESIDUALS = 1


def _product(left: Term, right: Term) -> Term:
    return matmul(left, right.value)


def _kept(values: Term, source: Value, rcond: float | None, driver: str) -> Term:
    """Says which singular values count as more than zero, as each of LAPACK's drivers decides."""
    largest, epsilon = combined(values, "max", -2), torch.finfo(torch_dtype(source.dtype)).eps
    noise = largest * largest.lift(sizes.maximum(*source.shape[-2:])) * epsilon
    if driver == "gels":
        check(~values.equals(0) | largest.equals(0), "lstsq with driver='gels' needs full rank")
        return values > 0
    if rcond is None:
        return values > noise
    if rcond >= 1:
        raise RefusedError("its rcond must be less than 1; pass a share of the largest value")
    if driver == "gelsd" and rcond <= 0:
        rcond = epsilon / 2
    elif driver == "gelss" and rcond < 0:
        rcond = epsilon
    kept = values > largest * max(rcond, 0)
    if driver == "gelsy":
        # It truncates a pivoted QR factorization, which is another problem than a truncated SVD.
        message = "the rcond of lstsq drops more than rounding errors; pass driver='gelsd'"
        check(kept | ~(values > noise), message)
    return kept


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
    left, values, right = singular_triplets(a, full=False)
    kept = _kept(values, source, rcond, driver)
    weights = where(kept, _product(transposed(left), b) / values, 0)
    solution = _product(transposed(right), weights)
    residuals = context.results[_RESIDUALS]
    assert residuals is not None
    if driver != "gels" and 0 not in residuals.shape and _RESIDUALS not in context.unused:
        check(kept, "lstsq gives no residuals unless each matrix has full rank")
    errors = _product(a, solution) - b
    rank = combined(kept.cast(DType.int64), "add", -2)
    return results(context, solution, combined(errors * errors, "add", -2), rank, values)


TABLE: Table = {"linalg_lstsq": _least_squares}
