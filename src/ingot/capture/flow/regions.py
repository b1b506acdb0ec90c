"""Divides a flat trace into regions, each of which runs only under some condition."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow import markers, scalars
from ingot.capture.flow.scalars import boxed
from ingot.capture.flow.writes import TensorLog, Write
from ingot.capture.python.observer import unobserved
from ingot.torch_compat.facts import Facts


@dataclass(eq=False)
class TraceRegion:
    number: int
    started: int
    """The time of the `TensorLog` at which it was made."""
    older_symbols: frozenset[Any]
    facts: list[Any]
    """The sympy conditions that hold at its end so far."""
    writes: dict[int, Write] = field(default_factory=dict)
    """What it has written to older tensors, by their memory."""
    stale: set[int] = field(default_factory=set)
    """The memory that is stale at its end so far; see `aliases`."""
    scopes: list[int] = field(default_factory=list)
    """The scopes of facts that are open in it."""
    checks: list[str] = field(default_factory=list)
    """The messages of the checks in it."""


class Regions:
    """The stack of open regions. Outside a region, its facts and its writes are undone."""

    def __init__(self, log: TensorLog) -> None:
        self.log, self._anchor = log, torch.empty(0)
        self.facts, self._numbers = Facts.of(self._anchor), itertools.count()
        self._open = [self.new()]
        log.aliases.stale = self.current.stale
        self.has_markers = False
        self.trusted: list[Any] = []
        """The symbols that are not negative by construction, which needs no check."""

    @property
    def current(self) -> TraceRegion:
        return self._open[-1]

    @property
    def depth(self) -> int:
        return len(self._open) - 1

    def new(self, *premises: Any) -> TraceRegion:
        known = list(map(torch_compat.expression, premises))
        return TraceRegion(next(self._numbers), self.log.tick(), self.facts.symbols, known)

    @unobserved
    def enter(self, region: TraceRegion) -> None:
        """Continues a region from where it was left."""
        region.stale |= self.current.stale
        self._open.append(region)
        self.log.aliases.stale = region.stale
        self._add_scope(region.facts)
        self.log.open(region.started, region.writes)

    @unobserved
    def leave(self) -> None:
        region = self.current
        self.log.close()
        self._end_scopes()
        self._open.pop()
        self.log.aliases.stale = self.current.stale
        self.log.undo(region.writes)

    def unwind(self, depth: int) -> None:
        while self.depth > depth:
            self.leave()

    def finish(self) -> None:
        self.unwind(0)
        self._end_scopes()

    @unobserved
    def assume(self, facts: Sequence[Any]) -> None:
        """Makes sympy conditions known for the rest of the current region."""
        if facts:
            self.current.facts += facts
            self._add_scope(facts)

    def trust(self, number: Any) -> Any:
        """Lets the trace rely on a new symbol's not being negative."""
        scalars.rely_on(number >= 0, "a count is negative")
        self.trusted.append(torch_compat.expression(number))
        return number

    def check(self, condition: Any, message: str) -> None:
        self.current.checks.append(message)
        scalars.check(boxed(condition, torch.bool), message)

    def is_older(self, value: Any, region: TraceRegion) -> bool:
        """Whether a tensor or a number can be computed before a region."""
        if isinstance(value, Tensor):
            return self.log.birth(value) < region.started
        return region.older_symbols.issuperset(torch_compat.symbols_in(value))

    def mark(self, marker: Any, *arguments: Any) -> Any:
        self.has_markers = True
        with self.log.unchecked():
            return marker(self._anchor, *arguments)

    def _add_scope(self, premises: Sequence[Any]) -> None:
        self.current.scopes.append(scope := self.facts.add_scope(premises))
        self.mark(markers.ENTER, self.current.number, scope)

    def _end_scopes(self) -> None:
        region = self.current
        while region.scopes:
            self.mark(markers.LEAVE)
            region.facts += self.facts.scopes[region.scopes.pop()].learned
