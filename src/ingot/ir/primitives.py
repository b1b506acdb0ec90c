"""The primitives that generated loops compute. Each class has its type rule and its evaluator."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from ingot.ir import indexing, sizes
from ingot.ir.dtypes import INTEGERS, Array, DType, convert, item_size, storage
from ingot.ir.functions import FUNCTIONS, Combiner, Function, Scalar
from ingot.ir.graph import InvalidIRError, Op, TensorType, Weight, require
from ingot.ir.indexing import Index
from ingot.ir.sizes import Shape, Size, Symbol

Known: TypeAlias = Mapping[Symbol, int]
"""The values of the dynamic sizes, and of the counters of the loops around a node."""
Types: TypeAlias = Sequence[TensorType]
Picks: TypeAlias = tuple[Size | None, ...]
"""An index in which each None takes its value from the next tensor of indices."""


class Primitive(Op):
    """An operation with one result."""

    @abstractmethod
    def result_type(self, *operands: TensorType) -> TensorType: ...

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (self.result_type(*operands),)


def concrete(shape: Shape, known: Known) -> tuple[int, ...]:
    return tuple(sizes.evaluate(size, known.__getitem__) for size in shape)


def _grid(formula: Size, shape: Shape, known: Known) -> Array:
    """The value of `formula` at every element of `shape`."""
    extents = concrete(shape, known)
    counters = dict(zip(indexing.axes(shape), np.indices(extents, sparse=True), strict=True))
    values = sizes.evaluate(formula, lambda s: counters[s] if s in counters else known[s])
    return np.broadcast_to(values, extents)


@dataclass(frozen=True)
class Constant(Primitive):
    weight: Weight

    def result_type(self, *operands: TensorType) -> TensorType:
        return self.weight.type

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        return self.weight.array


@dataclass(frozen=True)
class Full(Primitive):
    """One number everywhere. Unlike a weight, it is part of the code."""

    type: TensorType
    value: Scalar = field(compare=False)
    value_text: str = field(init=False, repr=False)
    """Compared in place of the value, which tells 0.0 from -0.0 and makes NaN equal itself."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_text", repr(self.value))

    def result_type(self, *operands: TensorType) -> TensorType:
        return self.type

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        exact = DType.float32 if self.type.dtype is DType.bfloat16 else self.type.dtype
        element = convert(np.array(self.value, storage(exact)), exact, self.type.dtype)
        return np.broadcast_to(element, concrete(self.type.shape, known))


@dataclass(frozen=True)
class Iota(Primitive):
    """Each element is a formula of its index and of the dynamic sizes."""

    type: TensorType
    formula: Size

    def result_type(self, *operands: TensorType) -> TensorType:
        require(self.type.dtype in INTEGERS, "an iota holds integers")
        return self.type

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        return _grid(self.formula, self.type.shape, known)


class Elementwise(Primitive):
    """Each element of the result depends on the operands' elements at the same index."""


@dataclass(frozen=True)
class Pointwise(Elementwise):
    function: Function

    def result_type(self, *operands: TensorType) -> TensorType:
        function, last = self.function, operands[-1]
        expected = [last] * function.arity
        if function.conditional:
            expected[0] = TensorType(DType.bool, last.shape)
        if list(operands) != expected or function.template(last.dtype) is None:
            raise InvalidIRError(f"{function.name} does not take {', '.join(map(str, operands))}")
        return TensorType(DType.bool, last.shape) if function.predicate else last

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array | None:
        if self.function.divides and types[1].dtype in INTEGERS and not arrays[1].all():
            raise ZeroDivisionError("integer division by zero")
        return self.function.evaluate(*arrays) if self.function.evaluate else None


COPY = Pointwise(FUNCTIONS["copy"])


@dataclass(frozen=True)
class Cast(Elementwise):
    dtype: DType

    def result_type(self, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, operands[0].shape)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        return convert(arrays[0], types[0].dtype, self.dtype)


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """The same bits as another dtype of the same width."""

    dtype: DType

    def result_type(self, *operands: TensorType) -> TensorType:
        pair = (operands[0].dtype, self.dtype)
        require(DType.bool not in pair and len(set(map(item_size, pair))) == 1, "widths differ")
        return TensorType(self.dtype, operands[0].shape)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        return arrays[0].view(storage(self.dtype))


