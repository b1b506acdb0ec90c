"""Gathers and scatters: `index`, `gather`, `embedding`, `scatter`, `index_put` and the like."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ingot.ir import indexing
from ingot.ir.builder import Builder, broadcast_shape
from ingot.ir.dtypes import FLOATS, DType
from ingot.ir.functions import COMBINERS
from ingot.ir.graph import Value
from ingot.ir.primitives import Gather, Picks, Scan, Scatter
from ingot.ir.sizes import Shape
from ingot.lower.lowering import Context, DeclinedError, Number, Table
from ingot.lower.ops.common import (
    Argument,
    along_axis,
    axis_of,
    check,
    demand_at_most,
    finish,
    operand,
    replaced,
)
from ingot.lower.ops.indexing.masks import true_indices
from ingot.lower.ops.rule_helpers import aten, in_float32
from ingot.lower.ops.terms import Term, function_for, where
from ingot.lower.policy.registry import Category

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
    """A selection of a tensor's elements. It has the shape that all of `indices` share."""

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
    """Selects whole slices along one axis, as `index_select` does."""
    axis, index = axis_of(dim, source.rank), with_an_axis(builder, index)
    shape = replaced(source.shape, axis, index.shape[0])
    picks: Picks = indexing.axes(shape)
    spread = along_axis(builder, index, axis, shape)
    return IndexedElements(replaced(picks, axis, None), (spread,), wraps)


def take_slices(builder: Builder, source: Value, dim: int, index: Value) -> Value:
    return slices(builder, source, dim, index, wraps=False).read(builder, source)


def elements(builder: Builder, source: Value, dim: int, index: Value) -> IndexedElements:
    """Selects one element for each element of `index`, as `gather` does."""
    axis, index = axis_of(dim, source.rank), with_an_axis(builder, index)
    for size, limit in zip(replaced(index.shape, axis), replaced(source.shape, axis), strict=False):
        demand_at_most(builder, size, limit, "an index is no larger than what it indexes")
    picks: Picks = indexing.axes(index.shape)
    return IndexedElements(replaced(picks, axis, None), (index,))


def _without_masks(
    builder: Builder, source: Value, indices: Sequence[Value | None]
) -> list[Value | None]:
    """Replaces each mask by the indices of its true elements, one tensor for each of its axes."""
    plain: list[Value | None] = []
    for index in indices:
        if not index or index.dtype not in _MASKS:
            plain.append(index)
            continue
        if not index.rank:
            raise DeclinedError("a mask without axes adds one; index x[None] with mask[None]")
        for size, wanted in zip(index.shape, source.shape[len(plain) :], strict=False):
            builder.demand_equal(size, wanted)
        plain += true_indices(builder, index)
    return plain


def _advanced(builder: Builder, source: Value, indices: Sequence[Value | None]) -> IndexedElements:
    """NumPy's advanced indexing: index axes replace adjacent indexed axes, or else go first."""
    given = {axis: x for axis, x in enumerate(_without_masks(builder, source, indices)) if x}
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
    return builder.reshape(take_slices(builder, source, dim, index), context.result.shape)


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
    """Writes into `base`, which has at least one axis, and returns the operator's result."""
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


def _update_slices(
    context: Context,
    base: Value,
    dim: int,
    index: Value,
    update: Argument,
    reduce: str | None = None,
    include_self: bool = True,
    wraps: bool = False,
) -> Value:
    base = with_an_axis(context.builder, base)
    selection = slices(context.builder, base, dim, index, wraps)
    return _update(context, base, selection, update, reduce, include_self)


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
    """Lowers `index_put` with one mask, as a `where` between each element and its update."""
    builder, trailing = context.builder, base.rank - axis - mask.rank
    mask, split = builder.cast(mask, DType.bool), max(update.rank - trailing - 1, 0)
    update = builder.cast(update, base.dtype)
    if update.rank > trailing and update.shape[split] != 1:
        update = _expand_by_mask(Term(builder, mask), update, split)
    elif update.rank > trailing:
        spread = (*update.shape[:split], *(1,) * mask.rank, *update.shape[split + 1 :])
        update = builder.reshape(update, spread)
    update = builder.reshape(update, update.shape[max(update.rank - base.rank, 0) :])
    if accumulate:
        update = finish(context, operand(context, base) + operand(context, update))
    chosen = builder.reshape(mask, (*mask.shape, *(1,) * trailing))
    return builder.pointwise("where", chosen, update, base)


