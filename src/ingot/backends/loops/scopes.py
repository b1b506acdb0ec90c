"""The bodies of loops under construction, which place each statement as far out as it can go."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Protocol, TypeVar, cast

from ingot.ir import loops
from ingot.ir.loops import Statement, Variable
from ingot.ir.sizes import Symbol

_Result = TypeVar("_Result", bound=Variable, covariant=True)


class _Defining(Protocol[_Result]):
    @property
    def result(self) -> _Result: ...


class Scope:
    def __init__(
        self, parent: Scope | None = None, counter: Symbol | None = None, skippable: bool = False
    ) -> None:
        self.parent, self.skippable = parent, skippable
        self.statements: list[Statement] = []
        self._defined: set[Variable | None] = {counter}
        self._known: dict[Hashable, Variable] = {}

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)
        self._defined.add(loops.result_of(statement))

    def home(self, used: Iterable[Variable], guarded: bool = False) -> Scope:
        """The outermost scope that sees all of `used`; if `guarded`, not past a skippable loop."""
        needed = set(used)
        return next(
            scope
            for scope in self._outward()
            if not scope.parent or needed & scope._defined or (guarded and scope.skippable)
        )

    def recall(self, key: Hashable) -> Variable | None:
        return next((scope._known[key] for scope in self._outward() if key in scope._known), None)

    def remember(self, key: Hashable, variable: Variable) -> None:
        self.home([variable])._known[key] = variable

    def once(self, key: Hashable, defining: _Defining[_Result], guarded: bool = False) -> _Result:
        """Adds a statement as far out as it can go, or reuses the visible one with that key."""
        if (known := self.recall(key)) is not None:
            return cast(_Result, known)
        statement = cast(Statement, defining)
        self.home(loops.uses(statement), guarded).add(statement)
        self.remember(key, defining.result)
        return defining.result

    def _outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent
