"""Finds the specializations that an entry point needs where a dynamic size is 0 or 1.

PyTorch traces as if every size were at least 2. Whatever a trace or a lowering has assumed is a
condition of the entry point, so a call is never wrong. Where a condition fails at a small size, the
model is traced again for that size. The new trace becomes an entry point of its own, unless it
turns out to be the same computation.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from ingot.capture.entries import Callee
from ingot.capture.exported import Exported
from ingot.capture.sizes.symbols import DynamicSizes
from ingot.errors import IngotError
from ingot.ir import sizes
from ingot.ir.equivalence import are_equivalent
from ingot.ir.graph import InvalidIRError
from ingot.ir.program import SPECIALIZATION, Condition, Entry
from ingot.ir.sizes import Size, Symbol

Values: TypeAlias = Mapping[Symbol, int]
Importer: TypeAlias = Callable[[Sequence[Exported], DynamicSizes], Callee | None]

_MAX_CASES = 32
_MAX_SYMBOLS_IN_A_PROOF = 4
_MAX_EXCLUDED_SIZE = 64


@dataclass
class Case:
    """An entry point with some of its sizes fixed, or with none."""

    values: Values
    traces: Sequence[Exported]
    also_serves: list[Size] = field(default_factory=list)
    """A margin for each other case with the same computation: at least 0 at just its sizes."""

    def name(self, entry: str) -> str:
        fixed = ",".join(f"{symbol}={value}" for symbol, value in self.values.items())
        return f"{SPECIALIZATION}{fixed} {entry}" if fixed else entry

    def guarded(self, callee: Callee) -> Callee:
        """Adds the callee's assumptions to its conditions, relaxed where it serves another case."""
        relaxed = (
            replace(x, margin=functools.reduce(sizes.maximum, self.also_serves, x.margin))
            for x in callee.assumptions
        )
        entry, needed = callee.entry, [x for x in relaxed if not _holds_everywhere(x.margin)]
        conditions = tuple(dict.fromkeys((*entry.signature.conditions, *needed)))
        signature = replace(entry.signature, conditions=conditions)
        return replace(callee, entry=replace(entry, signature=signature))


def may_need_specialization(callee: Callee) -> bool:
    return any(_failing_sizes(callee.entry.signature.conditions))


def find_cases(main: Exported, dynamic: DynamicSizes, imported: Importer) -> list[Case]:
    """Returns the general case, followed by each case that needs code of its own."""
    assert main.phases is not None
    cases = [Case({}, main.phases(frozenset()))]
    if (general := imported(cases[0].traces, dynamic)) is None:
        return cases
    pending = [(cases[0], cases[0].values, general)]
    seen: set[frozenset[tuple[Symbol, int]]] = set()
    unserved = seen.copy()
    for server, known, callee in pending:
        demands = callee.entry.signature.conditions
        for symbol, value in _failing_sizes([*demands, *callee.assumptions]):
            values = {**known, symbol: value}
            key = frozenset(values.items())
            if key in seen or len(seen) >= _MAX_CASES or any(x <= key for x in unserved):
                continue
            seen.add(key)
            narrowed = dynamic.narrowed(values)
            try:
                case = Case(values, main.phases(narrowed.fixed_axes(dynamic)))
                own = imported(case.traces, narrowed)
            except IngotError:  # Usually eager fails at this size too. The condition stays.
                own = None
            if own is None or not _can_serve(own, general):
                unserved.add(key)
                continue
            same = None
            if (symbol, value) not in _failing_sizes(demands):
                # Outside what it assumed, a trace may not even have consistent shapes.
                with suppress(InvalidIRError):
                    same = imported(server.traces, narrowed)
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
    """Whether a specialization can ever run, and has the ports of the general entry point."""

    def ports(entry: Entry) -> object:
        outputs = entry.graph.results[: len(entry.signature.outputs)]
        return [x.dtype for x in outputs], entry.signature.mutated

    never = any(_fails(x.margin) for x in own.entry.signature.conditions)
    return not never and ports(own.entry) == ports(general.entry)


def _failing_sizes(conditions: Iterable[Condition]) -> Iterator[tuple[Symbol, int]]:
    """The small sizes at which a condition fails, or outside which it provably holds."""
    for margin in (condition.margin for condition in conditions):
        small = _small_symbols(margin)
        holds_otherwise = sizes.at_most(
            0, sizes.substitute(margin, {x: _above_one(x) for x in small})
        )
        for symbol, value in ((x, at) for x in small for at in _small_values(x)):
            there = _substituted(margin, {symbol: value})
            if _fails(there) or (holds_otherwise and not _holds(there)):
                yield symbol, value
        yield from _excluded_size(margin)


def _excluded_size(margin: Size) -> Iterator[tuple[Symbol, int]]:
    """The one size that a condition such as `n != 2` excludes, since `x[1:]` then has size 1."""
    if len(sizes.symbols(margin)) == 1:
        (symbol,) = sizes.symbols(margin)
        values = range(max(symbol.low, 2), min(symbol.high, _MAX_EXCLUDED_SIZE) + 1)
        failing = (x for x in values if _fails(_substituted(margin, {symbol: x})))
        first, second = next(failing, None), next(failing, None)
        if first is not None and second is None and _holds_above(margin, symbol, first):
            yield symbol, first


def _fails(margin: Size | None) -> bool:
    return margin is None or sizes.at_most(margin, -1)


def _holds(margin: Size | None) -> bool:
    return margin is not None and sizes.at_most(0, margin)


def _holds_above(margin: Size, symbol: Symbol, value: int) -> bool:
    above = Symbol(symbol.name, value + 1, max(symbol.high, value + 1))
    return sizes.at_most(0, sizes.substitute(margin, {symbol: above}))


def _holds_everywhere(margin: Size) -> bool:
    small = _small_symbols(margin)[:_MAX_SYMBOLS_IN_A_PROOF]
    choices = itertools.product(*([*_small_values(x), _above_one(x)] for x in small))
    found = (_substituted(margin, dict(zip(small, choice, strict=True))) for choice in choices)
    return all(map(_holds, found))


def _substituted(margin: Size, values: Mapping[Symbol, Size]) -> Size | None:
    try:
        return sizes.substitute(margin, values)
    except ZeroDivisionError:
        return None


def _small_symbols(margin: Size) -> list[Symbol]:
    return sorted((x for x in sizes.symbols(margin) if x.low < 2), key=str)


def _small_values(symbol: Symbol) -> range:
    return range(symbol.low, min(symbol.high, 1) + 1)


def _above_one(symbol: Symbol) -> Symbol:
    return Symbol(symbol.name, 2, max(symbol.high, 2))
