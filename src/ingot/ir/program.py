"""A Program: the Graphs of a model's entry points, with what their callers must know."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from ingot.ir.dtypes import Array
from ingot.ir.graph import Graph, Value, Weight
from ingot.ir.sizes import LARGEST_SIZE, Size, Symbol, evaluate

SPECIALIZATION = "@"
"""Begins the name of a specialization, as in `@n=1 forward`, for sizes that `forward` refuses."""


def general_name(entry: str) -> str:
    """The name by which callers know an entry point."""
    return entry.partition(" ")[2] if entry.startswith(SPECIALIZATION) else entry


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
    """A guard on the dynamic sizes, beyond their ranges: `margin` may not be negative."""

    margin: Size
    text: str


@dataclass(frozen=True)
class Signature:
    """The interface of an entry point.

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

    def accepts(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Whether inputs of these shapes pass its checks."""
        signature, wanted = self.signature, [x.shape for x in self.graph.params[: len(shapes)]]
        if list(map(len, wanted)) != list(map(len, shapes)):
            return False
        known = {
            x.symbol: (shapes[x.input][x.axis] - x.offset) // x.scale for x in signature.bindings
        }
        return (
            all(symbol.low <= value <= symbol.high for symbol, value in known.items())
            and all(evaluate(x.margin, known.__getitem__) >= 0 for x in signature.conditions)
            and all(
                evaluate(size, known.__getitem__) == given
                for pair in zip(wanted, shapes, strict=True)
                for size, given in zip(*pair, strict=True)
            )
        )

    @property
    def has_unbounded_size(self) -> bool:
        """A run of such an entry point may have to start again, so it must update nothing early."""
        defined = (x for node in self.graph.walk() for x in node.op.defined_sizes)
        return any(symbol.bound == LARGEST_SIZE for symbol in defined)

    @cached_property
    def updates(self) -> dict[Value, Value]:
        """The new value of each parameter that it changes."""
        params = (self.graph.params[position] for position in self.signature.updated)
        return dict(zip(params, self.graph.results[len(self.signature.outputs) :], strict=True))


LOWER_PRECISIONS = ("bfloat16", "int8", "int4")


@dataclass(frozen=True)
class LayerChoice:
    """The arithmetic that a lower precision gave a layer."""

    layer: str
    operator: str
    arithmetic: str
    error: float
    """An estimate of the relative error that it adds to the layer's result, or would have."""


class Calibration(Protocol):
    """The user's samples."""

    def observe(self, program: "Program", values: Set[Value]) -> Iterator[tuple[Value, Array]]:
        """Runs the samples, and yields these values each time. None may be in a body."""


@dataclass(frozen=True)
class Precision:
    """The precision of layers' weights and products. Float32 leaves them as they are."""

    name: str = "float32"
    kept: tuple[str, ...] = ()
    """Patterns for the paths of the layers and weights that it does not apply to."""
    calibration: Calibration | None = None
    report: Callable[[LayerChoice], None] = lambda choice: None
    decodes: bool = False
    """Whether it reads its weights for each token. They then take 16 bits if they fit."""
    saves_memory: bool = False
    """Whether a layer takes bytes for the sake of a board's flash and RAM, and not of speed."""


@dataclass(frozen=True)
class Program:
    entries: tuple[Entry, ...]
    precision: Precision = Precision()

    def transform(self, change: Callable[[Graph], Graph]) -> "Program":
        return self.transform_entries(lambda entry: change(entry.graph))

    def transform_entries(self, change: Callable[[Entry], Graph]) -> "Program":
        return replace(self, entries=tuple(replace(x, graph=change(x)) for x in self.entries))
