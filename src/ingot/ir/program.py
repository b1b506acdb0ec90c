"""A Program: the Graphs of a model's entry points, with what their callers must know."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ingot.ir.graph import Graph, Weight
from ingot.ir.sizes import Size, Symbol


@dataclass(frozen=True)
class Binding:
    """Where a dynamic size comes from: that axis of that input is `scale * symbol + offset`."""

    symbol: Symbol
    input: int
    axis: int
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Condition:
    """A demand on the dynamic sizes beyond their ranges: `margin` may not be negative."""

    margin: Size
    text: str


@dataclass(frozen=True)
class Signature:
    """The outside of an entry point.

    Its Graph takes the inputs and then the state. It returns the outputs and then a new value for
    each parameter in `updated`.
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    state: tuple[Weight, ...] = ()
    """Initial values. Entry points that name the same weight share that state."""
    updated: tuple[int, ...] = ()
    bindings: tuple[Binding, ...] = ()
    conditions: tuple[Condition, ...] = ()
    generator: Weight | None = None
    """The state that random operators draw from, if there are any. A seed replaces it."""


@dataclass(frozen=True)
class Entry:
    signature: Signature
    graph: Graph


@dataclass(frozen=True)
class Program:
    entries: tuple[Entry, ...]

    def transform(self, change: Callable[[Graph], Graph]) -> "Program":
        return Program(tuple(replace(entry, graph=change(entry.graph)) for entry in self.entries))
