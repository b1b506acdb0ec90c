"""Singular values, symmetric eigenvalues, the pseudoinverse and the exponential, all in float64.

The first three use one-sided Jacobi iteration, which rotates pairs of rows until all rows are
orthogonal. Their lengths are then the singular values.
"""

import math

import torch

from ingot.ir import indexing, sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.primitives import Argsort, Bitcast
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context, DeclinedError, Lowered, Table
from ingot.lower.ops.common import check, operand
from ingot.lower.ops.linalg.matrices import (
    Iteration,
    combined,
    expanded,
    identity,
    part,
    repeat,
    repeat_while,
    results,
    row_numbers,
    symmetric,
    take_rows,
    transposed,
)
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.terms import Term, where
from ingot.lower.tensors import torch_dtype

_MAX_COSINE = 2.0**-50
"""Rows whose cosine is below this count as orthogonal."""
_NEGLIGIBLE_SQUARE = 1e-60
"""In a matrix scaled to about 1, a shorter row counts as zero, or it might shrink forever."""
_MAX_SWEEPS = 100
_TAYLOR_DEGREE = 18
"""This degree gives float64 accuracy for a matrix whose norm is at most 1."""


def _wide(context: Context, source: Value) -> Term:
    return operand(context, source, DType.float64)


def _scale(x: Term) -> Term:
    """Returns a power of two near the largest element, or NaN if any element is not finite."""
    peak = combined(abs(x), "max", -2, -1)
    return where(peak < math.inf, (peak.map("exponent") - 1).map("exp2"), math.nan)


def _dots(left: Term, right: Term) -> Term:
    return combined(left * right, "add", -1)


def _orthogonalize(matrix: Term, width: Size) -> Term:
    """Makes the rows orthogonal in their first `width` columns. The rest rotate with them."""
    count = matrix.shape[-2]

    def rotate(at: Iteration, x: Term) -> list[Term]:
        def partner(y: Term) -> Term:
            """Pairs rows whose numbers sum to the step's, so that a sweep has each pair once."""
            *batch, row, column = indexing.axes(y.shape)
            index = (*batch, (at.index + count - row) % count, column)
            return Term(at.builder, at.builder.view(y.value, y.shape, index))

        rows, measured = row_numbers(x), part(x, -1, 0, width)
        square, dot = _dots(measured, measured), _dots(measured, partner(measured))
        gap = partner(square) - square
        # The two rows of a pair must get opposite signs, even if they are equally long.
        side = x.lift(1).map("copysign", where(gap.equals(0), partner(rows) - rows, gap))
        tangent = 2 * dot * side / (abs(gap) + (gap * gap + 4 * dot * dot).map("sqrt"))
        oblique = dot * dot > square * partner(square) * _MAX_COSINE**2
        matters = square.map("min", partner(square)) > _NEGLIGIBLE_SQUARE
        tangent = where(oblique & matters & rows.differs(partner(rows)), tangent, 0)
        return [(x - tangent * partner(x)) * (1 + tangent * tangent).rsqrt()]

    def sweep(x: Term, _: Term, sweeps: Term) -> tuple[Term, ...]:
        (rotated,) = repeat(count, rotate, x)
        return rotated, combined(abs(rotated - x) > 0, "or", -2, -1), sweeps + 1

    def unsettled(_: Term, moved: Term, sweeps: Term) -> Term:
        return moved & (sweeps < _MAX_SWEEPS)

    start = expanded(matrix.lift(1).cast(DType.bool), (*matrix.shape[:-2], 1, 1))
    orthogonal, moved, _ = repeat_while(unsettled, sweep, matrix, start, matrix.lift(0))
    check(~moved, "the Jacobi iteration has not converged")
    return orthogonal


def _smallest(column: Term, count: Size) -> Term:
    """Returns the `count` smallest elements, in ascending order."""
    builder = column.builder
    bits = Term(builder, builder.apply(Bitcast(DType.int64), abs(column).value))
    keys = where(column < 0, -bits, bits)
    order = builder.apply(Argsort(len(column.shape) - 2, count), keys.value)
    return take_rows(column, Term(builder, order))


