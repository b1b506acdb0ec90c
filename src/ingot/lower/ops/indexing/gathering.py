"""Reading and writing at positions that are data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ingot.ir import indexing
from ingot.ir.builder import Builder, broadcast_shape
from ingot.ir.dtypes import FLOATS, DType
from ingot.ir.functions import COMBINERS
from ingot.ir.graph import Value
from ingot.ir.primitives import Gather, Picks, Scan, Scatter
from ingot.ir.sizes import Shape
from ingot.lower.lowering import Context, DeclinedError, Lowering, Number
from ingot.lower.ops.common import (
    Argument,
    along,
    axis_of,
    check,
    demand_at_most,
    finish,
    operand,
    replaced,
    table,
)
from ingot.lower.ops.terms import Term, function_for, where

_MASKS = (DType.bool, DType.uint8)
_COMBINER_OF = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


@dataclass(frozen=True)
class IndexedElements:
    """Some elements of a tensor, arranged in the shape that all of `indices` have."""

    picks: Picks
    indices: tuple[Value, ...]
    wraps: bool = False

    @property
    def shape(self) -> Shape:
        return self.indices[0].shape

    def read(self, builder: Builder, source: Value) -> Value:
        return builder.apply(Gather(self.picks, self.wraps), source, *self.indices)

    def write(self, builder: Builder, base: Value, update: Value, combiner: str | None) -> Value:
        if 0 in self.shape:
            return base
        combine = COMBINERS[function_for(combiner, base.dtype)] if combiner else None
        scatter = Scatter(self.picks, self.wraps, combine)
        return builder.apply(scatter, base, builder.broadcast(update, self.shape), *self.indices)


def with_an_axis(builder: Builder, source: Value) -> Value:
    return source if source.rank else builder.reshape(source, (1,))


def slices(builder: Builder, source: Value, dim: int, index: Value, wraps: bool) -> IndexedElements:
    """Whole slices across one axis, as `index_select` takes them."""
    axis, index = axis_of(dim, source.rank), with_an_axis(builder, index)
    shape = replaced(source.shape, axis, index.shape[0])
    picks: Picks = indexing.axes(shape)
    return IndexedElements(
        replaced(picks, axis, None), (along(builder, index, axis, shape),), wraps
    )


def elements(builder: Builder, source: Value, dim: int, index: Value) -> IndexedElements:
    """One element for each of `index`, as `gather` takes them."""
    axis, index = axis_of(dim, source.rank), with_an_axis(builder, index)
    for size, limit in zip(replaced(index.shape, axis), replaced(source.shape, axis), strict=False):
        demand_at_most(builder, size, limit, "an index is no larger than what it indexes")
    picks: Picks = indexing.axes(index.shape)
    return IndexedElements(replaced(picks, axis, None), (index,))


def _advanced(builder: Builder, source: Value, indices: Sequence[Value | None]) -> IndexedElements:
    """As in NumPy, the indices' axes replace the indexed ones if those adjoin, or else lead."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    if any(index.dtype in _MASKS for index in given.values()):
        raise DeclinedError("a mask selects a number of elements that depends on data; use where")
    common = broadcast_shape(*(index.shape for index in given.values()))
    start = min(given) if max(given) - min(given) < len(given) else 0
    kept = [size for axis, size in enumerate(source.shape) if axis not in given]
    shape = (*kept[:start], *common, *kept[start:])
    position, end = indexing.axes(shape), start + len(common)
    rest = iter(position[:start] + position[end:])
    picks = tuple(None if axis in given else next(rest) for axis in range(source.rank))
    spread = (builder.broadcast(index, common) for index in given.values())
    placed = tuple(builder.view(index, shape, position[start:end]) for index in spread)
    return IndexedElements(picks, placed, wraps=True)


def _embedding(context: Context, rows: Value, index: Value, *_: object) -> Value:
    shape = (*index.shape, rows.shape[1])
    *position, column = indexing.axes(shape)
    spread = context.builder.view(index, shape, tuple(position))
    return IndexedElements((None, column), (spread,)).read(context.builder, rows)


def _index_select(context: Context, source: Value, dim: int, index: Value) -> Value:
    builder, source = context.builder, with_an_axis(context.builder, source)
    picked = slices(builder, source, dim, index, wraps=False).read(builder, source)
    return builder.reshape(picked, context.result.shape)


def _gather(context: Context, source: Value, dim: int, index: Value, **_: bool) -> Value:
    builder, source = context.builder, with_an_axis(context.builder, source)
    picked = elements(builder, source, dim, index).read(builder, source)
    return builder.reshape(picked, index.shape)


def _take(context: Context, source: Value, index: Value) -> Value:
    flat = context.builder.reshape(source, (source.type.numel,))
    return IndexedElements((None,), (index,), wraps=True).read(context.builder, flat)


def _index(context: Context, source: Value, indices: Sequence[Value | None]) -> Value:
    return _advanced(context.builder, source, indices).read(context.builder, source)


