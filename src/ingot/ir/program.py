"""A Program: the Graphs of a model's entry points, with what their callers must know."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ingot.ir.dtypes import DType
from ingot.ir.graph import Graph, Value, Weight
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

    @property
    def mutated(self) -> set[int]:
        """The positions of the inputs that it updates."""
        return {position for position in self.updated if position < len(self.inputs)}


@dataclass(frozen=True)
class Entry:
    signature: Signature
    graph: Graph

    @cached_property
    def updates(self) -> dict[Value, Value]:
        """The new value of each parameter that it changes."""
        params = (self.graph.params[position] for position in self.signature.updated)
        return dict(zip(params, self.graph.results[len(self.signature.outputs) :], strict=True))


@dataclass(frozen=True)
class Precision:
    """Of the weights and products of layers. Float32 leaves them as they are."""

    dtype: DType = DType.float32
    kept: tuple[str, ...] = ()
    """Patterns for the paths of the layers and weights that it does not apply to."""


@dataclass(frozen=True)
class Program:
    entries: tuple[Entry, ...]
    precision: Precision = Precision()

    def transform(self, change: Callable[[Graph], Graph]) -> "Program":
        return self.transform_entries(lambda entry: change(entry.graph))

    def transform_entries(self, change: Callable[[Entry], Graph]) -> "Program":
        return replace(self, entries=tuple(replace(x, graph=change(x)) for x in self.entries))
