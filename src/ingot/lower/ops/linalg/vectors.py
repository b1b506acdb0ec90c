"""Singular vectors and symmetric eigenvectors, by Jacobi rotations in float64.

Signs follow one rule, so that they depend neither on the order of rotations nor on the target: in
each eigenvector and each left singular vector, the first of the largest elements is positive.
"""

from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.hot import Orthogonalize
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
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.reduction.sorting import sorted_order
from ingot.lower.ops.terms import Term, where

_TIED = 1 - 1e-6
"""An element of this share of the largest counts as one of the largest, despite rounding."""
_SHIFT = 1.25
"""In norms of the matrix. More would cost digits, and less would leave it nearly singular."""


def _signs(vectors: Term) -> Term:
    """Returns a row with the factor that gives each column its sign."""
    size = abs(vectors)
    first = largest_row((size >= combined(size, "max", -2) * _TIED).cast(size.dtype))
    chosen = combined(where(row_numbers(vectors).equals(first), vectors, 0), "add", -2)
    return chosen.lift(1).map("copysign", chosen)


def _lengths(rows: Term) -> Term:
    """Dividing by the largest element keeps the squares in range."""
    peak = combined(abs(rows), "max", -1)
    scaled = rows / where(peak > 0, peak, 1)
    return combined(scaled * scaled, "add", -1).map("sqrt") * peak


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


def _of_tall(x: Term, full: bool) -> tuple[Term, Term, Term]:
    """Returns U, a column of values, and V. It is right for a wide matrix too, but slower."""
    height, width = x.shape[-2:]
    count = sizes.minimum(height, width)
    # Only the triangle of a QR factorization is rotated, so the long side costs no sweeps.
    reflectors = None if height == width else qr_factor(x)
    core = upper_triangle(part(reflectors[0], -2, 0, count)) if reflectors else x
    beside = x.builder.concat([core.value, identity(x, count, count).value], len(x.shape) - 1)
    rotated = on_kernel(Orthogonalize(width), Term(x.builder, beside))
    lengths = _lengths(part(rotated, -1, 0, width))
    order = _order(lengths, descending=True)
    rotated = take_rows(rotated, order)
    left = transposed(part(rotated, -1, width, count))
    if reflectors:
        tails, weights = reflectors
        left = apply_q(tails, weights, _extended(left, height, height if full else count))
    # The rows are the right vectors times their values. Reflections normalize them, and also
    # find orthogonal directions for those that are zero, and for the rest of a full basis.
    packed, weights = qr_factor(transposed(part(rotated, -1, 0, width)))
    right = apply_q(packed, weights, identity(x, width, width if full else count))
    turned = _padded(transposed(diagonal(packed)), 1, right.shape[-1], 1)
    return left, take_rows(lengths, order), where(turned < 0, -right, right)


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
    x = x / scale
    # Rotations find singular vectors, which would mix the eigenvectors of v and -v. A shift makes
    # the matrix positive-definite, and keeps its eigenvectors.
    shift = combined(x * x, "add", -2, -1).map("sqrt").clamp(low=1) * _SHIFT
    rows = on_kernel(Orthogonalize(size), x + identity(x, size, size) * shift)
    rows = rows / combined(rows * rows, "add", -1).map("sqrt")
    # Rayleigh quotients keep the digits of small values that subtracting the shift would lose.
    values = combined(matmul(rows, x.value) * rows, "add", -1)
    order = _order(values, descending=False)
    vectors = transposed(take_rows(rows, order))
    return take_rows(values, order) * scale, vectors * _signs(vectors)
