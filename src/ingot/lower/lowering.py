"""The contract between the importer and a lowering, which maps one ATen operator to primitives.

A lowering is called as `lowering(context, *arguments, **keywords)` with every argument of the
operator's schema, defaults filled in. Only those after the schema's `*` come by keyword.

| In the schema             | The lowering gets                                                  |
| ------------------------- | ------------------------------------------------------------------ |
| Tensor                    | a `Value`; or a `Number`, as in `add.Tensor(x, 2)`                 |
| Scalar                    | a `Number`                                                         |
| SymInt                    | a `Size`                                                           |
| int, float, bool, str     | itself; an axis may be negative                                    |
| ScalarType                | a `DType`                                                          |
| a list                    | a tuple; a bare `3` for `int[2]` is `(3, 3)`, but `[3]` is `(3,)`  |
| Device, Layout and others | PyTorch's own object; tensors are always dense and on the CPU      |

It returns what the schema returns, with Values for tensors and a sequence for several. In place of
a result that it does not compute, it may put None, or a `DeclinedError` that says why: if the model
uses that result, the lowering has declined. The importer checks each dtype and shape against
PyTorch's, and adopts PyTorch's expressions for the sizes.

Operators are functional, and PyTorch has already checked their arguments' ranks and static sizes.
No lowering is called if all results are empty tensors. Nodes that end up unused are dropped.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ingot import torch_compat
from ingot.ir.builder import Builder
from ingot.ir.dtypes import DType
from ingot.ir.functions import Scalar
from ingot.ir.graph import TensorType, Value
from ingot.ir.sizes import Expr, Shape, Size
from ingot.lower.complex_values import Complex

OpOverload: TypeAlias = torch_compat.OpOverload


@dataclass(frozen=True)
class RuntimeNumber:
    """A Python number that depends on dynamic sizes or on data, and is not a `Size`.

    It promotes as a Python number does. `value` has rank 0, and is bool, int64 or float64.
    """

    value: Value


Number: TypeAlias = Scalar | Expr | RuntimeNumber


@dataclass(frozen=True)
class EagerLayout:
    """Where eager PyTorch keeps the elements of `value` in their storage, counted in elements."""

    value: Value
    strides: Shape
    offset: Size


@dataclass(frozen=True)
class Context:
    builder: Builder
    operator: OpOverload
    results: tuple[TensorType | None, ...]
    """The result types that PyTorch inferred, with lists flattened.

    A non-tensor has None. So has a tensor whose size comes from data: the lowering measures that.
    """
    layout: Callable[[int], EagerLayout]
    """The layout of the tensor argument at a position."""
    base: Callable[[int], EagerLayout]
    """The layout of the tensor that owns the storage of the argument at a position."""
    random_bits: Callable[[Shape], Value]
    """Fresh random uint64s, which differ in each call of the model."""
    unused: Collection[int] = ()
    """The positions of the results that nothing reads, and that therefore need no checks."""

    @property
    def result(self) -> TensorType:
        """The type of the first result."""
        if (first := self.results[0]) is None:
            raise DeclinedError("the size of its result depends on the data; use a fixed one")
        return first

    def tensor(self, operand: Value | Number, dtype: DType) -> Value:
        return to_value(self.builder, operand, dtype)


def to_value(builder: Builder, operand: Value | Number, dtype: DType) -> Value:
    """Casts a tensor to `dtype`, or makes a tensor of rank 0 from a number."""
    if isinstance(operand, RuntimeNumber):
        operand = operand.value
    if isinstance(operand, Value):
        return builder.cast(operand, dtype)
    if isinstance(operand, Expr):
        return builder.iota((), operand, dtype)
    return builder.full((), operand, dtype)


@dataclass(frozen=True)
class SizeOrRuntime:
    """Chooses between two lowerings, by whether any `SymInt` argument is a `RuntimeNumber`."""

    for_sizes: "Lowering"
    for_runtime: "Lowering"

    def __call__(self, context: Context, *arguments: object) -> "Lowered":
        at_runtime = any(isinstance(argument, RuntimeNumber) for argument in arguments)
        return (self.for_runtime if at_runtime else self.for_sizes)(context, *arguments)


class DeclinedError(Exception):
    """The lowering leaves this call to a decomposition. If there is none, users see the text."""


class RefusedError(Exception):
    """This call cannot be compiled. The text tells users why, and what to do instead."""


Lowered: TypeAlias = Value | Complex | Number | Sequence["Lowered"] | DeclinedError | None
Lowering: TypeAlias = Callable[..., Lowered]
Table: TypeAlias = Mapping[str, Lowering]
"""A module's lowerings. Each key lists operators, as in "relu add.Tensor prims::add"."""