@dataclass(frozen=True)
class Check(Elementwise):
    """Fails the run unless all of its operand is true, and gives that operand back."""

    message: str

    @property
    def has_effect(self) -> bool:
        return True

    def result_type(self, *operands: TensorType) -> TensorType:
        require(operands[0].dtype is DType.bool, "a check takes bool")
        return operands[0]

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        if not arrays[0].all():
            raise ValueError(self.message)
        return arrays[0]


@dataclass(frozen=True)
class View(Primitive):
    """Reshapes, permutes, slices, broadcasts or slides a window. `index` stays in bounds."""

    shape: Shape
    index: Index

    def result_type(self, *operands: TensorType) -> TensorType:
        require(len(self.index) == len(operands[0].shape), "a view indexes every axis")
        return TensorType(operands[0].dtype, self.shape)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        (source,), shape = arrays, concrete(self.shape, known)
        if 0 in shape:
            return np.empty(shape, source.dtype)
        # Most views have strides, and then a large weight need not be copied.
        strided = indexing.as_strides(indexing.address(self.index, source.strides), self.shape)
        if strided is None or not source.ndim:
            picked = source[tuple(_grid(part, self.shape, known) for part in self.index)]
            return np.broadcast_to(picked, shape)
        first = concrete(indexing.compose(self.index, self.shape, (0,) * len(shape)), known)
        corner = source[tuple(slice(at, None) for at in first)]
        strides = concrete(strided[1], known)
        return np.lib.stride_tricks.as_strided(corner, shape, strides, writeable=False)


@dataclass(frozen=True)
class Insert(Primitive):
    """The inverse of a view: a tensor of `shape` that has the operand's elements at `index`.

    Only the result of a Kernel is one. That leaves the other elements of its buffer as they are.
    """

    shape: Shape
    index: Index

    def result_type(self, *operands: TensorType) -> TensorType:
        require(len(self.index) == len(self.shape), "an insertion indexes every axis")
        return TensorType(operands[0].dtype, self.shape)


@dataclass(frozen=True)
class Concat(Primitive):
    """Joins tensors along an axis. Padding is a concatenation with `Full` pieces."""

    axis: int

    def result_type(self, *operands: TensorType) -> TensorType:
        def with_length(operand: TensorType, length: Size) -> TensorType:
            shape = (*operand.shape[: self.axis], length, *operand.shape[self.axis + 1 :])
            return TensorType(operand.dtype, shape)

        length = sizes.total(operand.shape[self.axis] for operand in operands)
        results = {with_length(operand, length) for operand in operands}
        require(len(results) == 1, "the pieces of a concatenation differ off its axis")
        return results.pop()

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True)
class Indexed(Primitive):
    """Addresses its first operand by tensors of indices, its last operands, which are checked."""

    picks: Picks
    wraps: bool
    """Whether a negative index counts from the end; if not, it is an error."""

    def _check(self, source: TensorType, indices: Types, shape: Shape) -> None:
        require(len(self.picks) == len(source.shape), "every axis needs an index")
        require(self.picks.count(None) == len(indices), "each picked axis needs a tensor")
        fit = all(index.shape == shape and index.dtype in INTEGERS for index in indices)
        require(fit, "indices are integers, all of one shape")

    def _positions(
        self, source: Array, indices: Sequence[Array], shape: Shape, known: Known
    ) -> tuple[Array, ...]:
        remaining, positions = iter(indices), []
        for pick, size in zip(self.picks, source.shape, strict=True):
            at = next(remaining).astype(np.int64) if pick is None else _grid(pick, shape, known)
            if ((at >= size) | (at < (-size if self.wraps else 0))).any():
                raise IndexError(f"an index is out of bounds for an axis of size {size}")
            positions.append(at)
        return tuple(positions)


