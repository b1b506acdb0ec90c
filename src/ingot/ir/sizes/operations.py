"""Operations on sizes. Each simplifies by proofs first, and makes a new atom only if that fails."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from ingot.ir.sizes.expressions import (
    Atom,
    Bounds,
    Expr,
    Extreme,
    Quotient,
    Scaled,
    Size,
    Symbol,
    atoms,
    bounds,
    divide_terms,
    product,
    symbols,
    terms,
)
from ingot.ir.sizes.proofs import at_most

_UNBOUNDED = -math.inf, math.inf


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


def value_at(size: Size, known: Mapping[Symbol, int]) -> int:
    return int(evaluate(size, known.__getitem__))


def evaluate(size: Size, value_of: Callable[[Symbol], Any]) -> Any:
    """Evaluates `size`. The values of its symbols may be integers, sizes or integer arrays."""
    result: Any = 0
    for monomial, coefficient in terms(size).items():
        term: Any = coefficient
        for atom in monomial:
            if isinstance(atom, Symbol):
                term = term * value_of(atom)
            else:
                term = term * _applied(atom, *(evaluate(x, value_of) for x in atom.operands))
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


@lru_cache(maxsize=1 << 14)
def steps(size: Size, symbol: Symbol) -> Bounds:
    """The least and the most by which a size grows when a symbol grows by one."""
    lowest: float = 0
    highest: float = 0
    for monomial, coefficient in terms(size).items():
        moving = [atom for atom in monomial if symbol in atom.symbols]
        if len(moving) > 1:
            return _UNBOUNDED
        if moving:
            factor = coefficient * product(atom for atom in monomial if atom is not moving[0])
            both = itertools.product(bounds(factor), _steps_of(moving[0], symbol))
            corners = [a * b if a and b else 0 for a, b in both]
            lowest, highest = lowest + min(corners), highest + max(corners)
    return lowest, highest


def _steps_of(atom: Atom, symbol: Symbol) -> Bounds:
    if atom == symbol:
        return 1, 1
    lows, highs = zip(*(steps(operand, symbol) for operand in atom.operands), strict=True)
    if isinstance(atom, Extreme):
        return min(lows), max(highs)
    if isinstance(atom, Quotient) and symbol not in symbols(atom.operands[1]):
        return min(0, lows[0]), max(0, highs[0])
    return _UNBOUNDED


def floor_divide(numerator: Size, divisor: Size) -> Size:
    if isinstance(divisor, int):
        if divisor == 0:
            raise ZeroDivisionError(f"the size {numerator} is divided by zero")
        if isinstance(numerator, int):
            return numerator // divisor
        if divisor < 0:
            return -numerator // -divisor
    whole, rest = divide_terms(numerator, divisor)
    if isinstance(divisor, int):
        carried = terms(rest).get((), 0) // divisor
        whole, rest = whole + carried, rest - carried * divisor
    if rest == 0:
        return whole
    for step in (0, 1, -1):
        if _is_remainder(rest - step * divisor, divisor):
            return whole + step
    for factor in _factors(rest, divisor):
        coarse, fine = divide_terms(rest, factor)
        if isinstance(factor, int):
            carried = terms(fine).get((), 0) // factor
            coarse, fine = coarse + carried, fine - carried * factor
        if _is_remainder(fine, factor):
            return whole + coarse // divide_terms(divisor, factor)[0]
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


def _applied(atom: Atom, *operands: Any) -> Any:
    is_symbolic = any(isinstance(operand, Expr) for operand in operands)
    if is_symbolic and isinstance(atom, Extreme):
        return _extreme(atom.largest, *operands)
    if is_symbolic and isinstance(atom, Scaled):
        return scaled(operands[0], atom.factor)
    return atom.apply(*operands)
