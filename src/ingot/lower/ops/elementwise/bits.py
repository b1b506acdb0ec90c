"""Operators that are defined on the bits of their elements. Every target is little-endian."""

from ingot.ir.dtypes import FLOATS, HALVES, DType, item_size
from ingot.ir.graph import Value
from ingot.ir.primitives import Bitcast
from ingot.lower.lowering import Context, Number, Table
from ingot.lower.ops.common import Argument, arange, axes_of, finish, operand
from ingot.lower.ops.terms import Term, where


def _unsigned(dtype: DType) -> DType:
    return DType[f"uint{8 * item_size(dtype)}"]


def _reinterpreted(x: Term, dtype: DType) -> Term:
    if DType.bool in (x.dtype, dtype) or x.dtype is dtype:
        return x.cast(dtype)
    return Term(x.builder, x.builder.apply(Bitcast(dtype), x.value))


def _shifts(narrow: DType, wide: DType, context: Context) -> Term:
    """Returns the bit offset of each narrow element within a wide one."""
    count = item_size(wide) // item_size(narrow)
    return arange(context.builder, count, wide) * (8 * item_size(narrow))


def _view_dtype(context: Context, source: Value, dtype: DType) -> Value:
    """Reinterprets the bits. Between dtypes of different widths, the last axis is resized."""
    old, new, shape = _unsigned(source.dtype), _unsigned(dtype), context.result.shape
    x = Term(context.builder, source)
    if old is not new:
        x = _reinterpreted(x, old)
    if item_size(new) < item_size(old):
        x = x.reshape((*x.shape, 1)).map("shift_right", _shifts(new, old, context)).cast(new)
    elif item_size(new) > item_size(old):
        shifts = _shifts(old, new, context)
        parts = x.reshape((*shape, *shifts.shape)).cast(new).map("shift_left", shifts)
        x = parts.reduce("or", [len(shape)])
    return _reinterpreted(x.reshape(shape), dtype).value


def _nextafter(context: Context, source: Argument, target: Argument) -> Value:
    x, goal, dtype = operand(context, source), operand(context, target), context.result.dtype
    if dtype not in HALVES:
        return finish(context, x.map("nextafter", goal))
    # Floats' magnitudes sort like their bit patterns. A step from zero takes the goal's sign.
    bits = _reinterpreted(where(x.equals(0), x.map("copysign", goal), x).cast(dtype), DType.uint16)
    grows = x.equals(0) | (x < goal).equals(x > 0)
    stepped = _reinterpreted(where(grows, bits + 1, bits - 1), dtype).cast(x.dtype)
    return finish(context, where(x.is_nan(), x, where((x < goal) | (x > goal), stepped, goal)))


def _hash(context: Context, source: Value, dims: tuple[int, ...], **_: Number) -> Value:
    """XORs the elements as 64-bit words. Each bit of the result is the parity of a sum."""
    wide = DType.float64 if source.dtype in FLOATS | HALVES else DType.uint64
    words = _reinterpreted(operand(context, source, wide), DType.uint64)
    places = arange(context.builder, 64, DType.uint64)
    shifted = words.reshape((*words.shape, 1)).map("shift_right", places)
    parities = shifted.reduce("add", axes_of(dims, source.rank)) & 1
    word = parities.map("shift_left", places).reduce("or", [source.rank])
    return word.reshape(context.result.shape).value


TABLE: Table = {
    "view.dtype view_copy.dtype prims::view_of_dtype": _view_dtype,
    "nextafter prims::nextafter": _nextafter,
    "hash_tensor": _hash,
}
