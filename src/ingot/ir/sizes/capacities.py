"""Sizes that come from data, and bounds on the formulas that use them."""

from collections.abc import Collection, Mapping

from ingot.ir.sizes.expressions import (
    LARGEST_SIZE,
    Atom,
    Extreme,
    Quotient,
    Scaled,
    Size,
    Symbol,
    bounds,
    product,
    symbols,
    terms,
    total,
)
from ingot.ir.sizes.operations import maximum, minimum, scaled, typical

_Interval = tuple[Size, Size]


def measured(name: str, bound: Size | None) -> Symbol:
    """A size that a step of the run reads from a tensor. It is at most `bound`, if there is one."""
    if bound is None:
        return Symbol(name, 0, LARGEST_SIZE, bound=LARGEST_SIZE)
    high = int(min(max(bounds(bound)[1], 0), LARGEST_SIZE))
    return Symbol(name, 0, high, likely=typical(bound), bound=bound)


def from_data(size: Size) -> bool:
    return any(symbol.bound is not None for symbol in symbols(size))


def upper_bound(size: Size, capacities: Mapping[Symbol, Size]) -> Size:
    """A formula that is at least `size`, while each symbol in `capacities` is at most its own."""
    return _interval(size, capacities)[1]


def bound_without(size: Size, hidden: Collection[Symbol]) -> Size | None:
    """A bound on `size` that does not use these sizes from data; None if they have no bounds."""
    while used := [symbol for symbol in symbols(size) if symbol in hidden]:
        limits = {x: x.bound for x in used if x.bound is not None and x.bound != LARGEST_SIZE}
        unbounded = {x: LARGEST_SIZE for x in used if x not in limits}
        size = upper_bound(size, limits | unbounded)
        if unbounded and bounds(size)[1] >= LARGEST_SIZE // 2**16:
            return None
    return size


def _interval(size: Size, capacities: Mapping[Symbol, Size]) -> _Interval:
    """Interval arithmetic, with formulas of the other symbols as the ends."""
    if symbols(size).isdisjoint(capacities):
        return size, size
    lows, highs = [], []
    for atoms, coefficient in terms(size).items():
        low, high = _of_product(atoms, capacities)
        lows.append(coefficient * (low if coefficient > 0 else high))
        highs.append(coefficient * (high if coefficient > 0 else low))
    return total(lows), total(highs)


def _of_product(atoms: tuple[Atom, ...], capacities: Mapping[Symbol, Size]) -> _Interval:
    factors = [_of_atom(atom, capacities) for atom in atoms]
    if len(factors) == 1:
        return factors[0]
    is_exact = all(low == high for low, high in factors)
    if is_exact or all(bounds(low)[0] >= 0 for low, _ in factors):
        return product(low for low, _ in factors), product(high for _, high in factors)
    magnitude = product(maximum(high, -low) for low, high in factors)
    return -magnitude, magnitude


def _of_atom(atom: Atom, capacities: Mapping[Symbol, Size]) -> _Interval:
    if atom.symbols.isdisjoint(capacities):
        return atom, atom
    if isinstance(atom, Symbol):
        return 0, capacities[atom]
    (low, high), *others = (_interval(operand, capacities) for operand in atom.operands)
    if isinstance(atom, Scaled):
        ends = scaled(low, atom.factor), scaled(high, atom.factor)
        return ends if atom.factor >= 0 else (ends[1], ends[0])
    ((other_low, other_high),) = others
    if isinstance(atom, Extreme):
        choose = maximum if atom.largest else minimum
        return choose(low, other_low), choose(high, other_high)
    assert isinstance(atom, Quotient)
    if other_low == other_high:
        return low // other_low, high // other_low
    return minimum(low, 0), maximum(high, 0)
