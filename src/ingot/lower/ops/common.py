"""Helpers that all lowerings share: tables, operands, results, axes and checks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.primitives import Check
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, Number
from ingot.lower.ops.terms import Term, compute_dtype

Argument: TypeAlias = Value | Number
_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


def by_full_name(rows: Mapping[str, _Item]) -> dict[str, _Item]:
    """Expands a Table to one key for each overload, such as `aten.relu.default`."""
    return merge({full_name(name): rows[names]} for names in rows for name in names.split())


def merge(tables: Iterable[Mapping[_Key, _Item]]) -> dict[_Key, _Item]:
    merged: dict[_Key, _Item] = {}
    for rows in tables:
        for operator, item in rows.items():
            assert operator not in merged, f"{operator} is registered twice"
            merged[operator] = item
    return merged


def full_name(name: str) -> str:
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return f"{namespace or 'aten'}.{packet}.{overload or 'default'}"


def operand(context: Context, argument: Argument, dtype: DType | None = None) -> Term:
    """Rounds an argument to `dtype`, by default the result's, and widens it for arithmetic."""
    dtype = dtype or context.result.dtype
    if isinstance(argument, bool | int | float):
        rounded = Term(context.builder, context.tensor(argument, dtype)).literal
        assert rounded is not None
        return Term(context.builder, context.tensor(rounded, compute_dtype(dtype)))
    return Term(context.builder, context.tensor(argument, dtype)).cast(compute_dtype(dtype))


def unrounded(context: Context, argument: Argument) -> Term:
    """Like `operand`, but a wider argument is not first rounded to a 16-bit result's dtype."""
    return operand(context, argument, compute_dtype(context.result.dtype))


def rounded(context: Context, *terms: Term) -> tuple[Value, ...]:
    """Casts several Terms to the dtypes of the operator's first results."""
    pairs = zip(terms, context.results, strict=False)
    return tuple(term.cast(result.dtype).value for term, result in pairs if result)


def finish(context: Context, term: Term) -> Value:
    """Casts a Term to the dtype of the operator's result."""
    return term.cast(context.result.dtype).value


def axis_of(dim: int, rank: int) -> int:
    """Makes a `dim` non-negative. A tensor of rank 0 accepts 0 and -1, as if it had rank 1."""
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Returns the sorted axes that a reduction's `dim` names. None or an empty list means all."""
    listed = (dims,) if isinstance(dims, int) else dims
    return tuple(sorted({dim % rank for dim in listed or range(rank)})) if rank else ()


def per_axis(values: Sequence[_Item], count: int) -> tuple[_Item, ...]:
    """Expands a stride, padding or the like, where a single value applies to all axes."""
    return tuple(values) * count if len(values) == 1 else tuple(values)


def replaced(items: Sequence[_Item], axis: int, *new: _Item) -> tuple[_Item, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def along_axis(builder: Builder, vector: Value, axis: int, shape: Shape) -> Value:
    """Lays a vector along one axis of `shape`, and broadcasts it along the others."""
    vector = builder.broadcast(vector, (shape[axis],))
    return builder.view(vector, shape, (indexing.axes(shape)[axis],))


def arange(builder: Builder, length: Size, dtype: DType) -> Term:
    """Returns the vector 0, 1, 2 and so on."""
    return Term(builder, builder.iota((length,), indexing.axes((length,))[0], dtype))


def demand_at_most(builder: Builder, left: Size, right: Size, purpose: str) -> None:
    builder.demand(right - left, f"{left} <= {right} ({purpose})")


def check(claim: Term, message: str) -> None:
    """Fails a run in which any element of `claim` is false."""
    if 0 not in claim.shape:
        claim.builder.emit(Check(message), claim.value)
