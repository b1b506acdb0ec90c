"""The grouped GEMM of a mixture of experts: each run of rows is multiplied by its own matrix.

The lengths of the runs are data, so each run is taken in blocks of a fixed height. The work stays
within about twice the minimum, and a matrix that no row needs is never read.
"""

from collections.abc import Sequence

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.control import While
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.primitives import Gather
from ingot.ir.sizes import Symbol
from ingot.lower.lowering import Context, DeclinedError, Table
from ingot.lower.ops.common import arange, finish, operand
from ingot.lower.ops.linalg.products import matmul
from ingot.lower.ops.terms import Term, where

_MIN_BLOCK_ROWS = 6
"""A smaller block is no faster, since the time is then spent reading the matrix."""


def _rows_at(matrix: Value, rows: Term) -> Term:
    """Gathers rows of a matrix. Positions are clamped to it."""
    builder, shape = rows.builder, (*rows.shape, matrix.shape[1])
    inside = rows.clamp(0, matrix.shape[0] - 1).reshape((*rows.shape, 1))
    gather = Gather((None, indexing.axes(shape)[1]), wraps=False)
    return Term(builder, builder.apply(gather, matrix, builder.broadcast(inside.value, shape)))


def _grouped_product(
    context: Context,
    source: Value,
    matrices: Value,
    ends: Value | None,
    bias: Value | None = None,
    dtype: DType | None = None,
) -> Value:
    """`ends` holds the end of each run of rows. Rows past the last run give 0."""
    if (source.rank, matrices.rank) != (2, 3) or ends is None or bias:
        raise DeclinedError("it must be a matrix times a stack of them, without a bias")
    builder, rows, groups = context.builder, source.shape[0], matrices.shape[0]
    left = operand(context, source)
    height = sizes.minimum(rows, sizes.maximum(sizes.ceil_divide(rows, groups), _MIN_BLOCK_ROWS))
    limits = Term(builder, ends).cast(DType.int64).clamp(high=rows).value

    def run(outer: Builder, group: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
        end = outer.select(limits, 0, group)

        def unfinished(test: Builder, state: Sequence[Value]) -> Sequence[Value]:
            return [(Term(test, state[0]) < Term(test, end)).value]

        def block(body: Builder, state: Sequence[Value]) -> Sequence[Value]:
            start, result = (Term(body, value) for value in state)
            stop = (start + height).clamp(high=Term(body, end))
            taken = _rows_at(left.value, start + arange(body, height, DType.int64))
            product = matmul(taken, body.select(matrices, 0, group))
            row = arange(body, rows, DType.int64)
            fresh = ((row >= start) & (row < stop)).reshape((rows, 1))
            return [stop.value, where(fresh, _rows_at(product.value, row - start), result).value]

        bodies = outer.body(carried, unfinished), outer.body(carried, block)
        return outer.emit(While(*bodies), *carried)

    initial = builder.full((), 0, DType.int64), builder.full(context.result.shape, 0, left.dtype)
    return finish(context, Term(builder, builder.loop(groups, initial, run)[1]))


TABLE: Table = {"_grouped_mm transformers::grouped_mm_fallback": _grouped_product}