def _is_tall(x: Term) -> bool:
    """Whether to transpose first. That only affects speed: fewer rows converge faster."""
    return sizes.typical(x.shape[-2]) > sizes.typical(x.shape[-1])


def _reject_nan(x: Term) -> None:
    check(~x.is_nan(), "a matrix that holds NaN has no singular values")


def _no_vectors(remedy: str) -> DeclinedError:
    return DeclinedError(
        "its vectors have no unique sign, so they would not agree with eager's; "
        f"use only the values, as {remedy} gives them, or compute the vectors outside the model"
    )


def _singular_values(context: Context, source: Value, *_: bool, **__: object) -> Lowered:
    vectors = _no_vectors("linalg.svdvals")
    if 0 in source.shape:
        return results(context, vectors, None, vectors)
    x = _wide(context, source)
    _reject_nan(x)
    x, scale = transposed(x, _is_tall(x)), _scale(x)
    rows = _orthogonalize(x / scale, x.shape[-1])
    lengths = _dots(rows, rows).map("sqrt") * scale
    values = -_smallest(-lengths, sizes.minimum(*x.shape[-2:]))
    return results(context, vectors, values, vectors)


def _eigenvalues(context: Context, source: Value, triangle: str, _: bool) -> Lowered:
    x, count = symmetric(_wide(context, source), triangle.upper() == "U"), source.shape[-1]
    scale = _scale(x)
    x = x / scale
    # Shifted to be positive-definite, the matrix has its eigenvectors as singular vectors.
    shift = 2 * combined(x * x, "add", -2, -1).map("sqrt").clamp(low=1)
    vectors = _orthogonalize(x + shift * identity(x, count, count), count)
    # The Rayleigh quotient keeps the small eigenvalues, which undoing the shift would round away.
    values = _dots(matmul(vectors, x.value), vectors) / _dots(vectors, vectors)
    return results(context, _smallest(values * scale, count), _no_vectors("linalg.eigvalsh"))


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
    builder, x = context.builder, _wide(context, source)
    x = symmetric(x) if hermitian else x
    _reject_nan(x)
    tall, scale = _is_tall(x), _scale(x)
    x = transposed(x, tall) / scale
    count, width = x.shape[-2:]
    beside = builder.concat([x.value, identity(x, count, count).value], source.rank - 1)
    rotated = _orthogonalize(Term(builder, beside), width)
    rows, rotation = part(rotated, -1, 0, width), part(rotated, -1, width, count)
    squares = _dots(rows, rows)
    values = squares.map("sqrt") * scale
    absolute, relative = _cutoff(context, source, atol, rtol)
    cutoff = absolute.map("max", relative * combined(values, "max", -2))
    dropped = (values <= cutoff) | (squares <= _NEGLIGIBLE_SQUARE)
    inverse = matmul(transposed(where(dropped, 0, rows / squares / scale)), rotation.value)
    return results(context, transposed(inverse, tall))


def _exponential(context: Context, source: Value) -> Lowered:
    """Scaling and squaring: halves the matrix, sums its Taylor series, and squares the sum back."""
    x = _wide(context, source)
    if source.shape[-1] == 1:
        return results(context, x.map("exp"))
    norm = combined(combined(abs(x), "add", -1), "max", -2)
    halvings = norm.map("exponent").clamp(low=0)
    small = x * where(norm < math.inf, (-halvings).map("exp2"), math.nan)
    one = identity(x, *x.shape[-2:])

    def horner(at: Iteration, total: Term) -> list[Term]:
        return [at.inside(one) + matmul(at.inside(small), total.value) / (at.index + 1)]

    def square(total: Term, left: Term) -> tuple[Term, Term]:
        return where(left > 0, matmul(total, total.value), total), left - 1

    (series,) = repeat(_TAYLOR_DEGREE, horner, one, backward=True)
    return results(context, repeat_while(lambda _, left: left > 0, square, series, halvings)[0])


TABLE: Table = {
    "_linalg_svd": _singular_values,
    "_linalg_eigh": _eigenvalues,
    "linalg_pinv.atol_rtol_tensor": _pseudoinverse,
    "linalg_matrix_exp": _exponential,
}
