"""Proves inequalities between sizes. A failure to prove one does not show that it is false."""

import math
import operator
import zlib
from functools import lru_cache

from ingot.ir.sizes.expressions import (
    LARGEST_SIZE,
    Atom,
    Extreme,
    Quotient,
    Size,
    Symbol,
    bounds,
    divide_terms,
    split_off,
    symbols,
    terms,
)

_PROOF_DEPTH = 12
_MANY_SYMBOLS = 8
_SHALLOW_DEPTH = 2
"""For a formula of many dynamic sizes, where a search that fails takes exponential time."""
_TRIALS = 8


def at_most(left: Size, right: Size, *, quickly: bool = False) -> bool:
    """Whether `left <= right` can be proved for all values of the symbols."""
    if bounds(left)[1] <= bounds(right)[0]:
        return True
    if _refuted(left, right):
        return False
    margin = right - left
    dynamic = [x for x in symbols(margin) if x.extent is None and x.high <= LARGEST_SIZE]
    is_shallow = quickly or len(dynamic) > _MANY_SYMBOLS
    return _nonnegative(margin, _SHALLOW_DEPTH if is_shallow else _PROOF_DEPTH)


@lru_cache(maxsize=1 << 16)
def _nonnegative(size: Size, depth: int) -> bool:
    """Proves `size >= 0` by replacing one atom after another with its worst case."""
    low, high = bounds(size)
    if low >= 0:
        return True
    if high < 0 or depth == 0 or _refuted(0, size):
        return False
    atom = max((atom for monomial in terms(size) for atom in monomial), key=_elimination_rank)
    split = split_off(size, atom)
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
    if isinstance(atom, Symbol) and atom.bound is not None and not rising and holds_at(atom.bound):
        return True
    if isinstance(atom, Extreme):
        return (any if atom.largest == rising else all)(map(holds_at, atom.operands))
    if isinstance(atom, Quotient):
        numerator, divisor = atom.operands
        worst = numerator - divisor + 1 if rising else numerator
        multiple, left_over = divide_terms(slope, divisor)
        if left_over == 0:
            relaxed = multiple * worst + rest
        else:
            relaxed = slope * worst + divisor * rest + divisor - 1
        if _nonnegative(relaxed, depth - 1):
            return True
    return holds_at(int(atom.bounds[0 if rising else 1]))


def _elimination_rank(atom: Atom) -> tuple[bool, int, bool, int, str]:
    """Orders atoms so that each is eliminated before the atoms that occur in its bounds."""
    counts = any(symbol.extent is not None for symbol in atom.symbols)
    # A measured symbol's key holds its bound's, so it is longer than those of the symbols there.
    latest = max((len(x.key) for x in atom.symbols if x.bound is not None), default=0)
    return counts, latest, not isinstance(atom, Symbol), len(atom.key), atom.key


def _refuted(left: Size, right: Size) -> bool:
    """Looks for a counterexample at a few points, which is far quicker than a failing proof."""
    return any(map(operator.gt, _trials(left), _trials(right)))


@lru_cache(maxsize=1 << 16)
def _trials(size: Size) -> tuple[float, ...]:
    """The values of `size` at a few fixed points; NaN where it is undefined."""
    if isinstance(size, Symbol):
        return _choices(size)
    if isinstance(size, Atom):
        rows = zip(*map(_trials, size.operands), strict=True)
        return tuple(size.apply(*row) if _is_defined(size, row) else math.nan for row in rows)
    totals: list[float] = [0] * _TRIALS
    for monomial, coefficient in terms(size).items():
        factors = zip([coefficient] * _TRIALS, *map(_trials, monomial), strict=True)
        totals = [t + math.prod(row) for t, row in zip(totals, factors, strict=True)]
    return tuple(totals)


def _choices(symbol: Symbol) -> tuple[float, ...]:
    """A symbol's trial values. Its name seeds them, so symbols differ and builds reproduce."""
    low, high, noise = symbol.low, symbol.high, zlib.crc32(symbol.name.encode())
    lasts = _trials(high if symbol.extent is None else symbol.extent - 1)
    if symbol.bound is not None:
        lasts = tuple(map(min, _trials(symbol.bound), lasts))
    offsets = (0, 1, noise % 97, high)
    steps = (0, high, *(offsets[(noise >> 2 * trial) % 4] for trial in range(2, _TRIALS)))
    pairs = zip(steps, lasts, strict=True)
    return tuple(min(low + step, last) if last >= low else math.nan for step, last in pairs)


def _is_defined(atom: Atom, operands: tuple[float, ...]) -> bool:
    are_numbers = all(isinstance(operand, int) for operand in operands)
    return are_numbers and not (isinstance(atom, Quotient) and operands[1] <= 0)
