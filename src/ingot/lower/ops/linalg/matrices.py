"""Helpers for the linear algebra algorithms. A matrix is a Term's last two axes.

Large matrices go to hot kernels. For small ones an algorithm is a loop whose body updates a whole
matrix under masks, since no shape may depend on the step. That repeats some arithmetic, but takes
little code, and a batch runs across the lanes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder, broadcast_shape
from ingot.ir.control import Branch, While
from ingot.ir.dtypes import DType
from ingot.ir.graph import Graph, Value
from ingot.ir.hot import HotOp
from ingot.ir.primitives import Gather
from ingot.ir.sizes import Shape, Size, Symbol
from ingot.lower.lowering import Context, DeclinedError, Lowered
from ingot.lower.ops.common import arange
from ingot.lower.ops.creation.factories import diagonal_number
from ingot.lower.ops.movement.views import flip, swap
from ingot.lower.ops.terms import Term, where

MAX_EXACT_FLOAT32 = 2**24
_MAX_SMALL = 12
_MAX_MASKED_ROWS = 16
"""Up to this many rows, a mask picks a row faster than a gather, since masks vectorize."""


@dataclass(frozen=True)
class Iteration:
    """One iteration of a loop. Its row and column keep both axes, so that they broadcast."""

    builder: Builder
    index: Size

    def inside(self, x: Term) -> Term:
        """Rebinds a Term from outside the loop to the loop's body."""
        return Term(self.builder, x.value)

    def row(self, x: Term) -> Term:
        return part(self.inside(x), -2, self.index, 1)

    def column(self, x: Term) -> Term:
        return part(self.inside(x), -1, self.index, 1)


def repeat(
    count: Size, body: Callable[..., Sequence[Term]], *initial: Term, backward: bool = False
) -> list[Term]:
    """Runs a loop. Returns the last carried values, then a matrix for each extra row of `body`.

    `body` takes an Iteration and the carried values, and returns their next values, then any rows.
    """
    if count == 0:
        return list(initial)
    builder, shape = initial[0].builder, initial[0].shape
    # Many small matrices are kept with the batch innermost, where it fills the lanes of a vector.
    batch, rank = sizes.typical(sizes.product(shape[:-2])), len(shape)
    is_batch_innermost = batch > sizes.typical(shape[-1])
    rotation = rank - 2 if is_batch_innermost else 0

    def stored(x: Term) -> Value:
        return x.builder.permute(x.value, [(at + rotation) % rank for at in range(rank)])

    def loaded(inner: Builder, value: Value) -> Term:
        return Term(inner, inner.permute(value, [(at - rotation) % rank for at in range(rank)]))

    def step(inner: Builder, counter: Symbol, carried: Sequence[Value]) -> Sequence[Value]:
        at = Iteration(inner, count - 1 - counter if backward else counter)
        return [stored(x) for x in body(at, *(loaded(inner, value) for value in carried))]

    def matrix(stack: Value) -> Value:
        steps = flip(builder, stack, [0] if backward else [])
        return builder.select(swap(builder, steps, 0, 1 + (-2 - rotation) % rank), 0, 0)

    results = builder.loop(count, [stored(x) for x in initial], step)
    last, stacks = results[: len(initial)], results[len(initial) :]
    return [loaded(builder, value) for value in (*last, *map(matrix, stacks))]


def is_large(x: Term) -> bool:
    return 0 not in x.shape and max(map(sizes.typical, x.shape[-2:])) > _MAX_SMALL


def on_kernel(op: HotOp, *operands: Term, ranks: Sequence[int] = ()) -> Term:
    """Applies a kernel that takes one batch axis. `ranks` counts the others, if not 2."""
    builder, ranks = operands[0].builder, ranks or [2] * len(operands)
    pairs = list(zip(operands, ranks, strict=True))
    batch = broadcast_shape(*(x.shape[:-rank] for x, rank in pairs))
    stacks = (
        expanded(x, (*batch, *own)).reshape((sizes.product(batch), *own)).value
        for x, rank in pairs
        for own in [x.shape[-rank:]]
    )
    result = builder.apply(op, *stacks)
    return Term(builder, result).reshape((*batch, *result.shape[1:]))


def flipped(x: Term, *axes: int) -> Term:
    return Term(x.builder, flip(x.builder, x.value, [len(x.shape) + axis for axis in axes]))


def repeat_while(
    test: Callable[..., Term], body: Callable[..., Sequence[Term]], *initial: Term
) -> list[Term]:
    """Runs a loop for as long as any element of `test` is true."""
    builder, values = initial[0].builder, [x.value for x in initial]

    def condition(inner: Builder, carried: Sequence[Value]) -> Sequence[Value]:
        truth = test(*(Term(inner, value) for value in carried))
        return [truth.reduce("or", range(len(truth.shape)), keep_axes=False).value]

    def step(inner: Builder, carried: Sequence[Value]) -> Sequence[Value]:
        return [x.value for x in body(*(Term(inner, value) for value in carried))]

    loop = While(builder.body(values, condition), builder.body(values, step))
    return [Term(builder, value) for value in builder.emit(loop, *values)]


def branch(
    claim: Term,
    then: Callable[..., Sequence[Term]],
    otherwise: Callable[..., Sequence[Term]],
    *given: Term,
) -> list[Term]:
    """Runs `then` on `given` if all of `claim` is true, and else `otherwise`."""
    builder = claim.builder

    def arm(body: Callable[..., Sequence[Term]]) -> Graph:
        inner = Builder(builder)
        return inner.finish([x.value for x in body(*(Term(inner, x.value) for x in given))])

    truth = claim.reduce("and", range(len(claim.shape)), keep_axes=False).value
    return [Term(builder, x) for x in builder.emit(Branch(arm(then), arm(otherwise)), truth)]


