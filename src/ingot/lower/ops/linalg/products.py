"""Matrix products."""

from ingot.ir import indexing, sizes
from ingot.ir.builder import broadcast_shape
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.hot_ops import Matmul
from ingot.ir.primitives import View
from ingot.ir.sizes import Shape
from ingot.lower.lowering import Context, Number
from ingot.lower.ops.common import finish, operand, table, unrounded
from ingot.lower.ops.movement.views import swap
from ingot.lower.ops.terms import Term


def multiply(left: Term, right: Value) -> Term:
    """[..., rows, depth] times [..., depth, columns]. Leading axes broadcast.

    `right` is not a Term because 16-bit weights reach the kernel as they are stored.
    """
    builder = left.builder
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    builder.demand_equal(depth, right.shape[-2])
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    lefts = builder.broadcast(left.value, (*batch, rows, depth))
    right = builder.broadcast(right, (*batch, depth, columns))
    if left.dtype is not DType.float32 or 1 in (depth, columns) or 0 in (*lefts.shape, columns):
        across = Term(builder, right).cast(left.dtype).reshape((*batch, 1, depth, columns))
        pairs = Term(builder, lefts).reshape((*lefts.shape, 1)) * across
        return pairs.reduce("add", [len(batch) + 1], keep_axes=False)

    own = [axis for axis in range(len(batch)) if _varies(right, axis)]
    shared = [axis for axis in range(len(batch)) if axis not in own]
    for axis in shared:
        right = builder.slice(right, axis, 0, 1)
    owned, repeats = [batch[axis] for axis in own], sizes.product(batch[axis] for axis in shared)
    left_batch: Shape
    right_batch: Shape
    if not own:
        left_batch = right_batch = 1, 1
    elif repeats == 1:
        left_batch = right_batch = sizes.product(owned[:-1]), owned[-1]
    else:
        left_batch, right_batch = (sizes.product(owned), repeats), (sizes.product(owned), 1)
    order = [*own, *shared, len(batch), len(batch) + 1]
    lefts = builder.permute(lefts, order)
    product = builder.apply(
        Matmul(),
        builder.reshape(lefts, (*left_batch, rows if own else rows * repeats, depth)),
        builder.reshape(right, (*right_batch, depth, columns)),
    )
    product = builder.reshape(product, (*lefts.shape[:-1], columns))
    return Term(builder, builder.permute(product, [order.index(a) for a in sorted(order)]))


def _varies(matrices: Value, axis: int) -> bool:
    """Whether the matrices differ along a batch axis, rather than being one matrix repeated."""
    counter = indexing.axes(matrices.shape)[axis]
    if isinstance(matrices.op, View):
        return any(counter in sizes.symbols(at) for at in matrices.op.index)
    return counter != 0


def _product(context: Context, left: Value, right: Value) -> Term:
    """As `torch.matmul`: a vector is a row on the left and a column on the right."""
    x = operand(context, left)
    product = multiply(
        x if left.rank > 1 else x.reshape((1, *left.shape)),
        right if right.rank > 1 else context.builder.reshape(right, (*right.shape, 1)),
    )
    *batch, rows, columns = product.shape
    return product.reshape((*batch, *[rows][: left.rank - 1], *[columns][: right.rank - 1]))


def _matmul(context: Context, left: Value, right: Value) -> Value:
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
    """A sum of products is one product, of the matrices side by side with those in a stack."""
    builder, (count, rows, depth) = context.builder, left.shape
    beside = builder.reshape(swap(builder, left, 0, 1), (rows, count * depth))
    stacked = builder.reshape(right, (count * depth, right.shape[-1]))
    return _add_product(context, addend, beside, stacked, **weights)


TABLE = table(
    {
        "matmul mm bmm mv dot vdot _int_mm": _matmul,
        "linear": _linear,
        "addmm addmv baddbmm": _add_product,
        "addbmm": _add_summed_products,
    }
)
