"""The QR factorization by Householder reflections, with the signs that LAPACK chooses."""

from ingot.ir import sizes
from ingot.ir.graph import Value
from ingot.ir.hot import QR, Reflect
from ingot.lower.lowering import Context, Lowered, Table
from ingot.lower.ops.common import demand_at_most, operand
from ingot.lower.ops.linalg.matrices import (
    Iteration,
    column_numbers,
    combined,
    identity,
    is_large,
    on_kernel,
    part,
    repeat,
    results,
    row_numbers,
    transposed,
    upper_triangle,
    zeros,
)
from ingot.lower.ops.terms import Term, where


def _reflected(at: Iteration, x: Term, tail: Term, weight: Term) -> Term:
    """Applies a reflector whose vector is 0 above the step's row, 1 in it, and `tail` below."""
    rows = row_numbers(x)
    vector = where(rows > at.index, tail, 1)
    projection = combined(where(rows < at.index, 0, vector * x), "add", -2)
    return where((rows < at.index) | weight.equals(0), x, x - vector * (weight * projection))


def _clear_column(at: Iteration, matrix: Term) -> tuple[Term, Term]:
    rows, columns, column = row_numbers(matrix), column_numbers(matrix), at.column(matrix)
    head, below = at.row(column), where(rows > at.index, column, 0)
    # Dividing by the largest element keeps the squares in range, and the digits of subnormals.
    largest_below = combined(abs(below), "max", -2)
    is_clear, peak = largest_below.equals(0), largest_below.map("max", abs(head))
    first, scaled = head / peak, below / peak
    length = (first * first + combined(scaled * scaled, "add", -2)).map("sqrt")
    mirrored = -length.map("copysign", head)
    image = where(is_clear, head, mirrored * peak)
    weight = where(is_clear, 0, (mirrored - first) / mirrored)
    tail = where(is_clear, column, scaled / (first - mirrored))
    kept = where(rows > at.index, tail, where(rows < at.index, column, image))
    done = where(columns < at.index, matrix, kept)
    return where(columns > at.index, _reflected(at, matrix, tail, weight), done), weight


def qr_factor(matrix: Term) -> list[Term]:
    """Returns R with the reflectors' tails below it, and a column of their weights (tau)."""
    count = sizes.minimum(*matrix.shape[-2:])
    if 0 in matrix.shape:
        return [matrix, zeros(matrix, count, 1)]
    if is_large(matrix):
        both, rows = on_kernel(QR(), transposed(matrix)), matrix.shape[-2]
        return [transposed(part(both, -1, 0, rows)), part(part(both, -1, rows, 1), -2, 0, count)]
    return repeat(count, _clear_column, matrix)


def apply_q(tails: Term, weights: Term, x: Term, transpose: bool = False) -> Term:
    """Multiplies Q, or its transpose, by `x`."""

    def step(at: Iteration, x: Term) -> list[Term]:
        return [_reflected(at, x, at.column(tails), at.row(weights))]

    if is_large(tails) and 0 not in (*x.shape, *weights.shape):
        x.builder.demand_equal(tails.shape[-2], x.shape[-2])
        vectors = transposed(part(tails, -1, 0, weights.shape[-2]))
        operands = vectors, weights.reshape(weights.shape[:-1]), transposed(x)
        return transposed(on_kernel(Reflect(not transpose), *operands, ranks=(2, 1, 2)))
    return repeat(0 if 0 in x.shape else weights.shape[-2], step, x, backward=not transpose)[0]


def _reflectors(context: Context, tails: Value, weights: Value) -> tuple[Term, Term]:
    most = sizes.minimum(*tails.shape[-2:])
    demand_at_most(context.builder, weights.shape[-1], most, "each reflection needs a column")
    return operand(context, tails), operand(context, weights).reshape((*weights.shape, 1))


def _geqrf(context: Context, source: Value) -> Lowered:
    return results(context, *qr_factor(operand(context, source)))


def _qr(context: Context, source: Value, mode: str) -> Lowered:
    packed, weights = qr_factor(operand(context, source))
    rows = source.shape[-2]
    width = rows if mode == "complete" else weights.shape[-2]
    q = apply_q(packed, weights, identity(packed, rows, width))
    return results(context, q, upper_triangle(part(packed, -2, 0, width)))


def _householder_product(context: Context, packed: Value, factors: Value) -> Lowered:
    tails, weights = _reflectors(context, packed, factors)
    return results(context, apply_q(tails, weights, identity(tails, *packed.shape[-2:])))


def _ormqr(
    context: Context, packed: Value, factors: Value, other: Value, left: bool, transpose: bool
) -> Lowered:
    x = transposed(operand(context, other), not left)
    product = apply_q(*_reflectors(context, packed, factors), x, transpose == left)
    return results(context, transposed(product, not left))


TABLE: Table = {
    "geqrf": _geqrf,
    "linalg_qr": _qr,
    "linalg_householder_product": _householder_product,
    "ormqr": _ormqr,
}