def part(x: Term, axis: int, start: Size, length: Size) -> Term:
    """Slices rows if `axis` is -2, or columns if it is -1."""
    return Term(x.builder, x.builder.slice(x.value, len(x.shape) + axis, start, length))


def combined(x: Term, combiner: str, *axes: int) -> Term:
    """Reduces axes that count from the end, and keeps them with size 1."""
    return x.reduce(combiner, [len(x.shape) + axis for axis in axes])


def magnitude(x: Term) -> Term:
    """Returns a power of two near the largest element, or NaN if any element is not finite."""
    peak = combined(abs(x), "max", -2, -1)
    return where(peak < math.inf, (peak.map("exponent") - 1).map("exp2"), math.nan)


def transposed(x: Term, wanted: bool = True) -> Term:
    rank = len(x.shape)
    return Term(x.builder, swap(x.builder, x.value, rank - 2, rank - 1)) if wanted else x


def expanded(x: Term, shape: Shape) -> Term:
    return Term(x.builder, x.builder.broadcast(x.value, shape))


def batched_like(x: Term, other: Term) -> Term:
    """Broadcasts the batch axes of `x` against those of `other`."""
    return expanded(x, (*broadcast_shape(x.shape[:-2], other.shape[:-2]), *x.shape[-2:]))


def row_numbers(x: Term) -> Term:
    """Numbers the rows, as a column of floats, which are as wide as the elements."""
    count = x.shape[-2]
    narrow = x.dtype is DType.float32 and sizes.at_most(count, MAX_EXACT_FLOAT32)
    return arange(x.builder, count, x.dtype if narrow else DType.float64).reshape((count, 1))


def column_numbers(x: Term) -> Term:
    return transposed(row_numbers(transposed(x)))


def offsets(x: Term) -> Term:
    """How far each element lies to the right of the diagonal."""
    return diagonal_number(x.builder, x.shape)


def zeros(like: Term, rows: Size, columns: Size) -> Term:
    """Makes a zero matrix with the batch and the dtype of `like`."""
    return expanded(like.lift(0), (*like.shape[:-2], rows, columns))


def identity(like: Term, rows: Size, columns: Size) -> Term:
    blank = zeros(like, rows, columns)
    return where(offsets(blank).equals(0), 1, blank)


def upper_triangle(x: Term) -> Term:
    return where(offsets(x) >= 0, x, 0)


def symmetric(x: Term, upper: bool = False) -> Term:
    """Makes a symmetric matrix from one triangle."""
    return where(offsets(x) > 0, transposed(x, not upper), transposed(x, upper))


def diagonal(x: Term) -> Term:
    """Returns the diagonal as a column."""
    shape = (*x.shape[:-2], sizes.minimum(*x.shape[-2:]), 1)
    *batch, at, _ = indexing.axes(shape)
    return Term(x.builder, x.builder.view(x.value, shape, (*batch, at, at)))


def take_rows(x: Term, numbers: Term) -> Term:
    """Gathers the rows that a column of integers names. One out of range fails the run."""
    x = batched_like(x, numbers)
    shape = (*x.shape[:-2], numbers.shape[-2], x.shape[-1])
    if 0 in shape:
        return expanded(x.lift(0), shape)
    *batch, _, column = indexing.axes(shape)
    gather = Gather((*batch, None, column), wraps=False)
    return Term(x.builder, x.builder.apply(gather, x.value, expanded(numbers, shape).value))


def row_at(x: Term, number: Term) -> Term:
    """Picks one row of each matrix in the batch. `number` must be in range."""
    if sizes.typical(x.shape[-2]) > _MAX_MASKED_ROWS:
        return take_rows(x, number.cast(DType.int32))
    rows = row_numbers(x)
    return combined(where(rows.equals(number.cast(rows.dtype)), x, 0), "add", -2)


def swap_rows(x: Term, first: Term | Size, second: Term) -> tuple[Term, Term]:
    """Swaps two rows. Returns the matrix, and the row that has moved to `first`."""
    rows, taken = row_numbers(x), row_at(x, second)
    if isinstance(first, Term):
        given, first = row_at(x, first), first.cast(rows.dtype)
    else:
        given = part(x, -2, first, 1)
    moved = where(rows.equals(second.cast(rows.dtype)), given, x)
    return where(rows.equals(first), taken, moved), taken


def _first_row(condition: Term, numbers: Term) -> Term:
    return combined(where(condition, numbers, math.inf), "min", -2)


def largest_row(column: Term) -> Term:
    """Finds the first row that holds the largest element, or a NaN."""
    largest = column.equals(combined(column, "max", -2)) | column.is_nan()
    return _first_row(largest, row_numbers(column))


def first_failure(failed: Term) -> Term:
    """LAPACK's `info`: the first row that fails, counted from 1, or else 0."""
    first = _first_row(failed, row_numbers(failed))
    return where(first < math.inf, first + 1, 0)


def results(context: Context, *terms: Term | DeclinedError | None) -> Lowered:
    """Casts and reshapes Terms to the operator's results. Results not asked for are empty."""
    builder, fitted = context.builder, list[Lowered]()
    for term, type in zip(terms, context.results, strict=True):
        assert type is not None
        if 0 in type.shape:
            fitted.append(builder.full(type.shape, 0, type.dtype))
        elif isinstance(term, Term):
            fitted.append(term.cast(type.dtype).reshape(type.shape).value)
        else:
            fitted.append(term)
    return fitted