def _update(
    context: Context,
    base: Value,
    selection: IndexedElements,
    update: Argument,
    reduction: str | None = None,
    include_self: bool = True,
) -> Value:
    """Writes into `base`, which has at least one axis, and gives the operator's result."""
    builder = context.builder
    if reduction is None:
        written = selection.write(builder, base, context.tensor(update, base.dtype), None)
        return builder.reshape(written, context.result.shape)

    def combined(start: Term, update: Term, combiner: str) -> Term:
        initial = start.value
        if not include_self:
            identity = COMBINERS[function_for(combiner, start.dtype)].identity(start.dtype)
            initial = selection.write(builder, initial, start.lift(identity).value, None)
        return Term(builder, selection.write(builder, initial, update.value, combiner))

    total = combined(operand(context, base), operand(context, update), _COMBINER_OF[reduction])
    if reduction == "mean":
        counted = total.dtype if total.dtype in FLOATS else DType.int64
        ones = Term(builder, builder.full(base.shape, 1, counted))
        counts = combined(ones, ones.lift(1), "add")
        total = total.cast(counted).map("div" if counted in FLOATS else "floor_divide", counts)
    return finish(context, total.reshape(context.result.shape))


def _scatter(
    context: Context,
    base: Value,
    dim: int,
    index: Value,
    update: Argument,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    builder = context.builder
    if 0 in index.shape:
        return base
    base = with_an_axis(builder, base)
    selection = elements(builder, base, dim, index)
    if isinstance(update, Value):
        update = with_an_axis(builder, update)
        for size, limit in zip(selection.shape, update.shape, strict=True):
            demand_at_most(builder, size, limit, "an index is no larger than what it scatters")
        update = builder.view(update, selection.shape, indexing.axes(selection.shape))
    return _update(context, base, selection, update, reduce, include_self)


def _slice_update(wraps: bool = False) -> Lowering:
    def lower(
        context: Context,
        base: Value,
        dim: int,
        index: Value,
        update: Argument,
        reduce: str | None = None,
        include_self: bool = True,
    ) -> Value:
        base = with_an_axis(context.builder, base)
        selection = slices(context.builder, base, dim, index, wraps)
        return _update(context, base, selection, update, reduce, include_self)

    return lower


def _index_add(
    context: Context, base: Value, dim: int, index: Value, update: Value, *, alpha: Number
) -> Value:
    base = with_an_axis(context.builder, base)
    selection = slices(context.builder, base, dim, index, wraps=False)
    scaled = operand(context, update) * operand(context, alpha)
    return _update(context, base, selection, scaled.value, "add")


def _index_put(
    context: Context, base: Value, indices: Sequence[Value | None], update: Value, accumulate: bool
) -> Value:
    builder = context.builder
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    if len(given) == 1 and given[0][1].dtype in _MASKS:
        return _masked_put(context, base, *given[0], update, accumulate)
    selection = _advanced(builder, base, indices)
    update = builder.reshape(update, update.shape[max(update.rank - len(selection.shape), 0) :])
    return _update(context, base, selection, update, "add" if accumulate else None)


def _masked_put(
    context: Context, base: Value, axis: int, mask: Value, update: Value, accumulate: bool
) -> Value:
    """A choice between each element and the update that it would get."""
    builder, trailing = context.builder, base.rank - axis - mask.rank
    mask, split = builder.cast(mask, DType.bool), max(update.rank - trailing - 1, 0)
    update = builder.cast(update, base.dtype)
    if update.rank > trailing and update.shape[split] != 1:
        update = _dealt(Term(builder, mask), update, split)
    elif update.rank > trailing:
        spread = (*update.shape[:split], *(1,) * mask.rank, *update.shape[split + 1 :])
        update = builder.reshape(update, spread)
    update = builder.reshape(update, update.shape[max(update.rank - base.rank, 0) :])
    if accumulate:
        update = finish(context, operand(context, base) + operand(context, update))
    chosen = builder.reshape(mask, (*mask.shape, *(1,) * trailing))
    return builder.pointwise("where", chosen, update, base)


def _dealt(mask: Term, update: Value, axis: int) -> Value:
    """Replaces an axis of `update` by those of `mask`, whose true elements take its slices."""
    builder, count = mask.builder, update.shape[axis]
    chosen = mask.reshape((mask.value.type.numel,))
    ones = chosen.cast(DType.int64)
    total = ones.reduce("add", [0])
    # A dynamic size of 1 broadcasts.
    fits = total.equals(count) | total.lift(count).equals(1)
    check(fits, "a mask selects another number of elements than are assigned to them")
    ranks = Term(builder, builder.apply(Scan(COMBINERS["add"], 0), ones.value))
    padded = builder.pad(update, axis, 1, 0, 0)
    at = where(chosen, ranks, 0).clamp(high=count).value
    picked = slices(builder, padded, axis, at, wraps=False).read(builder, padded)
    return builder.reshape(picked, replaced(update.shape, axis, *mask.shape))


TABLE = table(
    {
        "embedding": _embedding,
        "index_select": _index_select,
        "gather": _gather,
        "take": _take,
        "index.Tensor _unsafe_index.Tensor": _index,
        "index_put _unsafe_index_put": _index_put,
        "scatter.src scatter.value scatter.reduce scatter.value_reduce"
        " scatter_reduce.two": _scatter,
        "scatter_add": partial(_scatter, reduce="add"),
        "index_copy index_reduce": _slice_update(),
        "index_fill.int_Scalar index_fill.int_Tensor": _slice_update(wraps=True),
        "index_add": _index_add,
    }
)
