"""Slices of a known length at a position that only the run knows, as in a cache or a ring."""

from ingot.frontend.lowering import Context, Number, RuntimeNumber
from ingot.frontend.lowerings.common import along, axis_of, counting, replaced
from ingot.frontend.lowerings.terms import Term, where
from ingot.ir import indexing
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.primitives import Check, Gather, Picks, Scatter
from ingot.ir.sizes import Shape, Size


def _number(context: Context, number: Number) -> Term:
    return Term(context.builder, context.tensor(number, DType.int64))


def _from_end(context: Context, position: Number, size: Size) -> Term:
    at = _number(context, position)
    return where(at < 0, at + _number(context, size), at)


def _run(context: Context, size: Size, start: Number, length: Size, step: Size = 1) -> Term:
    """Positions that follow each other. Those outside the axis fail when they are used."""
    steps = counting(context.builder, length, DType.int64) * _number(context, step)
    return steps + _from_end(context, start, size)


def _sliced(
    context: Context, size: Size, start: Number | None, end: Number | None, step: Size, length: Size
) -> Term:
    """The positions of a slice, which is checked to have the length that it was traced with."""
    limit, stride = _number(context, size), _number(context, step)
    first, last = (
        _from_end(context, x, size).clamp(0, limit)
        for x in (0 if start is None else start, size if end is None else end)
    )
    found = ((last - first).map("max", 0) + stride - 1).map("floor_divide", stride)
    fits = found.equals(_number(context, length))
    context.builder.emit(Check(f"a slice must have the length {length}"), fits.value)
    return _run(context, size, RuntimeNumber(first.value), length, step)


def _picks(context: Context, shape: Shape, axis: int, positions: Term) -> tuple[Picks, Value]:
    picks: Picks = replaced(indexing.axes(shape), axis, None)
    return picks, along(context.builder, positions.value, axis, shape)


def _read(context: Context, source: Value, axis: int, positions: Term) -> Value:
    shape = replaced(source.shape, axis, *positions.shape)
    picks, indices = _picks(context, shape, axis, positions)
    return context.builder.apply(Gather(picks, wraps=False), source, indices)


def _write(context: Context, base: Value, update: Value, axis: int, positions: Term) -> Value:
    if 0 in update.shape:
        return base
    picks, indices = _picks(context, update.shape, axis, positions)
    return context.builder.apply(Scatter(picks, wraps=False), base, update, indices)


def slice_(
    context: Context, source: Value, dim: int, start: Number | None, end: Number | None, step: Size
) -> Value:
    axis = axis_of(dim, source.rank)
    positions = _sliced(context, source.shape[axis], start, end, step, context.result.shape[axis])
    return _read(context, source, axis, positions)


def narrow(context: Context, source: Value, dim: int, start: Number, _: Number) -> Value:
    axis = axis_of(dim, source.rank)
    positions = _run(context, source.shape[axis], start, context.result.shape[axis])
    return _read(context, source, axis, positions)


def select(context: Context, source: Value, dim: int, position: Number) -> Value:
    axis = axis_of(dim, source.rank)
    found = _read(context, source, axis, _run(context, source.shape[axis], position, 1))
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
    return _write(context, base, update, axis, _run(context, base.shape[axis], at, 1))
