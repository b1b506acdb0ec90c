"""Converts PyTorch's symbolic sizes, which are sympy expressions, to the IR's own algebra."""

import functools
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import torch

from ingot import torch_compat
from ingot.ir import sizes
from ingot.ir.graph import TensorType
from ingot.ir.program import Condition
from ingot.ir.sizes import Shape, Size, Symbol
from ingot.lower.complex_values import ComplexType
from ingot.lower.lowering import RefusedError
from ingot.lower.tensors import dtype_of

_EXACT_DENOMINATOR = 2**12
"""A float whose denominator is at most this multiplies any size without rounding."""

_MARGINS: dict[str, Callable[[Size], Size]] = {
    "==": lambda excess: sizes.minimum(excess, -excess),
    "!=": lambda excess: sizes.maximum(excess, -excess) - 1,
    ">=": lambda excess: excess,
    ">": lambda excess: excess - 1,
    "<=": lambda excess: -excess,
    "<": lambda excess: -excess - 1,
}
"""For each comparison, maps `left - right` to a size that is negative where it is false."""


class NotASizeError(RefusedError):
    """An expression depends on data, or uses arithmetic that the size algebra lacks."""


class SizeTable:
    """Maps the symbols and expressions of one trace to sizes. Each is converted once."""

    def __init__(self) -> None:
        self._known: dict[Any, Size] = {}

    def define(self, symbol: Any, size: Size) -> None:
        self._known[symbol] = size

    def copy(self) -> "SizeTable":
        made = SizeTable()
        made._known.update(self._known)
        return made

    @property
    def argument_symbols(self) -> list[Symbol]:
        """The sizes of the entry point that it uses, except as bounds."""
        used = {x: None for size in self._known.values() for x in sizes.symbols(size)}
        return sorted((x for x in used if x.bound is None and x.extent is None), key=str)

    def substitute(self, values: Mapping[Symbol, Size]) -> None:
        self._known = {k: sizes.substitute(x, values) for k, x in self._known.items()}

    def knows(self, symbol: Any) -> bool:
        return symbol in self._known

    def size(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self.convert(torch_compat.expression(size))

    def shape(self, shape: tuple[int, ...]) -> Shape:
        return tuple(map(self.size, shape))

    def type(self, tensor: torch.Tensor) -> TensorType:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise RefusedError("only dense tensors are supported; use to_dense() or padding")
        kind = ComplexType if tensor.is_complex() else TensorType
        return kind(dtype_of(tensor.dtype.to_real()), self.shape(tensor.shape))

    def convert(self, expression: Any) -> Size:
        if expression not in self._known:
            self._known[expression] = self._convert(expression)
        return self._known[expression]

    def condition(self, claim: Any) -> Condition:
        """Converts a boolean expression to a margin: a size that is negative where it is false."""
        match type(claim).__name__:
            case "BooleanTrue" | "BooleanFalse":
                return Condition(0 if claim else -1, str(claim))
            case "Not":
                inner = self.condition(claim.args[0])
                return Condition(-inner.margin - 1, f"not ({inner.text})")
            case "And" | "Or" as name:
                parts = sorted(map(self.condition, claim.args), key=lambda part: part.text)
                combine = sizes.minimum if name == "And" else sizes.maximum
                margin = functools.reduce(combine, (part.margin for part in parts))
                return Condition(margin, f" {name.lower()} ".join(f"({p.text})" for p in parts))
        if not claim.is_Relational:
            raise _not_a_size(claim)
        (left, left_divisor), (right, right_divisor) = map(self._ratio, claim.args)
        left, right = left * right_divisor, right * left_divisor
        return Condition(_MARGINS[claim.rel_op](left - right), f"{left} {claim.rel_op} {right}")

    def _convert(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            raise NotASizeError(
                "a size depends on the values in a tensor; "
                "keep sizes fixed and mask instead, as with torch.where"
            )
        operands = map(self.convert, expression.args)
        match type(expression).__name__:
            case "Add":
                return sizes.total(operands)
            case "Mul":
                return sizes.product(operands)
            case "Max":
                return functools.reduce(sizes.maximum, operands)
            case "Min":
                return functools.reduce(sizes.minimum, operands)
            case "Identity":
                return next(operands)
            case "Abs":
                size = next(operands)
                return sizes.maximum(size, -size)
            case "Pow" | "PowByNatural" if expression.args[1].is_Integer and expression.args[1] > 0:
                return sizes.product([next(operands)] * int(expression.args[1]))
            case "FloorDiv" | "CleanDiv":
                return next(operands) // self._divisor(expression.args[1])
            case "Mod" | "PythonMod":
                return next(operands) % self._divisor(expression.args[1])
            case "FloorToInt" | "floor":
                return self._floor(expression.args[0], 1)
            case "CeilToInt" | "ceiling":
                return -self._floor(expression.args[0], -1)
            case "TruncToInt":
                down, up = self._floor(expression.args[0], 1), -self._floor(expression.args[0], -1)
                if sizes.at_most(0, down):
                    return down
                return sizes.maximum(down, 0) + sizes.minimum(up, 0)
        raise _not_a_size(expression)

    def _divisor(self, expression: Any) -> Size:
        divisor = self.convert(expression)
        if divisor == 0 or (not isinstance(divisor, int) and sizes.at_most(divisor, 0)):
            raise _not_a_size(expression)
        return divisor

    def _floor(self, real: Any, sign: int) -> Size:
        """Converts `floor(sign * real)`."""
        try:
            numerator, denominator = self._ratio(real)
        except NotASizeError:
            factor, rest = real.as_coeff_Mul()
            if not factor.is_Float:
                raise
            numerator, denominator = self._ratio(rest)
            if denominator != 1:
                raise
            return sizes.scaled(numerator, sign * float(factor))
        return sign * numerator // denominator

    def _ratio(self, real: Any) -> tuple[Size, Size]:
        """Converts to a numerator and a positive denominator, if floats would behave the same."""
        if real.is_Float or real.is_Rational:
            exact = Fraction(float(real)) if real.is_Float else Fraction(real.p, real.q)
            if exact.denominator > _EXACT_DENOMINATOR:
                raise _not_a_size(real)
            return exact.numerator, exact.denominator
        name = type(real).__name__
        if name == "ToFloat":
            return self._ratio(real.args[0])
        if name not in ("Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return self.convert(real), 1
        (top, bottom), *others = map(self._ratio, real.args)
        for next_top, next_bottom in others:
            if not all(isinstance(x, int) and x.bit_count() == 1 for x in (bottom, next_bottom)):
                raise _not_a_size(real)  # An operand has been rounded already.
            if name == "Add":
                top, bottom = top * next_bottom + next_top * bottom, bottom * next_bottom
            elif name == "Mul":
                top, bottom = top * next_top, bottom * next_bottom
            elif sizes.at_most(0, next_top):
                top, bottom = top * next_bottom, bottom * next_top
            elif sizes.at_most(next_top, -1):
                top, bottom = -top * next_bottom, -bottom * next_top
            else:
                raise _not_a_size(real)
        return top, bottom


def rounds_to_size(rounding: str, real: Any) -> bool:
    """Whether `floor`, `ceil`, `trunc` or `round` of a float from sizes has a formula."""
    if real.is_number:
        return True
    table = SizeTable()
    for symbol in real.free_symbols:
        table.define(symbol, Symbol(str(symbol), 0, sizes.LARGEST_SIZE))
    try:
        table._floor(real, 1)
    except NotASizeError:
        return False
    return rounding != "round"


def _not_a_size(expression: Any) -> NotASizeError:
    return NotASizeError(
        f"a dynamic size is computed as {expression}; "
        "use integer arithmetic for it, or make that axis static"
    )
