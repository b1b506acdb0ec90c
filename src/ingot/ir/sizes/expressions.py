"""Sizes as sums of products of atoms, in a normal form, and their arithmetic as polynomials."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, Union

Size: TypeAlias = Union[int, "Expr"]
Shape: TypeAlias = tuple[Size, ...]
Monomial: TypeAlias = tuple["Atom", ...]
Terms: TypeAlias = Mapping[Monomial, int]
Bounds: TypeAlias = tuple[float, float]

LARGEST_SIZE = 2**40
"""The bound of a dynamic size for which the user gave none."""

_TYPICAL_SIZE = 128


class Expr:
    """A size that is not a constant. It is immutable, and made only by this package's functions."""

    key: str
    """Identifies the expression, the ranges of its symbols included."""
    bounds: Bounds
    symbols: frozenset[Symbol]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return str(self)

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is not known at compile time")

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else total((self, other))

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        result: dict[Monomial, int] = {}
        for left, a in terms(self).items():
            for right, b in terms(other).items():
                monomial = tuple(sorted(left + right, key=_key))
                result[monomial] = result.get(monomial, 0) + a * b
        return _from_terms(result)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self


class Atom(Expr):
    operands: tuple[Size, ...] = ()

    def _compose(self, name: str, *operands: Size) -> None:
        self.operands = operands
        self.key = f"{name}({','.join(map(_key, operands))})"
        self.symbols = frozenset().union(*map(symbols, operands))

    def apply(self, *operands: Any) -> Any:
        """This atom's function, on integers or on arrays of them."""
        raise AssertionError("a symbol has no operands")


class Symbol(Atom):
    """A size with its inclusive range.

    It is an argument of the entry point; or the `counter` of a loop, which has an `extent`; or it
    is `measured` from data, and has a `bound`.
    """

    def __init__(
        self,
        name: str,
        low: int = 0,
        high: int = LARGEST_SIZE,
        extent: Size | None = None,
        likely: int | None = None,
        bound: Size | None = None,
    ) -> None:
        self.name, self.low, self.high, self.extent = name, low, high, extent
        self.likely = min(max(likely or _TYPICAL_SIZE, low), high)
        self.key = f"{name}[{low}:{high}]" if extent is None else f"{name}[{_key(extent)}]"
        self.key += f"~{likely}" if likely else ""
        self.bound = bound
        self.key += "" if bound is None else f"<={_key(bound)}"
        self.bounds = (low, high)
        self.symbols = frozenset({self})

    def __str__(self) -> str:
        return self.name


