"""The SVD, symmetric eigenproblems, the pseudoinverse and the exponential."""

import functools
import math
import operator

import torch

from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.hot import Orthogonalize, Spectrum
from ingot.lower.lowering import Context, Lowered, Table
from ingot.lower.ops.common import check, operand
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
)
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.linalg.vectors import eigenpairs, singular_triplets
from ingot.lower.ops.terms import Term, where
from ingot.lower.tensors import torch_dtype

_NEGLIGIBLE_SQUARE = 1e-60
"""As in orthogonalize.c: in a matrix scaled to about 1, a shorter row counts as zero."""
_MAX_WIDENED = 64
"""Up to this size, float64 costs a spectrum little time."""
_TAYLOR_BLOCKS, _TAYLOR_POWERS = 5, 4
"""So many terms in all give float64 accuracy for a matrix whose norm is at most 1."""


def _wide(context: Context, source: Value) -> Term:
    return operand(context, source, DType.float64)


def _dots(left: Term, right: Term) -> Term:
    return combined(left * right, "add", -1)


def _spectrum(x: Term, is_symmetric: bool) -> Term:
    """Returns the values in ascending order."""
    is_small = min(map(sizes.typical, x.shape[-2:])) <= _MAX_WIDENED
    x = x.cast(DType.float64) if is_small else x
    scale = magnitude(x)
    return on_kernel(Spectrum(is_symmetric), x / scale) * scale.reshape(scale.shape[:-1])


def _is_tall(x: Term) -> bool:
    """Whether to transpose first. That only affects speed: fewer rows converge faster."""
    return sizes.typical(x.shape[-2]) > sizes.typical(x.shape[-1])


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
    builder, x = context.builder, _wide(context, source)
    x = symmetric(x) if hermitian else x
    _reject_nan(x)
    tall, scale = _is_tall(x), magnitude(x)
    x = transposed(x, tall) / scale
    count, width = x.shape[-2:]
    beside = builder.concat([x.value, identity(x, count, count).value], source.rank - 1)
    rotated = on_kernel(Orthogonalize(width), Term(builder, beside))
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
