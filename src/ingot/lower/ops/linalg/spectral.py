"""The SVD, symmetric eigenproblems, the pseudoinverse and the exponential."""

import functools
import math
import operator

import torch

from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.hot import Spectrum
from ingot.lower.lowering import Context, Lowered, Table
from ingot.lower.ops.common import check, operand
from ingot.lower.ops.linalg.householder import qr_factor
from ingot.lower.ops.linalg.matrices import (
    combined,
    flipped,
    identity,
    magnitude,
    on_kernel,
    part,
    repeat_while,
    results,
    symmetric,
    transposed,
    upper_triangle,
)
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.linalg.vectors import eigenpairs, singular_triplets
from ingot.lower.ops.terms import Term, where
from ingot.lower.tensors import torch_dtype

_MAX_ITERATED = 64
"""Up to this size, QR steps in float64 take no longer than bisection, even with the vectors."""
_TAYLOR_BLOCKS, _TAYLOR_POWERS = 5, 4
"""So many terms in all give float64 accuracy for a matrix whose norm is at most 1."""


def _wide(context: Context, source: Value) -> Term:
    return operand(context, source, DType.float64)


def _spectrum(x: Term, is_symmetric: bool) -> Term:
    """Returns the values in ascending order."""
    rows, columns = map(sizes.typical, x.shape[-2:])
    if min(rows, columns) <= _MAX_ITERATED:
        values = eigenpairs(x)[0] if is_symmetric else flipped(singular_triplets(x, False)[1], -2)
        return values.reshape(values.shape[:-1])
    scale = magnitude(x)
    x = transposed(x, rows < columns) / scale
    if max(rows, columns) > 2 * min(rows, columns):
        # R has the same values, and blocked reflections are faster along the long side.
        x = upper_triangle(part(qr_factor(x)[0], -2, 0, sizes.minimum(*x.shape[-2:])))
    return on_kernel(Spectrum(is_symmetric), x) * scale.reshape(scale.shape[:-1])


def _reject_nan(x: Term) -> None:
    check(~x.is_nan(), "a matrix that holds NaN has no singular values")


def _svd(context: Context, source: Value, full: bool, with_vectors: bool, **_: object) -> Lowered:
    x = operand(context, source, source.dtype)
    _reject_nan(x)
    if not with_vectors or {0, 2} <= set(context.unused):
        values = None if 0 in source.shape else flipped(abs(_spectrum(x, False)), -1)
        return results(context, None, values, None)
    return results(context, *singular_triplets(x, full))


def _eigh(context: Context, source: Value, triangle: str, with_vectors: bool) -> Lowered:
    if 0 in source.shape:
        return results(context, None, None)
    x = symmetric(operand(context, source, source.dtype), triangle.upper() == "U")
    # LAPACK solves up to two rows by a formula, and so eager fails only for more.
    is_small = x.lift(source.shape[-1]) <= 2
    check(~x.is_nan() | is_small, "a matrix that holds NaN has no eigenvalues")
    if not with_vectors or 1 in context.unused:
        return results(context, _spectrum(x, True), None)
    return results(context, *eigenpairs(x))


def _cutoff(context: Context, source: Value, atol: Value | None, rtol: Value | None) -> list[Term]:
    """Returns the absolute and the relative tolerance, with eager's defaults."""

    def per_matrix(given: Value | int) -> Term:
        term = operand(context, given, DType.float64)
        return term.reshape((*term.shape, 1, 1))

    absolute = per_matrix(atol or 0)
    epsilon = torch.finfo(torch_dtype(source.dtype)).eps
    default = absolute.lift(sizes.maximum(*source.shape[-2:])) * epsilon
    return [absolute, per_matrix(rtol) if rtol else where(absolute > 0, 0, default)]


def _pseudoinverse(
    context: Context, source: Value, *, atol: Value | None, rtol: Value | None, hermitian: bool
) -> Lowered:
    x = _wide(context, source)
    x = symmetric(x) if hermitian else x
    _reject_nan(x)
    left, values, right = singular_triplets(x, full=False)
    absolute, relative = _cutoff(context, source, atol, rtol)
    cutoff = absolute.map("max", relative * combined(values, "max", -2))
    shrunk = where(values <= cutoff, 0, right / values)
    return results(context, matmul(transposed(shrunk), transposed(left).value))


def _exponential(context: Context, source: Value) -> Lowered:
    """Scaling and squaring: halves the matrix, sums its Taylor series, and squares the sum back."""
    x = _wide(context, source)
    if source.shape[-1] == 1:
        return results(context, x.map("exp"))
    norm = combined(combined(abs(x), "add", -1), "max", -2)
    halvings = norm.map("exponent").clamp(low=0)
    small = x * where(norm < math.inf, (-halvings).map("exp2"), math.nan)
    powers = [identity(x, *x.shape[-2:]), small]
    while len(powers) <= _TAYLOR_POWERS:
        powers.append(matmul(powers[-1], small.value))

    def block(number: int) -> Term:
        first = number * _TAYLOR_POWERS
        terms = (x * (1 / math.factorial(first + at)) for at, x in enumerate(powers[:-1]))
        return functools.reduce(operator.add, terms)

    def square(total: Term, left: Term) -> tuple[Term, Term]:
        return where(left > 0, matmul(total, total.value), total), left - 1

    # Paterson and Stockmeyer's scheme: Horner's rule in the highest power.
    series = block(_TAYLOR_BLOCKS - 1)
    for number in reversed(range(_TAYLOR_BLOCKS - 1)):
        series = matmul(series, powers[-1].value) + block(number)
    return results(context, repeat_while(lambda _, left: left > 0, square, series, halvings)[0])


TABLE: Table = {
    "_linalg_svd": _svd,
    "_linalg_eigh": _eigh,
    "linalg_pinv.atol_rtol_tensor": _pseudoinverse,
    "linalg_matrix_exp": _exponential,
}
