"""Arithmetic on Values with Python's operators, so that a lowering reads as its formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ingot.ir import sizes
from ingot.ir.builder import Builder
from ingot.ir.dtypes import HALVES, DType
from ingot.ir.functions import Scalar
from ingot.ir.graph import Value
from ingot.ir.primitives import Full
from ingot.ir.sizes import Expr, Shape

Operand: TypeAlias = "Term | Scalar | Expr"

_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and", "ne": "xor"}


def compute_dtype(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return DType.float32 if dtype in HALVES else dtype


def function_for(name: str, dtype: DType) -> str:
    """Returns the IR function that implements `name` for `dtype`. Bool has only logical ones."""
    return _ON_BOOL.get(name, name) if dtype is DType.bool else name


@dataclass(frozen=True, eq=False)
class Term:
    """A Value with the Builder that its operations are added to. Numbers take the Term's dtype."""

    builder: Builder
    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def literal(self) -> Scalar | None:
        """The Term's value, if it is a literal of rank 0."""
        op = self.value.op
        return op.value if isinstance(op, Full) and not self.shape else None

    def lift(self, operand: Operand) -> Term:
        if isinstance(operand, Term):
            return operand
        if isinstance(operand, Expr):
            return Term(self.builder, self.builder.iota((), operand, self.dtype))
        return Term(self.builder, self.builder.full((), operand, self.dtype))

    def cast(self, dtype: DType) -> Term:
        return Term(self.builder, self.builder.cast(self.value, dtype))

    def reshape(self, shape: Shape) -> Term:
        return Term(self.builder, self.builder.reshape(self.value, shape))

    def map(self, name: str, *others: Operand) -> Term:
        """Applies a function of `ir.functions`, with this Term as its first operand."""
        values = (self.lift(operand).value for operand in (self, *others))
        return Term(self.builder, self.builder.pointwise(function_for(name, self.dtype), *values))

    def reduce(self, combiner: str, axes: Sequence[int], keep_axes: bool = True) -> Term:
        combiner = function_for(combiner, self.dtype)
        return Term(self.builder, self.builder.reduce(combiner, self.value, axes, keep_axes))

    def mean(self, axes: Sequence[int], keep_axes: bool = True) -> Term:
        count = sizes.product(self.shape[axis] for axis in axes)
        return self.reduce("add", axes, keep_axes) / count

    def clamp(self, low: Operand | None = None, high: Operand | None = None) -> Term:
        raised = self if low is None else self.map("max", low)
        return raised if high is None else raised.map("min", high)

    def rsqrt(self) -> Term:
        return 1 / self.map("sqrt")

    def equals(self, other: Operand) -> Term:
        return ~self.differs(other) if self.dtype is DType.bool else self.map("eq", other)

    def differs(self, other: Operand) -> Term:
        return self.map("ne", other)

    def is_nan(self) -> Term:
        return self.differs(self)

    def _scaled(self, name: str, factor: Term) -> Term:
        """Multiplies or divides, unless the factor is 1, as `alpha` and the like usually are."""
        return self if factor.literal == 1 else self.map(name, factor)

    def __add__(self, other: Operand) -> Term:
        return self.map("add", other)

    def __sub__(self, other: Operand) -> Term:
        return self.map("sub", other)

    def __rsub__(self, other: Operand) -> Term:
        return self.lift(other) - self

    def __mul__(self, other: Operand) -> Term:
        return self._scaled("mul", self.lift(other))

    def __truediv__(self, other: Operand) -> Term:
        return self._scaled("div", self.lift(other))

    def __rtruediv__(self, other: Operand) -> Term:
        return self.lift(other) / self

    def __neg__(self) -> Term:
        return self.map("neg")

    def __abs__(self) -> Term:
        return self.map("abs")

    def __lt__(self, other: Operand) -> Term:
        return ~self & other if self.dtype is DType.bool else self.map("lt", other)

    def __le__(self, other: Operand) -> Term:
        return ~self | other if self.dtype is DType.bool else self.map("le", other)

    def __gt__(self, other: Operand) -> Term:
        return self.lift(other) < self

    def __ge__(self, other: Operand) -> Term:
        return self.lift(other) <= self

    def __and__(self, other: Operand) -> Term:
        return self.map("and", other)

    def __or__(self, other: Operand) -> Term:
        return self.map("or", other)

    def __invert__(self) -> Term:
        return self.map("not")

    __radd__ = __add__
    __rmul__ = __mul__


def where(condition: Term, chosen: Operand, otherwise: Operand) -> Term:
    """Selects elementwise. At least one alternative must be a Term, which gives the dtype."""
    typed = chosen if isinstance(chosen, Term) else otherwise
    assert isinstance(typed, Term)
    values = (typed.lift(operand).value for operand in (condition, chosen, otherwise))
    return Term(condition.builder, condition.builder.pointwise("where", *values))
