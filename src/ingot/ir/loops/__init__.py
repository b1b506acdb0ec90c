"""The loop IR: statements on single elements, in nested loops. It is plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from ingot.ir import sizes
from ingot.ir.dtypes import DType
from ingot.ir.functions import Combiner, Scalar
from ingot.ir.primitives import Elementwise
from ingot.ir.sizes import Size, Symbol


@dataclass(frozen=True)
class Temp:
    """An element, assigned once. A 16-bit float is held as the float32 of the same value."""

    name: str
    dtype: DType

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Memory:
    name: str
    dtype: DType
    scratch: bool = False

    def __str__(self) -> str:
        return self.name


Variable: TypeAlias = Temp | Symbol | Memory


@dataclass(frozen=True)
class Literal:
    result: Temp
    value: Scalar


@dataclass(frozen=True)
class Formula:
    """The value of a size; or, if the result is bool, whether that is at least 0."""

    result: Temp
    size: Size


@dataclass(frozen=True)
class Apply:
    result: Temp
    op: Elementwise
    operands: tuple[Temp, ...]
    site: int | None = None
    """If it can fail, its number among the kernel's nodes that can."""


@dataclass(frozen=True)
class Load:
    result: Temp
    memory: Memory
    address: Size
    before: int = 0
    after: int = 0
    """So many elements on either side of it may be read too."""


@dataclass(frozen=True)
class Store:
    memory: Memory
    address: Size
    value: Temp
    combiner: Combiner | None = None
    """Combines the value with the element that is there. Without one, the value replaces it."""
    streams: bool = False
    """A hint that the element need not stay in a cache."""


@dataclass(frozen=True)
class Move:
    """Copies `count` adjacent elements in one access. Both addresses are multiples of `count`."""

    target: Memory
    to: Size
    source: Memory
    start: Size
    count: int


@dataclass(frozen=True)
class Transpose:
    """Copies a tile into scratch. In `source` its rows are adjacent, and columns `stride` apart."""

    target: Memory
    source: Memory
    start: Size
    stride: Size
    rows: Size
    columns: Size


@dataclass(frozen=True)
class Prefetch:
    """A prefetch hint. The address need not be in bounds."""

    memory: Memory
    address: Size


@dataclass(frozen=True)
class Locate:
    """Bounds-checks a loaded index against `limit`, and binds it to a symbol."""

    result: Symbol
    index: Temp
    limit: Size
    wraps: bool
    site: int


@dataclass(frozen=True)
class Define:
    result: Symbol
    size: Size


@dataclass(frozen=True)
class Reserve:
    """Scratch memory for `length` elements."""

    result: Memory
    length: Size


@dataclass(frozen=True)
class Sort:
    """Ranks `count` keys, far enough to know `keep` from `first` on. sort.h has the layout."""

    memory: Memory
    count: Size
    first: Size
    keep: Size


@dataclass(frozen=True)
class Fold:
    """A loop's accumulator: `result` combines each iteration's `value`, and outlives the loop."""

    result: Temp
    combiner: Combiner
    value: Temp


@dataclass(frozen=True)
class For:
    counter: Symbol
    start: Size
    stop: Size
    body: Block
    fold: Fold | None = None
    after: Block = ()
    """Runs at the end of each iteration, and sees the accumulator so far. Scans use this."""
    vector: bool = False
    """Whether iterations run side by side in lanes. Then no loop inside it is a vector loop."""
    unroll: int = 1
    overlaps: bool = False
    """Whether its last vector starts early enough to be full."""

    @property
    def extent(self) -> Size:
        assert self.counter.extent is not None
        return self.counter.extent


Effect: TypeAlias = Store | Move | Transpose | Prefetch | Sort
Statement: TypeAlias = Literal | Formula | Apply | Load | Locate | Define | Reserve | For | Effect
Block: TypeAlias = tuple[Statement, ...]


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, each loop after those inside it."""
    for statement in block:
        if isinstance(statement, For):
            yield from walk(statement.body + statement.after)
        yield statement


def formulas(statement: Statement) -> tuple[Size, ...]:
    match statement:
        case Formula(size=size) | Define(size=size) | Reserve(length=size) | Locate(limit=size):
            return (size,)
        case Load(address=address) | Store(address=address) | Prefetch(address=address):
            return (address,)
        case Sort(_, count, first, keep):
            return (count, first, keep)
        case Transpose(_, _, start, stride, rows, columns):
            return (start, stride, rows, columns)
        case For(start=first, stop=second):
            return (first, second)
        case Move(to=first, start=second):
            return (first, second)
    return ()


def uses(statement: Statement) -> set[Variable]:
    """What the statement itself reads, apart from any statements inside it."""
    used: set[Variable] = {symbol for size in formulas(statement) for symbol in sizes.symbols(size)}
    match statement:
        case Apply(operands=operands):
            used.update(operands)
        case Load(memory=memory) | Sort(memory=memory) | Prefetch(memory=memory):
            used.add(memory)
        case Store(memory=memory, value=value):
            used.update((memory, value))
        case Move(target=target, source=source) | Transpose(target=target, source=source):
            used.update((target, source))
        case Locate(index=value) | For(fold=Fold(value=value)):
            used.add(value)
    return used


def result_of(statement: Statement) -> Variable | None:
    if isinstance(statement, For):
        return statement.fold.result if statement.fold else None
    return None if isinstance(statement, Effect) else statement.result


def can_fail(statement: Statement) -> bool:
    return isinstance(statement, Apply | Locate) and statement.site is not None


def writes_result(statement: Statement) -> bool:
    """Whether it stores to one of the kernel's results, itself or by a statement inside it."""
    return any(isinstance(inner, Store) and not inner.memory.scratch for inner in walk([statement]))


def map_formulas(block: Block, change: Callable[[Size], Size]) -> Block:
    """Changes the sizes that may depend on counters."""

    def changed(statement: Statement) -> Statement:
        match statement:
            case Formula() | Define():
                return replace(statement, size=change(statement.size))
            case Load() | Store() | Prefetch():
                return replace(statement, address=change(statement.address))
            case For(start=start, stop=stop, body=body, after=after):
                body, after = map_formulas(body, change), map_formulas(after, change)
                return replace(
                    statement, start=change(start), stop=change(stop), body=body, after=after
                )
        return statement

    return tuple(map(changed, block))


def map_loops(block: Block, change: Callable[[For], Iterable[Statement]]) -> Block:
    """Replaces each loop, inner ones first."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, For):
            result += change(replace(statement, body=map_loops(statement.body, change)))
        else:
            result.append(statement)
    return tuple(result)