class Quotient(Atom):
    """Floor division by a size that is positive wherever the quotient is evaluated."""

    def __init__(self, numerator: Size, divisor: Size) -> None:
        self._compose("div", numerator, divisor)
        divisors = [max(1, bound) for bound in bounds(divisor)]
        corners = [top // bottom for top in bounds(numerator) for bottom in divisors]
        self.bounds = (min(corners), max(corners))

    def apply(self, *operands: Any) -> Any:
        numerator, divisor = operands
        return 0 if isinstance(divisor, int) and divisor == 0 else numerator // divisor

    def __str__(self) -> str:
        return "(" + " // ".join(map(_grouped, self.operands)) + ")"


class Extreme(Atom):
    def __init__(self, largest: bool, left: Size, right: Size) -> None:
        self.largest = largest
        self._compose("max" if largest else "min", *sorted((left, right), key=_key))
        low, high = map(max if largest else min, bounds(left), bounds(right))
        self.bounds = (low, high)

    def apply(self, *operands: Any) -> Any:
        left, right = operands
        # Without a branch, so that it works on arrays too.
        return left + (right - left) * ((right > left) == self.largest)

    def __str__(self) -> str:
        return f"{'max' if self.largest else 'min'}{self.operands}"


class Scaled(Atom):
    """`floor(size * factor)` in double precision, as interpolation computes its output size."""

    def __init__(self, size: Size, factor: float) -> None:
        self.factor = factor
        self._compose(f"scale{factor!r}", size)
        low, high = sorted(math.floor(bound * factor) for bound in bounds(size))
        self.bounds = (low, high)

    def apply(self, *operands: Any) -> Any:
        (size,) = operands
        if isinstance(size, int):
            return math.floor(size * self.factor)
        return (size * self.factor // 1).astype(size.dtype)

    def __str__(self) -> str:
        return f"floor({_grouped(self.operands[0])} * {self.factor!r})"


class Sum(Expr):
    def __init__(self, parts: Terms) -> None:
        self.terms = dict(sorted(parts.items(), key=lambda term: _order(term[0])))
        self.key = "+".join("*".join([str(c), *map(_key, m)]) for m, c in self.terms.items())
        self.symbols = frozenset(s for m in self.terms for atom in m for s in atom.symbols)

    @cached_property
    def bounds(self) -> Bounds:  # type: ignore[override]
        lowest: float = 0
        highest: float = 0
        for monomial, coefficient in self.terms.items():
            reach: Bounds = (coefficient, coefficient)
            for atom in monomial:
                corners = [a * b for a in reach for b in atom.bounds]
                reach = (min(corners), max(corners))
            lowest, highest = lowest + reach[0], highest + reach[1]
        return lowest, highest

    def __str__(self) -> str:
        return format_sum(self, str)


@lru_cache(maxsize=1 << 12)
def counter(name: str, extent: Size) -> Symbol:
    """A symbol that counts from 0 up to `extent`, which it never reaches."""
    return Symbol(name, 0, max(0, int(bounds(extent)[1]) - 1), extent)


def variable(name: str) -> Symbol:
    """A variable of generated code. By its range it differs from a dynamic size of that name."""
    return Symbol(name, 0, 2**62)


def terms(size: Size) -> Terms:
    if isinstance(size, Sum):
        return size.terms
    if isinstance(size, Atom):
        return {(size,): 1}
    assert isinstance(size, int), f"{size!r} is not a size"
    return {(): size} if size else {}


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom of `size`, those inside other atoms included, inner ones first."""
    for monomial in terms(size):
        for atom in monomial:
            for operand in atom.operands:
                yield from atoms(operand)
            yield atom


def symbols(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Expr) else frozenset()


def bounds(size: Size) -> Bounds:
    """Inclusive bounds that hold for all values of the symbols. They need not be tight."""
    return size.bounds if isinstance(size, Expr) else (size, size)


def complexity(size: Size) -> int:
    return sum(1 for _ in atoms(size))


def total(sizes: Iterable[Size]) -> Size:
    result: dict[Monomial, int] = {}
    for size in sizes:
        for monomial, coefficient in terms(size).items():
            result[monomial] = result.get(monomial, 0) + coefficient
    return _from_terms(result)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def linear_in(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """`(slope, rest)` such that `size == slope * atom + rest`, if neither contains `atom`."""
    split = split_off(size, atom)
    if split is None or any(atom in atoms(part) for part in split):
        return None
    return split


def split_off(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """Like `linear_in`, but `atom` may still occur inside other atoms."""
    slope, rest = divide_terms(size, atom)
    return None if any(atom in monomial for monomial in terms(slope)) else (slope, rest)


def divide_terms(numerator: Size, divisor: Size) -> tuple[Size, Size]:
    """Polynomial division: `(quotient, rest)` with `numerator == quotient * divisor + rest`."""
    lead, lead_coefficient = next(iter(terms(divisor).items()))
    quotient: Size = 0
    while True:
        step = {
            factors: coefficient // lead_coefficient
            for monomial, coefficient in terms(numerator).items()
            if coefficient % lead_coefficient == 0
            and (factors := _without(monomial, lead)) is not None
        }
        if not step:
            return quotient, numerator
        part = _from_terms(step)
        quotient, numerator = quotient + part, numerator - part * divisor


def format_sum(size: Size, format_atom: Callable[[Atom], str]) -> str:
    """The text of a sum, in the syntax that C and Python share."""
    text = ""
    for monomial, coefficient in sorted(terms(size).items(), key=lambda term: term[1] < 0):
        factors = [format_atom(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + " * ".join(factors)
    return text or "0"


def _floor_divide(numerator: Size, divisor: Size) -> Size:
    # `//` simplifies by proofs, which are built on this module.
    from ingot.ir.sizes.operations import floor_divide

    return floor_divide(numerator, divisor)


def _key(size: Size) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    """Graded lexicographic order, highest degree first, so that polynomial division ends."""
    return -len(monomial), [atom.key for atom in monomial]


def _grouped(size: Size) -> str:
    return f"({size})" if isinstance(size, Sum) else str(size)


def _from_terms(parts: Terms) -> Size:
    parts = {monomial: coefficient for monomial, coefficient in parts.items() if coefficient}
    if not any(parts):
        return parts.get((), 0)
    if len(parts) == 1:
        ((monomial, coefficient),) = parts.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return Sum(parts)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)
