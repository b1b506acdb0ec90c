"""The integer algebra of shapes, indices and offsets.

A size is an `int`, or a sum of products of atoms: symbols, quotients, minima, maxima and sizes
scaled by a float. Sums are kept in a normal form, so `==` is cheap and often decides equality.
There is no remainder atom: `x % c` is `x - c * (x // c)`, so an index that is taken apart and put
together again, as by two reshapes, cancels by ordinary addition.
"""

from __future__ import annotations

import math
import operator
import zlib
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
_PROOF_DEPTH = 12
_TRIALS = 8


class Expr:
    """A size that is not a constant. It is immutable, and made only by this module's functions."""

    key: str
    """Identifies the expression, the ranges of its symbols included."""
    bounds: Bounds
    symbols: frozenset[Symbol]

    @cached_property
    def trials(self) -> tuple[float, ...]:
        """Its values for a few fixed choices of the symbols; NaN where it has no meaning."""
        totals: list[float] = [0] * _TRIALS
        for monomial, coefficient in terms(self).items():
            factors = zip([coefficient] * _TRIALS, *(x.trials for x in monomial), strict=True)
            totals = [t + math.prod(row) for t, row in zip(totals, factors, strict=True)]
        return tuple(totals)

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
        """This atom's function, on other operands: sizes, or arrays of integers."""
        raise AssertionError("a symbol has no operands")

    @cached_property
    def trials(self) -> tuple[float, ...]:
        rows = zip(*map(_trials, self.operands), strict=True)
        return tuple(self.apply(*row) if self._is_defined(row) else math.nan for row in rows)

    def _is_defined(self, operands: tuple[float, ...]) -> bool:
        return all(isinstance(operand, int) for operand in operands)


class Symbol(Atom):
    """A dynamic size with its inclusive range. `counter` and `variable` make the other kinds."""

    def __init__(
        self,
        name: str,
        low: int = 0,
        high: int = LARGEST_SIZE,
        extent: Size | None = None,
        likely: int | None = None,
    ) -> None:
        self.name, self.low, self.high, self.extent = name, low, high, extent
        self.likely = min(max(likely or _TYPICAL_SIZE, low), high)
        self.key = f"{name}[{low}:{high}]" if extent is None else f"{name}[{_key(extent)}]"
        self.key += f"~{likely}" if likely else ""
        self.bounds = (low, high)
        self.symbols = frozenset({self})

    @cached_property
    def trials(self) -> tuple[float, ...]:
        """The name decides the choices, so that symbols vary apart and builds reproduce."""
        lasts = [self.high] * _TRIALS if self.extent is None else _trials(self.extent - 1)
        noise = zlib.crc32(self.name.encode())
        steps = (
            0,
            self.high,
            *((0, 1, noise % 97, self.high)[noise >> 2 * n & 3] for n in range(2, _TRIALS)),
        )
        pairs = zip(steps, lasts, strict=True)
        return tuple(
            min(self.low + step, last) if last >= self.low else math.nan for step, last in pairs
        )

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

    def _is_defined(self, operands: tuple[float, ...]) -> bool:
        return super()._is_defined(operands) and operands[1] > 0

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
        if isinstance(left, int | Expr) and isinstance(right, int | Expr):
            return _extreme(self.largest, left, right)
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
        if isinstance(size, int | Expr):
            return scaled(size, self.factor)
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
        return spell(self, str)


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


def minimum(left: Size, right: Size) -> Size:
    return _extreme(False, left, right)


def maximum(left: Size, right: Size) -> Size:
    return _extreme(True, left, right)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high) if not at_most(size, high) else maximum(size, low)


def ceil_divide(numerator: Size, divisor: Size) -> Size:
    return (numerator + divisor - 1) // divisor


def scaled(size: Size, factor: float) -> Size:
    if isinstance(size, int):
        return math.floor(size * factor)
    return size * int(factor) if factor == int(factor) else Scaled(size, factor)


def evaluate(size: Size, value_of: Callable[[Symbol], Any]) -> Any:
    """Computes `size` with other things for its symbols: integers, sizes or integer arrays."""
    result: Any = 0
    for monomial, coefficient in terms(size).items():
        term: Any = coefficient
        for atom in monomial:
            if isinstance(atom, Symbol):
                term = term * value_of(atom)
            else:
                term = term * atom.apply(*(evaluate(part, value_of) for part in atom.operands))
        result = result + term
    return result


def substitute(size: Size, replacements: Mapping[Symbol, Size]) -> Size:
    """Replaces symbols, all at once, and simplifies."""
    if all(replacements.get(symbol, symbol) == symbol for symbol in symbols(size)):
        return size
    result: Size = evaluate(size, lambda symbol: replacements.get(symbol, symbol))
    return result


def typical(size: Size) -> int:
    """A likely value, for heuristics. No result may depend on it."""
    return int(evaluate(size, lambda symbol: symbol.likely))


