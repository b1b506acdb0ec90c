"""Divides a flat trace into regions, each of which runs only under some condition."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ingot import torch_compat
from ingot.capture.flow import markers, scalars
from ingot.capture.flow.derivatives import Dependence, Derivatives, is_inexact, obstacle_in
from ingot.capture.flow.scalars import boxed
from ingot.capture.flow.signals import Site, refuse
from ingot.capture.flow.slots import JoinSlot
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
    dependence: Dependence | None = None
    """That of the branch or loop that it belongs to, if gradients may pass."""
    tagged: set[int] = field(default_factory=set)


class Regions:
    """The stack of open regions. Outside a region, its facts and its writes are undone."""

    def __init__(self, log: TensorLog, differentiates: bool) -> None:
        self.log, self._anchor = log, torch.empty(0)
        self.facts, self._numbers = Facts.of(self._anchor), itertools.count()
        self._open = [self.new()]
        log.aliases.stale = self.current.stale
        self.has_markers = False
        self.derivatives = Derivatives(self.mark, self._numbers) if differentiates else None
        log.before_call = self._before_call if differentiates else None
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

    def owned(self, site: Site, *regions: TraceRegion) -> None:
        """Makes regions the arms of one branch, or the body of a loop."""
        if torch_compat.forward_levels() > 1:
            action = "has a branch or loop on data under two levels of forward-mode autograd"
            refuse(action, "use torch.func.jacrev for one of them", str(site))
        dependence = Dependence(regions[0].number, regions[0].started, site)
        for region in regions if self.derivatives else ():
            region.dependence = dependence

    def operand(self, slot: JoinSlot, path: int, skipped: int = 0) -> Tensor:
        with self.log.unchecked(), self.log.with_history():
            return slot.operand(path, skipped)

    def parameter(self, body: TraceRegion, initial: Tensor, shape: Sequence[Any]) -> Any:
        make = functools.partial(self.mark, markers.PARAMETER, body.number, initial, shape)
        if not (self.derivatives and body.dependence and torch_compat.needs_gradient(initial)):
            return make()
        with self.log.unchecked():
            return self.derivatives.parameter(body.dependence.site, initial, make)

    def join(
        self,
        region: TraceRegion,
        position: int,
        values: Sequence[Tensor],
        *rest: Any,
        loops: bool,
        paths: Sequence[int],
    ) -> Any:
        """`paths` are those after which it may be read. In a loop, a gradient may reach a value
        only after several rounds.
        """
        make = functools.partial(self.mark, markers.JOIN, region.number, *values, *rest)
        if not (self.derivatives and region.dependence and is_inexact(values[0])):
            return make()
        if not (loops or any(map(torch_compat.needs_gradient, values))):
            return make()
        with self.log.unchecked():
            live = {at: values[at] for at in paths}
            return self.derivatives.result(region.dependence, position, make, live, values[:1])

    def _before_call(self, function: Any, given: Sequence[Tensor], written: Any) -> bool:
        """Tags the older operands. Returns whether a gradient may pass the open regions."""
        open = [x.dependence for x in self._open if x.dependence]
        if not (open and self.derivatives):
            return False
        for tensor in (x for x in given if is_inexact(x) and id(x) not in self.current.tagged):
            self.current.tagged.add(id(tensor))
            for dependence in open:
                if torch_compat.transform_depth() == dependence.transforms:
                    self._tag(self.derivatives, dependence, tensor)
                elif not dependence.transforms:
                    with torch_compat.without_function_modes():
                        self._tag(self.derivatives, dependence, torch_compat.unwrapped(tensor))
        is_forward = bool(torch_compat.forward_levels())
        for dependence in open if written is not None else ():
            found = obstacle_in(dependence, function, written)
            dependence.obstacle = dependence.obstacle or found
            dependence.ignores_no_grad |= is_forward and not torch.is_grad_enabled()
        return True

    def _tag(self, derivatives: Derivatives, dependence: Dependence, tensor: Tensor) -> None:
        if self.log.birth(tensor) < dependence.started:
            derivatives.tag(dependence, operand := self.log.as_operand(tensor))
            # After a write, the graph makes a view again from its base.
            if (base := torch_compat.base_of(operand)) is not None:
                derivatives.tag(dependence, base)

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
        with self.log.unchecked(), torch_compat.without_forward_mode():
            return marker(self._anchor, *arguments)

    def _add_scope(self, premises: Sequence[Any]) -> None:
        self.current.scopes.append(scope := self.facts.add_scope(premises))
        self.mark(markers.ENTER, self.current.number, scope)

    def _end_scopes(self) -> None:
        region = self.current
        while region.scopes:
            self.mark(markers.LEAVE)
            region.facts += self.facts.scopes[region.scopes.pop()].learned
