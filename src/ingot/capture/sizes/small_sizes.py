"""Finds the specializations that an entry point needs where a dynamic size is 0 or 1.

PyTorch traces as if no size were. Whatever a trace or a lowering has assumed is a condition of the
entry point, so a call is never wrong. Where one fails at such a size, the model is traced again for
it. That trace becomes an entry point of its own, unless it turns out to be the same computation.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from ingot.capture.entries import Callee
from ingot.capture.exported import Exported
from ingot.capture.sizes.symbols import DynamicSizes
from ingot.errors import IngotError
from ingot.ir import sizes
from ingot.ir.equivalence import are_equivalent
from ingot.ir.program import SPECIALIZATION, Condition
from ingot.ir.sizes import Size, Symbol

Values: TypeAlias = Mapping[Symbol, int]
Importer: TypeAlias = Callable[[Sequence[Exported], DynamicSizes], Callee | None]

_MOST_CASES = 32
_MOST_SYMBOLS_IN_A_PROOF = 4
_LARGEST_HOLE = 64


@dataclass
class Case:
    """An entry point with some of its sizes fixed, or with none."""

    values: Values
    traces: Sequence[Exported]
    also_serves: list[Size] = field(default_factory=list)
    """Each is not negative at just the sizes of another case that computes the same."""

    def name(self, entry: str) -> str:
        fixed = ",".join(f"{symbol}={value}" for symbol, value in self.values.items())
        return f"{SPECIALIZATION}{fixed} {entry}" if fixed else entry

    def guarded(self, callee: Callee) -> Callee:
        """With its assumptions among its conditions."""
        relaxed = (
            replace(x, margin=functools.reduce(sizes.maximum, self.also_serves, x.margin))
            for x in callee.assumptions
        )
        entry, needed = callee.entry, [x for x in relaxed if not _holds_everywhere(x.margin)]
        conditions = tuple(dict.fromkeys((*entry.signature.conditions, *needed)))
        signature = replace(entry.signature, conditions=conditions)
        return replace(callee, entry=replace(entry, signature=signature))


def may_differ(callee: Callee) -> bool:
    return any(_failing(callee.entry.signature.conditions))


def find_cases(main: Exported, dynamic: DynamicSizes, imported: Importer) -> list[Case]:
    """The general case, and then each that needs code of its own."""
    assert main.phases is not None
    cases = [Case({}, main.phases(frozenset()))]
    if (general := imported(cases[0].traces, dynamic)) is None:
        return cases
    pending = [(cases[0], cases[0].values, general)]
    seen: set[frozenset[tuple[Symbol, int]]] = set()
    unserved = seen.copy()
    for server, known, callee in pending:
        demands = callee.entry.signature.conditions
        for symbol, value in _failing([*demands, *callee.assumptions]):
            values = {**known, symbol: value}
            key = frozenset(values.items())
            if key in seen or len(seen) >= _MOST_CASES or any(x <= key for x in unserved):
                continue
            seen.add(key)
            narrowed = dynamic.narrowed(values)
            try:
                case = Case(values, main.phases(narrowed.fixed_axes(dynamic)))
                own = imported(case.traces, narrowed)
            except IngotError:  # Most often it fails in eager too. The condition stays.
                own = None
            if own is None or not _can_serve(own, general):
                unserved.add(key)
                continue
            same = (symbol, value) not in _failing(demands) and imported(server.traces, narrowed)
            if same and are_equivalent(own.entry, same.entry):
                margins = [x.margin for x in (*own.entry.signature.conditions, *own.assumptions)]
                gaps = [x - at for x, at in values.items() if x not in server.values]
                margins += [*gaps, *(-gap for gap in gaps)]
                server.also_serves.append(functools.reduce(sizes.minimum, margins))
                pending.append((server, values, own))
            else:
                cases.append(case)
                pending.append((case, values, own))
    return cases


def _can_serve(own: Callee, general: Callee) -> bool:
    """Whether it ever runs, and callers of the general entry point can take its results."""
    ports = (
        (
            [x.dtype for x in each.graph.results[: len(each.signature.outputs)]],
            each.signature.mutated,
        )
        for each in (own.entry, general.entry)
    )
    never = any(sizes.at_most(x.margin, -1) for x in own.entry.signature.conditions)
    return not never and next(ports) == next(ports)


def _failing(conditions: Iterable[Condition]) -> Iterator[tuple[Symbol, int]]:
    """The small sizes at which a condition fails, or at which alone it may."""
    for margin in (condition.margin for condition in conditions):
        small = _small_symbols(margin)
        holds_otherwise = sizes.at_most(0, sizes.substitute(margin, {x: _large(x) for x in small}))
        for symbol, value in ((x, at) for x in small for at in _small_values(x)):
            if (
                (there := _at(margin, {symbol: value})) is None
                or sizes.at_most(there, -1)
                or (holds_otherwise and not sizes.at_most(0, there))
            ):
                yield symbol, value
        yield from _holes(margin)


def _holes(margin: Size) -> Iterator[tuple[Symbol, int]]:
    """The one size for which a condition such as `n != 2` fails, since then `x[1:]` has size 1."""
    for symbol in sizes.symbols(margin) if len(sizes.symbols(margin)) == 1 else ():
        values = range(max(symbol.low, 2), min(symbol.high, _LARGEST_HOLE) + 1)
        found = (
            x
            for x in values
            if (there := _at(margin, {symbol: x})) is None or sizes.at_most(there, -1)
        )
        if len(holes := list(itertools.islice(found, 2))) == 1 and _holds_above(
            margin, symbol, holes[0]
        ):
            yield symbol, holes[0]


def _holds_above(margin: Size, symbol: Symbol, value: int) -> bool:
    above = Symbol(symbol.name, value + 1, max(symbol.high, value + 1))
    return sizes.at_most(0, sizes.substitute(margin, {symbol: above}))


def _holds_everywhere(margin: Size) -> bool:
    small = _small_symbols(margin)[:_MOST_SYMBOLS_IN_A_PROOF]
    choices = itertools.product(*([*_small_values(x), _large(x)] for x in small))
    found = (_at(margin, dict(zip(small, choice, strict=True))) for choice in choices)
    return all(there is not None and sizes.at_most(0, there) for there in found)


def _at(margin: Size, values: Mapping[Symbol, Size]) -> Size | None:
    try:
        return sizes.substitute(margin, values)
    except ZeroDivisionError:
        return None


def _small_symbols(margin: Size) -> list[Symbol]:
    return sorted((x for x in sizes.symbols(margin) if x.low < 2), key=str)


def _small_values(symbol: Symbol) -> range:
    return range(symbol.low, min(symbol.high, 1) + 1)


def _large(symbol: Symbol) -> Symbol:
    return Symbol(symbol.name, 2, max(symbol.high, 2))