def linear_in(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """`(slope, rest)` such that `size == slope * atom + rest`, if neither contains `atom`."""
    split = _split(size, atom)
    if split is None or any(atom in atoms(part) for part in split):
        return None
    return split


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` can be proved for all values of the symbols."""
    if bounds(left)[1] <= bounds(right)[0]:
        return True
    return not _refuted(left, right) and _nonnegative(right - left, _PROOF_DEPTH)


def spell(size: Size, spell_atom: Callable[[Atom], str]) -> str:
    """The text of a sum, in the syntax that C and Python share."""
    text = ""
    for monomial, coefficient in sorted(terms(size).items(), key=lambda term: term[1] < 0):
        factors = [spell_atom(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + " * ".join(factors)
    return text or "0"


def _trials(size: Size) -> tuple[float, ...]:
    return size.trials if isinstance(size, Expr) else (size,) * _TRIALS


def _refuted(left: Size, right: Size) -> bool:
    """Whether a trial has `left > right`. A search for a proof would take far longer to fail."""
    return any(map(operator.gt, _trials(left), _trials(right)))


def _key(size: Size) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    """Graded order, highest degree first, which makes polynomial division end."""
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


def _split(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """Like `linear_in`, but blind to the insides of other atoms."""
    slope, rest = _divide_terms(size, atom)
    return None if any(atom in monomial for monomial in terms(slope)) else (slope, rest)


def _divide_terms(numerator: Size, divisor: Size) -> tuple[Size, Size]:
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


@lru_cache(maxsize=1 << 14)
def _floor_divide(numerator: Size, divisor: Size) -> Size:
    if isinstance(divisor, int):
        if isinstance(numerator, int) or divisor == 0:
            return typical(numerator) // divisor
        if divisor < 0:
            return -numerator // -divisor
    whole, rest = _divide_terms(numerator, divisor)
    if isinstance(divisor, int):
        carried = terms(rest).get((), 0) // divisor
        whole, rest = whole + carried, rest - carried * divisor
    if rest == 0:
        return whole
    for step in (0, 1, -1):
        if _is_remainder(rest - step * divisor, divisor):
            return whole + step
    for factor in _factors(rest, divisor):
        coarse, fine = _divide_terms(rest, factor)
        if isinstance(factor, int):
            carried = terms(fine).get((), 0) // factor
            coarse, fine = coarse + carried, fine - carried * factor
        if _is_remainder(fine, factor):
            return whole + coarse // _divide_terms(divisor, factor)[0]
    for monomial, coefficient in terms(rest).items():
        if coefficient == 1 and len(monomial) == 1 and isinstance(monomial[0], Quotient):
            inner, inner_divisor = monomial[0].operands
            others = rest - monomial[0]
            if not any(isinstance(atom, Quotient) for atom in atoms(others)):
                return whole + (inner + others * inner_divisor) // (inner_divisor * divisor)
    return whole + Quotient(rest, divisor)


def _is_remainder(size: Size, divisor: Size) -> bool:
    return at_most(0, size) and at_most(size, divisor - 1)


def _factors(numerator: Size, divisor: Size) -> list[Size]:
    """Positive factors of `divisor` that may also divide the large terms of `numerator`."""
    if len(terms(divisor)) != 1:
        return []
    ((monomial, coefficient),) = terms(divisor).items()
    if coefficient < 0 or any(atom.bounds[0] < 0 for atom in monomial):
        return []
    numbers = {math.gcd(coefficient, c) for c in terms(numerator).values()} - {1}
    return [*sorted(numbers, reverse=True), *monomial]


def _extreme(largest: bool, left: Size, right: Size) -> Size:
    if at_most(left, right):
        return right if largest else left
    if at_most(right, left):
        return left if largest else right
    return Extreme(largest, left, right)


@lru_cache(maxsize=1 << 16)
def _nonnegative(size: Size, depth: int) -> bool:
    """Proves `size >= 0` by replacing one atom after another with its worst case."""
    low, high = bounds(size)
    if low >= 0:
        return True
    if high < 0 or depth == 0 or _refuted(0, size):
        return False
    atom = max((atom for monomial in terms(size) for atom in monomial), key=_elimination_rank)
    split = _split(size, atom)
    if split is None:
        return False
    slope, rest = split
    rising = _nonnegative(slope, depth - 1)
    if not rising and not _nonnegative(-slope, depth - 1):
        return False

    def holds_at(value: Size) -> bool:
        return _nonnegative(slope * value + rest, depth - 1)

    if isinstance(atom, Symbol) and atom.extent is not None and not rising:
        return holds_at(atom.extent - 1)
    if isinstance(atom, Extreme):
        return (any if atom.largest == rising else all)(map(holds_at, atom.operands))
    if isinstance(atom, Quotient):
        numerator, divisor = atom.operands
        worst = numerator - divisor + 1 if rising else numerator
        multiple, left_over = _divide_terms(slope, divisor)
        if left_over == 0:
            relaxed = multiple * worst + rest
        else:
            relaxed = slope * worst + divisor * rest + divisor - 1
        if _nonnegative(relaxed, depth - 1):
            return True
    return holds_at(int(atom.bounds[0 if rising else 1]))


def _elimination_rank(atom: Atom) -> tuple[bool, bool, int, str]:
    """An atom goes before those that its bounds are written in."""
    counts = any(symbol.extent is not None for symbol in atom.symbols)
    return counts, not isinstance(atom, Symbol), len(atom.key), atom.key
