"""Singular vectors and symmetric eigenvectors, computed in float64.

Signs follow one rule, so that they depend neither on the order of rotations nor on the target: in
each eigenvector and each left singular vector, the first of the largest elements is positive.
"""

from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.hot import Diagonalize
from ingot.ir.sizes import Size
from ingot.lower.ops.linalg.householder import apply_q, qr_factor
from ingot.lower.ops.linalg.matrices import (
    column_numbers,
    combined,
    diagonal,
    identity,
    largest_row,
    magnitude,
    on_kernel,
    part,
    row_numbers,
    take_rows,
    transposed,
    upper_triangle,
    zeros,
)
from ingot.lower.ops.reduction.sorting import sorted_order
from ingot.lower.ops.terms import Term, where

_TIED = 1 - 1e-6
"""An element of this share of the largest counts as one of the largest, despite rounding."""


def _signs(vectors: Term) -> Term:
    """Returns a row with the factor that gives each column its sign."""
    size = abs(vectors)
    first = largest_row((size >= combined(size, "max", -2) * _TIED).cast(size.dtype))
    chosen = combined(where(row_numbers(vectors).equals(first), vectors, 0), "add", -2)
    return chosen.lift(1).map("copysign", chosen)


def _order(column: Term, descending: bool) -> Term:
    axis = len(column.shape) - 2
    return Term(column.builder, sorted_order(column, axis, column.shape[axis], descending))


def _padded(x: Term, rows: Size, columns: Size, fill: float) -> Term:
    value, rank = x.value, len(x.shape)
    for axis, size in ((rank - 2, rows), (rank - 1, columns)):
        if size != value.shape[axis]:
            value = x.builder.pad(value, axis, 0, size - value.shape[axis], fill)
    return Term(x.builder, value)


def _extended(square: Term, rows: Size, columns: Size) -> Term:
    """Puts a square in the top left corner of an identity matrix."""
    padded = _padded(square, rows, columns, 0)
    return where(column_numbers(padded) < square.shape[-1], padded, identity(padded, rows, columns))


def _completed(vectors: Term) -> Term:
    """Adds columns to orthonormal ones until they are a basis."""
    size = vectors.shape[-2]
    packed, weights = qr_factor(vectors)
    basis = apply_q(packed, weights, identity(vectors, size, size))
    return where(_padded(transposed(diagonal(packed)), 1, size, 1) < 0, -basis, basis)


def _of_tall(x: Term, full: bool) -> tuple[Term, Term, Term]:
    """Returns U, a column of values, and V. It is right for a wide matrix too, but slower."""
    height, width = x.shape[-2:]
    count = sizes.minimum(height, width)
    # Only the triangle of a QR factorization is rotated, so the long side costs no iterations.
    reflectors = None if height == width else qr_factor(x)
    core = upper_triangle(part(reflectors[0], -2, 0, count)) if reflectors else x
    rows = on_kernel(Diagonalize(symmetric=False), core)
    rows = take_rows(rows, _order(abs(part(rows, -1, width + count, 1)), descending=True))
    values = part(rows, -1, width + count, 1)
    left, right = transposed(part(rows, -1, width, count)), part(rows, -1, 0, width)
    right = transposed(where(values < 0, -right, right))
    if reflectors:
        tails, weights = reflectors
        left = apply_q(tails, weights, _extended(left, height, height if full else count))
    return left, abs(values), _completed(right) if full and count != width else right


def singular_triplets(x: Term, full: bool) -> tuple[Term, Term, Term]:
    """Returns U, a column of descending singular values, and Vh."""
    x = x.cast(DType.float64)
    height, width = x.shape[-2:]
    count = sizes.minimum(height, width)
    if 0 in x.shape:
        left, right = (identity(x, size, size if full else count) for size in (height, width))
        return left, zeros(x, count, 1), transposed(right)
    scale, is_wide = magnitude(x), sizes.typical(height) < sizes.typical(width)
    first, values, second = _of_tall(transposed(x, is_wide) / scale, full)
    left, right = (second, first) if is_wide else (first, second)
    signs = _signs(left)
    paired = _padded(part(signs, -1, 0, count), 1, right.shape[-1], 0)
    following = where(column_numbers(right) < count, paired, _signs(right)) if full else paired
    unit = where(scale.is_nan(), scale, 1)
    return left * (signs * unit), values * scale, transposed(right * (following * unit))


def eigenpairs(x: Term) -> tuple[Term, Term]:
    """Returns a column of a symmetric matrix's ascending eigenvalues, and its vectors."""
    x = x.cast(DType.float64)
    size, scale = x.shape[-1], magnitude(x)
    rows = on_kernel(Diagonalize(symmetric=True), x / scale)
    rows = take_rows(rows, _order(part(rows, -1, size, 1), descending=False))
    vectors = transposed(part(rows, -1, 0, size))
    unit = where(scale.is_nan(), scale, 1)
    return part(rows, -1, size, 1) * scale, vectors * (_signs(vectors) * unit)
