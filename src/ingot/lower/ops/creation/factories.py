"""Casts, copies, and tensors made from nothing but numbers."""

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import HALVES, INTEGERS, DType
from ingot.ir.functions import Scalar
from ingot.ir.graph import Value
from ingot.ir.sizes import Expr, Shape, Size
from ingot.lower.lowering import Context, Lowering, Number
from ingot.lower.ops.common import Argument, counting, finish, operand, table
from ingot.lower.ops.terms import Term, computing, where


def _spread(context: Context, source: Argument, *_: object, **__: object) -> Value:
    """The source with the result's dtype and shape. Values have no memory format or device."""
    result = context.result
    return context.builder.broadcast(context.tensor(source, result.dtype), result.shape)


def _spread_argument(position: int) -> Lowering:
    return lambda context, *arguments, **_: _spread(context, arguments[position])


def _filled(value: Scalar) -> Lowering:
    return lambda context, *_, **__: _spread(context, value)


def _progression(context: Context, start: Number, step: Number) -> Value:
    builder, shape, dtype = context.builder, context.result.shape, context.result.dtype
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return builder.iota(shape, start + step * indexing.axes(shape)[0], dtype)
    wide = DType.int64 if dtype in INTEGERS else DType.float32 if dtype in HALVES else DType.float64
    offsets = counting(builder, shape[0], wide) * operand(context, step, wide)
    return finish(context, offsets + operand(context, start, wide))


def _linspace(context: Context, start: Argument, end: Argument, steps: Size, **_: object) -> Value:
    """Each half is measured from its own end, so that both ends are met exactly."""
    dtype = context.result.dtype
    if steps == 1:
        return _spread(context, start)
    wide = DType.float64 if dtype in INTEGERS else computing(dtype)
    first, last = (operand(context, x).cast(wide) for x in (start, end))
    intervals = first.lift(steps - 1).clamp(low=1)
    step, at = (last - first) / intervals, counting(context.builder, steps, wide)
    from_first = (at < steps // 2) | at.equals(0)
    return finish(context, where(from_first, first + step * at, last - step * (intervals - at)))


def diagonal_number(builder: Builder, shape: Shape) -> Term:
    """For each element of a matrix, the diagonal that it lies on. Those above the main are > 0."""
    row, column = indexing.axes(shape[-2:])
    return Term(builder, builder.iota(shape[-2:], column - row))


def _eye(context: Context, *_: Size, **__: object) -> Value:
    return finish(context, diagonal_number(context.builder, context.result.shape).equals(0))


def _triangle(is_lower: bool) -> Lowering:
    def lower(context: Context, source: Value, diagonal: Size) -> Value:
        number = diagonal_number(context.builder, source.shape)
        kept = number <= diagonal if is_lower else number >= diagonal
        return where(kept, Term(context.builder, source), 0).value

    return lower


TABLE = table(
    {
        "_to_copy clone alias alias_copy detach detach_copy lift_fresh lift_fresh_copy contiguous"
        " to.dtype to.device to.dtype_layout to.other type_as lift _lazy_clone"
        " scalar_tensor prims::convert_element_type prims::clone prims::view_of"
        " prims::copy_strided prims::device_put prims::scalar_tensor": _spread,
        "copy fill.Scalar fill.Tensor full full_like prims::fill prims::full"
        " prims::full_like": _spread_argument(1),
        "new_full": _spread_argument(2),
        "ones ones_like new_ones": _filled(1),
        "zero zeros zeros_like new_zeros empty.memory_format empty_like empty_strided"
        " empty_permuted new_empty new_empty_strided prims::empty prims::empty_strided"
        " prims::empty_permuted _efficientzerotensor": _filled(0),
        "arange": lambda context, end, **_: _progression(context, 0, 1),
        "arange.start arange.start_step": lambda context, start, end, step=1, **_: _progression(
            context, start, step
        ),
        "prims::iota": lambda context, length, start, step, **_: _progression(context, start, step),
        "linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor": _linspace,
        "eye eye.m": _eye,
        "tril": _triangle(is_lower=True),
        "triu": _triangle(is_lower=False),
    }
)
