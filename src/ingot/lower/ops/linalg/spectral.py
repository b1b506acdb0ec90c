"""Singular values, symmetric eigenvalues, the pseudoinverse and the exponential, all in float64.

The first three rest on one-sided Jacobi iteration, which turns pairs of rows until all rows are
orthogonal. Their lengths are then the singular values.
"""

import math

import torch

from ingot.ir import indexing, sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.primitives import Argsort, Bitcast
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context, DeclinedError, Lowered
from ingot.lower.ops.common import check, operand, table
from ingot.lower.ops.linalg.matrices import (
    Iteration,
    combined,
    expanded,
    identity,
    mirrored,
    part,
    repeat,
    repeat_while,
    results,
    row_numbers,
    take_rows,
    transposed,
)
from ingot.lower.ops.linalg.products import multiply
from ingot.lower.ops.terms import Term, where
from ingot.lower.tensors import torch_dtype

_RIGHT_ANGLE = 2.0**-50
"""Rows whose cosine is below this count as orthogonal."""
_NEGLIGIBLE_SQUARE = 1e-60
"""A row so short, in a matrix scaled to about 1, counts as zero. It might else shrink forever."""
_MOST_SWEEPS = 100
_TAYLOR_DEGREE = 18
"""Enough for float64, at a norm of up to 1."""


def _wide(context: Context, source: Value) -> Term:
    return operand(context, source, DType.float64)


def _scale(x: Term) -> Term:
    """A power of two near the largest element. It is NaN unless all are finite."""
    peak = combined(abs(x), "max", -2, -1)
    return where(peak < math.inf, (peak.map("exponent") - 1).map("exp2"), math.nan)


def _dots(left: Term, right: Term) -> Term:
    return combined(left * right, "add", -1)


def _orthogonalize(matrix: Term, width: Size) -> Term:
    """Makes the rows orthogonal in their first `width` columns. The others just turn with them."""
    count = matrix.shape[-2]

    def rotate(at: Iteration, x: Term) -> list[Term]:
        def partner(y: Term) -> Term:
            """Rows pair up if their numbers add up to the step's, so a sweep has each pair once."""
            *batch, row, column = indexing.axes(y.shape)
            index = (*batch, (at.index + count - row) % count, column)
            return Term(at.builder, at.builder.view(y.value, y.shape, index))

        rows, measured = row_numbers(x), part(x, -1, 0, width)
        square, dot = _dots(measured, measured), _dots(measured, partner(measured))
        gap = partner(square) - square
        # The two rows of a pair must get opposite signs, even if they are equally long.
        side = x.lift(1).map("copysign", where(gap.equals(0), partner(rows) - rows, gap))
        tangent = 2 * dot * side / (abs(gap) + (gap * gap + 4 * dot * dot).map("sqrt"))
        oblique = dot * dot > square * partner(square) * _RIGHT_ANGLE**2
        matters = square.map("min", partner(square)) > _NEGLIGIBLE_SQUARE
        tangent = where(oblique & matters & rows.differs(partner(rows)), tangent, 0)
        return [(x - tangent * partner(x)) * (1 + tangent * tangent).rsqrt()]

    def sweep(x: Term, _: Term, sweeps: Term) -> tuple[Term, ...]:
        (turned,) = repeat(count, rotate, x)
        return turned, combined(abs(turned - x) > 0, "or", -2, -1), sweeps + 1

    def unsettled(_: Term, moved: Term, sweeps: Term) -> Term:
        return moved & (sweeps < _MOST_SWEEPS)

    start = expanded(matrix.lift(1).cast(DType.bool), (*matrix.shape[:-2], 1, 1))
    orthogonal, moved, _ = repeat_while(unsettled, sweep, matrix, start, matrix.lift(0))
    check(~moved, "the Jacobi iteration has not converged")
    return orthogonal


