"""What all families of lowerings share: their tables, operands, results, axes and checks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from ingot.ir import indexing
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.primitives import Check
from ingot.ir.sizes import Shape, Size
from ingot.lower.lowering import Context, Lowering, Number, Table
from ingot.lower.ops.terms import Term, computing

Argument: TypeAlias = Value | Number
_Item = TypeVar("_Item")


def table(rows: Mapping[str, Lowering]) -> Table:
    """Each key lists operators, such as "relu add.Tensor prims::add". ATen's need no namespace."""
    pairs = ((name, lowering) for names, lowering in rows.items() for name in names.split())
    return _unique((full_name(name), lowering) for name, lowering in pairs)


def merge(tables: Iterable[Table]) -> Table:
    return _unique(row for rows in tables for row in rows.items())


def _unique(rows: Iterable[tuple[str, Lowering]]) -> Table:
    merged: dict[str, Lowering] = {}
    for operator, lowering in rows:
        assert operator not in merged, f"{operator} has two lowerings"
        merged[operator] = lowering
    return merged


def full_name(name: str) -> str:
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return f"{namespace or 'aten'}.{packet}.{overload or 'default'}"


def operand(context: Context, argument: Argument, dtype: DType | None = None) -> Term:
    """The argument rounded to `dtype`, by default the result's, and ready for arithmetic."""
    dtype = dtype or context.result.dtype
    if isinstance(argument, bool | int | float):
        rounded = Term(context.builder, context.tensor(argument, dtype)).literal
        assert rounded is not None
        return Term(context.builder, context.tensor(rounded, computing(dtype)))
    return Term(context.builder, context.tensor(argument, dtype)).cast(computing(dtype))


def unrounded(context: Context, argument: Argument) -> Term:
    """Like `operand`, but a wider argument is not first rounded to a 16-bit result's dtype."""
    return operand(context, argument, computing(context.result.dtype))


def rounded(context: Context, *terms: Term) -> tuple[Value, ...]:
    """The first results, cast to the dtypes that PyTorch gives them."""
    pairs = zip(terms, context.results, strict=False)
    return tuple(term.cast(result.dtype).value for term, result in pairs if result)


def finish(context: Context, term: Term) -> Value:
    return term.cast(context.result.dtype).value


def axis_of(dim: int, rank: int) -> int:
    """A tensor of rank 0 accepts 0 and -1, as if it had rank 1."""
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """The axes that a reduction's `dim` names. Naming none means all."""
    listed = (dims,) if isinstance(dims, int) else dims
    return tuple(sorted({dim % rank for dim in listed or range(rank)})) if rank else ()


def per_axis(values: Sequence[_Item], count: int) -> tuple[_Item, ...]:
    """A stride, padding or the like, of which one may stand for all."""
    return tuple(values) * count if len(values) == 1 else tuple(values)


def replaced(items: Sequence[_Item], axis: int, *new: _Item) -> tuple[_Item, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def along(builder: Builder, vector: Value, axis: int, shape: Shape) -> Value:
    """A tensor of rank 1, laid along one axis of `shape` and repeated along the others."""
    vector = builder.broadcast(vector, (shape[axis],))
    return builder.view(vector, shape, (indexing.axes(shape)[axis],))


def counting(builder: Builder, length: Size, dtype: DType) -> Term:
    """0, 1, 2 and so on."""
    return Term(builder, builder.iota((length,), indexing.axes((length,))[0], dtype))


def demand_at_most(builder: Builder, left: Size, right: Size, purpose: str) -> None:
    builder.demand(right - left, f"{left} <= {right} ({purpose})")


def check(claim: Term, message: str) -> None:
    """Fails a run in which any element of `claim` is false."""
    if 0 not in claim.shape:
        claim.builder.emit(Check(message), claim.value)