def _expand_by_mask(mask: Term, update: Value, axis: int) -> Value:
    """Replaces an axis of `update` by those of `mask`. The nth true element gets slice n."""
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
    picked = take_slices(builder, padded, axis, at)
    return builder.reshape(picked, replaced(update.shape, axis, *mask.shape))


TABLE: Table = {
    "embedding": _embedding,
    "index_select": _index_select,
    "gather": _gather,
    "take": _take,
    "index.Tensor _unsafe_index.Tensor": _index,
    "index_put _unsafe_index_put": _index_put,
    "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two": _scatter,
    "scatter_add": partial(_scatter, reduce="add"),
    "index_copy index_reduce": _update_slices,
    "index_fill.int_Scalar index_fill.int_Tensor": partial(_update_slices, wraps=True),
    "index_add": _index_add,
}

RULES = Category(
    "indexing",
    curated="""
        _unsafe_index _unsafe_index_put _unsafe_masked_index _unsafe_masked_index_put_accumulate
        diagonal_scatter embedding index_add index_copy index_fill index_select masked_fill
        select_scatter slice_scatter take tril triu
    """,
)


@RULES.rule(aten.select.int)
def select(source: Tensor, dim: int, index: int) -> Tensor:
    """Handles an index that is read from a tensor, which no view can express."""
    position = torch.full((1,), index, dtype=torch.int64)
    picked: Tensor = aten.index.Tensor(source, [None] * (dim % source.ndim) + [position])
    return picked.squeeze(dim)


@RULES.rule(aten.one_hot.default)
def one_hot(classes: Tensor, num_classes: int) -> Tensor:
    if num_classes == -1:
        raise DeclinedError("the number of classes depends on the data; pass num_classes")
    every = torch.arange(num_classes)
    # Looking the classes up makes one that is out of range an error, as it is in eager.
    checked = every.index_select(0, classes.reshape(-1)).reshape(classes.shape)
    return (checked.unsqueeze(-1) == every).long()


@RULES.rule(aten.masked_scatter.default)
def masked_scatter(base: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    base, mask = aten.broadcast_tensors([base, mask])
    chosen = mask.reshape(-1)
    # Unchosen elements read a dummy in front, which exists even if the source is empty.
    padded = torch.cat([source.new_zeros(1), source.reshape(-1)])
    taken = padded.index_select(0, chosen.cumsum(0) * chosen)
    return torch.where(mask, taken.reshape(base.shape), base)


@RULES.rule(aten.put.default)
def put(base: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    written = base.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate)
    return written.reshape(base.shape)


@RULES.rule(aten.embedding_renorm.default)
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Rescales the indexed rows. A repeated index writes the same values again."""
    used = indices.reshape(-1)
    rows = weight[used]
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True).double()
    scales = torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    return weight.index_put([used], rows * scales.to(weight.dtype))


GRADIENTS = Category("backward")


@GRADIENTS.rule(aten.embedding_dense_backward.default)
@in_float32
def embedding_backward(
    gradient: Tensor, indices: Tensor, count: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    index, width = indices.reshape(-1), gradient.shape[-1]
    rows = gradient.reshape(index.shape[0], width)
    if by_frequency:
        uses = index.new_zeros(count).index_add(0, index, torch.ones_like(index))
        rows = rows / uses[index, None]
    if padding_idx >= 0:
        rows = torch.where(index[:, None] == padding_idx, 0, rows)
    return rows.new_zeros(count, width).index_add(0, index, rows)


@GRADIENTS.rule(aten.masked_scatter_backward.default)
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    """Compacts the chosen elements. The others are written to a dummy element in front."""
    chosen, padded = mask.expand_as(gradient).reshape(-1), gradient.new_zeros(math.prod(shape) + 1)
    return padded.index_copy(0, chosen.cumsum(0) * chosen, gradient.reshape(-1))[1:].reshape(shape)