@dataclass(frozen=True)
class Gather(Indexed):
    """Takes a source and indices. The result has the shape of the indices."""

    def result_type(self, *operands: TensorType) -> TensorType:
        source, *indices = operands
        self._check(source, indices, indices[0].shape)
        return TensorType(source.dtype, indices[0].shape)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        source, *indices = arrays
        return source[self._positions(source, indices, types[1].shape, known)]


@dataclass(frozen=True)
class Scatter(Indexed):
    """Takes a base, updates, and indices of the updates' shape. Updates land in row-major order."""

    combiner: Combiner | None = None
    """Combines an update with the element that is there. Without one, the update replaces it."""

    def result_type(self, *operands: TensorType) -> TensorType:
        base, updates, *indices = operands
        self._check(base, indices, updates.shape)
        require(base.dtype is updates.dtype, "updates have the dtype of their base")
        if self.combiner:
            Pointwise(self.combiner.function).result_type(base, base)
        return base

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        base, updates, *indices = arrays
        result = base.copy()
        positions = self._positions(base, indices, types[1].shape, known)
        if self.combiner:
            self.combiner.ufunc.at(result, positions, updates)
        else:
            result[positions] = updates
        return result


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combines the elements along `axes`, in any order, and drops those axes."""

    combiner: Combiner
    axes: tuple[int, ...]
    accumulates: bool = False
    """Whether it is stored by loops over its operand, which combine each element into memory.

    So it can share those with reductions along the rows. An axis before `axes` divides the work.
    """

    def result_type(self, *operands: TensorType) -> TensorType:
        (source,) = operands
        Pointwise(self.combiner.function).result_type(source, source)
        require(set(self.axes) <= set(range(len(source.shape))), "a reduced axis does not exist")
        kept = (size for axis, size in enumerate(source.shape) if axis not in self.axes)
        return TensorType(source.dtype, tuple(kept))

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        (source,) = arrays
        identity = np.array(self.combiner.identity(types[0].dtype)).astype(source.dtype)[()]
        wide = np.float64 if source.dtype.kind == "f" else source.dtype
        return np.asarray(self.combiner.ufunc.reduce(source, self.axes, wide, initial=identity))


@dataclass(frozen=True)
class Scan(Primitive):
    """An inclusive prefix scan along `axis`."""

    combiner: Combiner
    axis: int
    accumulator: DType | None = None
    """The dtype of the running value, if that is wider than the elements."""

    def result_type(self, *operands: TensorType) -> TensorType:
        (source,) = operands
        require(0 <= self.axis < len(source.shape), "the scanned axis does not exist")
        return Pointwise(self.combiner.function).result_type(source, source)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        running = storage(self.accumulator or types[0].dtype)
        return self.combiner.ufunc.accumulate(arrays[0], self.axis, running)


@dataclass(frozen=True)
class Ranking(Primitive):
    """The positions that some ranks have among int64 keys along `axis`. Ties keep their order."""

    axis: int

    @property
    @abstractmethod
    def ranks(self) -> tuple[Size, Size]:
        """The first rank, from 0, and how many there are."""

    def result_type(self, *operands: TensorType) -> TensorType:
        (keys,) = operands
        require(keys.dtype is DType.int64, "keys are int64")
        shape = (*keys.shape[: self.axis], self.ranks[1], *keys.shape[self.axis + 1 :])
        return TensorType(DType.int64, shape)

    def evaluate(self, types: Types, arrays: Sequence[Array], known: Known) -> Array:
        first, count = concrete(self.ranks, known)
        kept = first + np.arange(count)
        return np.argsort(arrays[0], self.axis, kind="stable").take(kept, self.axis)


@dataclass(frozen=True)
class Argsort(Ranking):
    keep: Size

    @property
    def ranks(self) -> tuple[Size, Size]:
        return 0, self.keep


@dataclass(frozen=True)
class Argselect(Ranking):
    rank: Size

    @property
    def ranks(self) -> tuple[Size, Size]:
        return self.rank, 1


Sequential = Scan | Scatter | Ranking
"""The primitives that cannot compute one element of their result alone."""