def _smallest(column: Term, count: Size) -> Term:
    """The `count` smallest elements, in order."""
    builder = column.builder
    bits = Term(builder, builder.apply(Bitcast(DType.int64), abs(column).value))
    keys = where(column < 0, -bits, bits)
    order = builder.apply(Argsort(len(column.shape) - 2, count), keys.value)
    return take_rows(column, Term(builder, order))


def _is_tall(x: Term) -> bool:
    """Either way round is right, but the iteration is quicker with the fewer rows."""
    return sizes.typical(x.shape[-2]) > sizes.typical(x.shape[-1])


def _reject_nan(x: Term) -> None:
    check(~x.is_nan(), "a matrix that holds NaN has no singular values")


def _vectors(remedy: str) -> DeclinedError:
    return DeclinedError(
        "its vectors have no unique sign, so they would not agree with eager's; "
        f"use only the values, as {remedy} gives them, or compute the vectors outside the model"
    )


def _singular_values(context: Context, source: Value, *_: bool, **__: object) -> Lowered:
    vectors = _vectors("linalg.svdvals")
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
    x, count = mirrored(_wide(context, source), triangle.upper() == "U"), source.shape[-1]
    scale = _scale(x)
    x = x / scale
    # Once shifted to be positive-definite, it has its eigenvectors for singular vectors.
    shift = 2 * combined(x * x, "add", -2, -1).map("sqrt").clamp(low=1)
    vectors = _orthogonalize(x + shift * identity(x, count, count), count)
    # Rayleigh's quotient keeps the small eigenvalues, which undoing the shift would round away.
    values = _dots(multiply(vectors, x.value), vectors) / _dots(vectors, vectors)
    return results(context, _smallest(values * scale, count), _vectors("linalg.eigvalsh"))


def _cutoff(context: Context, source: Value, atol: Value | None, rtol: Value | None) -> list[Term]:
    """The absolute and the relative tolerance, with eager's defaults."""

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
    x = mirrored(x) if hermitian else x
    _reject_nan(x)
    tall, scale = _is_tall(x), _scale(x)
    x = transposed(x, tall) / scale
    count, width = x.shape[-2:]
    beside = builder.concat([x.value, identity(x, count, count).value], source.rank - 1)
    turned = _orthogonalize(Term(builder, beside), width)
    rows, rotation = part(turned, -1, 0, width), part(turned, -1, width, count)
    squares = _dots(rows, rows)
    values = squares.map("sqrt") * scale
    absolute, relative = _cutoff(context, source, atol, rtol)
    cutoff = absolute.map("max", relative * combined(values, "max", -2))
    dropped = (values <= cutoff) | (squares <= _NEGLIGIBLE_SQUARE)
    inverse = multiply(transposed(where(dropped, 0, rows / squares / scale)), rotation.value)
    return results(context, transposed(inverse, tall))


def _exponential(context: Context, source: Value) -> Lowered:
    """Halves each matrix until its Taylor series is short, and squares the sum as often."""
    x = _wide(context, source)
    if source.shape[-1] == 1:
        return results(context, x.map("exp"))
    norm = combined(combined(abs(x), "add", -1), "max", -2)
    halvings = norm.map("exponent").clamp(low=0)
    small = x * where(norm < math.inf, (-halvings).map("exp2"), math.nan)
    one = identity(x, *x.shape[-2:])

    def horner(at: Iteration, total: Term) -> list[Term]:
        return [at.inside(one) + multiply(at.inside(small), total.value) / (at.index + 1)]

    def square(total: Term, left: Term) -> tuple[Term, Term]:
        return where(left > 0, multiply(total, total.value), total), left - 1

    (series,) = repeat(_TAYLOR_DEGREE, horner, one, backward=True)
    return results(context, repeat_while(lambda _, left: left > 0, square, series, halvings)[0])


TABLE = table(
    {
        "_linalg_svd": _singular_values,
        "_linalg_eigh": _eigenvalues,
        "linalg_pinv.atol_rtol_tensor": _pseudoinverse,
        "linalg_matrix_exp": _exponential,
    }
)
