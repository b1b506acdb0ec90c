"""Slices at a position that is known only at run time, as in a KV cache or a ring."""

from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.sizes import Size
from ingot.lower.lowering import Context, Number, RuntimeNumber
from ingot.lower.ops.common import arange, axis_of, check, replaced
from ingot.lower.ops.indexing.gathering import slices, take_slices
from ingot.lower.ops.terms import Term, where


def _number(context: Context, number: Number) -> Term:
    return Term(context.builder, context.tensor(number, DType.int64))


def _from_end(context: Context, position: Number, size: Size) -> Term:
    at = _number(context, position)
    return where(at < 0, at + _number(context, size), at)


def _consecutive(context: Context, size: Size, start: Number, length: Size, step: Size = 1) -> Term:
    """Returns evenly spaced positions. One that is out of range fails the run when it is used."""
    steps = arange(context.builder, length, DType.int64) * _number(context, step)
    return steps + _from_end(context, start, size)


def _sliced(
    context: Context,
    size: Size,
    start: Number | None,
    end: Number | None,
    step: Size,
    length: Size | None,
) -> Term:
    """Returns the positions of a slice. It must have `length`, or if that is None is measured."""
    limit, stride = _number(context, size), _number(context, step)
    first, last = (
        _from_end(context, x, size).clamp(0, limit)
        for x in (0 if start is None else start, size if end is None else end)
    )
    found = ((last - first).map("max", 0) + stride - 1).map("floor_divide", stride)
    if length is None:
        length = context.builder.measure(found.value, sizes.ceil_divide(size, step))
    else:
        check(found.equals(_number(context, length)), f"a slice must have the length {length}")
    return _consecutive(context, size, RuntimeNumber(first.value), length, step)


def _read(context: Context, source: Value, axis: int, positions: Term) -> Value:
    return take_slices(context.builder, source, axis, positions.value)


def _write(context: Context, base: Value, update: Value, axis: int, positions: Term) -> Value:
    selection = slices(context.builder, base, axis, positions.value, wraps=False)
    return selection.write(context.builder, base, update, None)


def slice_(
    context: Context, source: Value, dim: int, start: Number | None, end: Number | None, step: Size
) -> Value:
    axis = axis_of(dim, source.rank)
    length = context.result.shape[axis] if context.results[0] else None
    positions = _sliced(context, source.shape[axis], start, end, step, length)
    return _read(context, source, axis, positions)


def narrow(context: Context, source: Value, dim: int, start: Number, _: Number) -> Value:
    axis = axis_of(dim, source.rank)
    positions = _consecutive(context, source.shape[axis], start, context.result.shape[axis])
    return _read(context, source, axis, positions)


def select(context: Context, source: Value, dim: int, position: Number) -> Value:
    axis = axis_of(dim, source.rank)
    found = _read(context, source, axis, _consecutive(context, source.shape[axis], position, 1))
    return context.builder.reshape(found, context.result.shape)


def slice_scatter(
    context: Context,
    base: Value,
    update: Value,
    dim: int,
    start: Number | None,
    end: Number | None,
    step: Size,
) -> Value:
    axis = axis_of(dim, base.rank)
    positions = _sliced(context, base.shape[axis], start, end, step, update.shape[axis])
    return _write(context, base, context.tensor(update, base.dtype), axis, positions)


def select_scatter(context: Context, base: Value, update: Value, dim: int, at: Number) -> Value:
    builder, axis = context.builder, axis_of(dim, base.rank)
    update = builder.broadcast(context.tensor(update, base.dtype), replaced(base.shape, axis))
    update = builder.reshape(update, replaced(base.shape, axis, 1))
    return _write(context, base, update, axis, _consecutive(context, base.shape[axis], at, 1))
