"""Matrix products."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ingot.ir import indexing, layout, sizes
from ingot.ir.builder import broadcast_shape
from ingot.ir.dtypes import FLOATS, DType
from ingot.ir.graph import Value
from ingot.ir.hot import Matmul
from ingot.ir.hot.products import can_multiply
from ingot.ir.primitives import Constant, View
from ingot.ir.sizes import Shape
from ingot.lower.lowering import Context, Number, Table
from ingot.lower.ops.common import finish, operand, unrounded
from ingot.lower.ops.movement.views import swap
from ingot.lower.ops.rule_helpers import aten, in_float32
from ingot.lower.ops.terms import Term
from ingot.lower.policy.registry import Category

_TINY_PRODUCT = 128
_MANY = 64
_FEW_RESULTS = 16
_CHUNK, _FEWEST_CHUNKS = 2048, 16


def matmul(left: Term, right: Value) -> Term:
    """Multiplies [..., rows, depth] by [..., depth, columns]. Leading axes broadcast.

    `right` is not a Term because 16-bit weights reach the kernel as they are stored.
    """
    builder = left.builder
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    builder.demand_equal(depth, right.shape[-2])
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    lefts = builder.broadcast(left.value, (*batch, rows, depth))
    right = builder.broadcast(right, (*batch, depth, columns))
    if _is_tall(lefts, right):
        return _by_chunks(Term(builder, lefts), right, sizes.typical(depth))
    is_empty = 0 in (*lefts.shape, columns)
    if left.dtype not in FLOATS or 1 in (depth, columns) or is_empty or _is_tiny(lefts, right):
        return _by_loops(Term(builder, lefts), right)

    right = right if can_multiply(left.dtype, right.dtype) else builder.cast(right, left.dtype)
    # Batch axes along which `right` is only repeated are merged, into the rows if all of them are.
    varying = [axis for axis in range(len(batch)) if _varies(right, axis)]
    shared = [axis for axis in range(len(batch)) if axis not in varying]
    for axis in shared:
        right = builder.slice(right, axis, 0, 1)
    counts = [batch[axis] for axis in varying]
    repeats = sizes.product(batch[axis] for axis in shared)
    left_batch: Shape
    right_batch: Shape
    if not varying:
        left_batch = right_batch = 1, 1
    elif repeats == 1:
        left_batch = right_batch = sizes.product(counts[:-1]), counts[-1]
    else:
        left_batch, right_batch = (sizes.product(counts), repeats), (sizes.product(counts), 1)
    order = [*varying, *shared, len(batch), len(batch) + 1]
    lefts = builder.permute(lefts, order)
    product = builder.apply(
        Matmul(),
        builder.reshape(lefts, (*left_batch, rows if varying else rows * repeats, depth)),
        builder.reshape(right, (*right_batch, depth, columns)),
    )
    product = builder.reshape(product, (*lefts.shape[:-1], columns))
    return Term(builder, builder.permute(product, [order.index(a) for a in sorted(order)]))


def _by_loops(left: Term, right: Value) -> Term:
    *batch, depth, columns = right.shape
    across = Term(left.builder, right).cast(left.dtype).reshape((*batch, 1, depth, columns))
    pairs = left.reshape((*left.shape, 1)) * across
    return pairs.reduce("add", [len(batch) + 1], keep_axes=False)


def _is_tall(left: Value, right: Value) -> bool:
    """Whether the sums are so long and few that only their depth can be shared among threads."""
    depth, is_weight = left.shape[-1], isinstance(layout.beneath(right)[0].op, Constant)
    results = sizes.typical(sizes.product((*left.shape[:-1], right.shape[-1])))
    is_long = isinstance(depth, int) and depth >= _FEWEST_CHUNKS * _CHUNK
    return is_long and 1 < results <= _CHUNK and left.dtype in FLOATS and not is_weight


def _by_chunks(left: Term, right: Value, depth: int) -> Term:
    builder, last = left.builder, right.rank - 1
    count, rest = divmod(depth, _CHUNK)
    lefts = builder.slice(left.value, last, 0, depth - rest)
    lefts = swap(builder, builder.reshape(lefts, (*left.shape[:-1], count, _CHUNK)), -2, -3)
    rights = builder.slice(right, last - 1, 0, depth - rest)
    rights = builder.reshape(rights, (*right.shape[:-2], count, _CHUNK, right.shape[-1]))
    is_thin = sizes.typical(left.shape[-2] * right.shape[-1]) <= _FEW_RESULTS
    chunks = (_by_loops if is_thin else matmul)(Term(builder, lefts), rights)
    total = chunks.reduce("add", [last - 1], keep_axes=False)
    if not rest:
        return total
    tail = Term(builder, builder.slice(left.value, last, depth - rest, rest))
    return total + matmul(tail, builder.slice(right, last - 1, depth - rest, rest))


def _is_tiny(left: Value, right: Value) -> bool:
    """Whether plain loops, which need no kernel and may run across the batch, are better."""
    batch = [sizes.typical(size) for size in left.shape[:-2]]
    is_many = math.prod(batch) >= _MANY and any(_varies(right, at) for at in range(len(batch)))
    is_small = sizes.at_most(sizes.product((*left.shape[-2:], right.shape[-1])), _TINY_PRODUCT)
    return is_small and (is_many or left.dtype is DType.float64)


def _varies(matrices: Value, axis: int) -> bool:
    """Whether the matrices differ along a batch axis, rather than being one matrix repeated."""
    counter = indexing.axes(matrices.shape)[axis]
    if isinstance(matrices.op, View):
        return any(counter in sizes.symbols(at) for at in matrices.op.index)
    return counter != 0


def _product(context: Context, left: Value, right: Value) -> Term:
    """Multiplies like `torch.matmul`: a vector is a row on the left, and a column on the right."""
    x = operand(context, left)
    product = matmul(
        x if left.rank > 1 else x.reshape((1, *left.shape)),
        right if right.rank > 1 else context.builder.reshape(right, (*right.shape, 1)),
    )
    *shape, rows, columns = product.shape
    if left.rank > 1:
        shape.append(rows)
    if right.rank > 1:
        shape.append(columns)
    return product.reshape(tuple(shape))


def _plain_product(context: Context, left: Value, right: Value) -> Value:
    return finish(context, _product(context, left, right))


def _linear(context: Context, source: Value, weight: Value, bias: Value | None) -> Value:
    product = _product(context, source, swap(context.builder, weight, 0, -1))
    return finish(context, product + operand(context, bias) if bias else product)


def _add_product(
    context: Context, addend: Value, left: Value, right: Value, *, beta: Number, alpha: Number
) -> Value:
    product = _product(context, left, right) * unrounded(context, alpha)
    weight = unrounded(context, beta)
    # With a weight of 0 the addend is ignored, even where it is NaN.
    total = product if weight.literal == 0 else product + operand(context, addend) * weight
    return finish(context, total)


def _add_summed_products(
    context: Context, addend: Value, left: Value, right: Value, **weights: Number
) -> Value:
    """Lowers a sum of products to one GEMM, by joining the matrices along their depth."""
    builder, (count, rows, depth) = context.builder, left.shape
    beside = builder.reshape(swap(builder, left, 0, 1), (rows, count * depth))
    stacked = builder.reshape(right, (count * depth, right.shape[-1]))
    return _add_product(context, addend, beside, stacked, **weights)


TABLE: Table = {
    "matmul mm bmm mv dot vdot": _plain_product,
    "linear": _linear,
    "addmm addmv baddbmm": _add_product,
    "addbmm": _add_summed_products,
}

RULES = Category(
    "linear_algebra",
    curated="""
        _addmm_activation _euclidean_dist addmm addmv addr baddbmm dot linalg_cross mv trace vdot
    """,
)


@RULES.rule(aten.bilinear.default)
@in_float32
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, left_width, right_width = weight.shape
    mixed = functional.linear(right, weight.reshape(outputs * left_width, right_width))
    products = torch.unflatten(mixed, -1, (outputs, left_width)) * left.unsqueeze(-2)
    result = products.sum(-1, dtype=left.dtype)
    return result if bias is None else result + bias


@RULES.rule(aten._trilinear.default)
@in_float32
def trilinear(
    first: Tensor,
    second: Tensor,
    third: Tensor,
    first_gaps: list[int],
    second_gaps: list[int],
    third_gaps: list[int],
    summed: list[int],
    unrolled: int,
) -> Tensor:
    """The form in which autograd sees `bilinear`. Each operand lacks its `gaps` among the axes."""
    rank = first.ndim + len(first_gaps)
    terms = (
        [axis for axis in range(rank) if axis not in {gap % rank for gap in gaps}]
        for gaps in (first_gaps, second_gaps, third_gaps, summed)
    )
    left, middle, right, result = ("".join(chr(ord("a") + axis) for axis in x) for x in terms)
    return torch.einsum(f"{left},{middle},{right}->{result}", first, second, third)
