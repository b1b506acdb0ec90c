"""The Plan: buffers, their places, and the ordered calls of each entry point. It knows no CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from enum import Enum
from functools import cached_property
from typing import TypeAlias

from ingot.ir import sizes
from ingot.ir.custom import Custom, Instance
from ingot.ir.dtypes import INTEGERS
from ingot.ir.graph import Graph, Node, Origin, TensorType, Value, Weight
from ingot.ir.hot import HotOp
from ingot.ir.indexing import Index
from ingot.ir.layout import Order, Orders
from ingot.ir.primitives import Check, Indexed, Insert, Pointwise, Reduce
from ingot.ir.program import Signature
from ingot.ir.sizes import Expr, Shape, Size, Symbol

ALIGNMENT = 64
"""The alignment of every buffer, in bytes: a cache line, and the widest vector."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One loop nest, a hot kernel with its epilogue, a chain of such, or a call of the user's C.

    It reads a buffer for each parameter of its body and writes one for each result. A result that
    is a `Scatter` is written over its base, which must be in that buffer already. A buffer's type
    may differ from its value's by axes of size 1.
    """

    body: Graph
    domain: Shape
    nesting: Order
    """The axes of the domain in the order of their loops, outermost first."""
    positions: tuple[Index, ...]
    """The element of each of `stored` that is written at a point of the domain."""
    orders: Orders
    staged: Mapping[Value, tuple[int, ...]] = field(default_factory=dict)
    """Values that are computed a row at a time into scratch memory, with the axes of a row."""
    overwrites: bool = False
    """Whether a result may lie in the buffer of a parameter, and replace it element by element."""
    windows: tuple[Value, ...] = ()
    """In a chain, the results of all stages but the last. Only a band of each exists at a time."""

    @property
    def stored(self) -> tuple[Value, ...]:
        return tuple(map(stored_value, self.body.results))

    @property
    def accumulated(self) -> list[Value]:
        return [x for x in self.stored if isinstance(x.op, Reduce) and x.op.accumulates]

    @property
    def hot_node(self) -> Node | None:
        """In a chain, the first."""
        return next((node for node in self.body.nodes if isinstance(node.op, HotOp)), None)

    @property
    def custom_node(self) -> Node | None:
        return next((node for node in self.body.nodes if isinstance(node.op, Custom)), None)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """Those in its types and attributes, and in the extents of the counters among them."""
        return frozenset(
            symbols_in([[x.type for x in self.orders], [x.op for x in self.body.nodes]])
        )

    @property
    def has_sizes_from_data(self) -> bool:
        return any(symbol.bound is not None for symbol in self.symbols)

    @property
    def fallible_nodes(self) -> list[Node]:
        return [node for node in self.body.nodes if can_fail(node)]


def stored_value(result: Value) -> Value:
    """What a kernel's loops compute for a result: that itself, or what is inserted into it."""
    return result.operands[0] if isinstance(result.op, Insert) else result


def symbols_in(item: object) -> Iterator[Symbol]:
    if isinstance(item, Expr):
        for symbol in item.symbols:
            yield from (symbol, *symbols_in(symbol.extent))
    elif isinstance(item, list | tuple):
        for part in item:
            yield from symbols_in(part)
    elif is_dataclass(item):
        yield from symbols_in(list(vars(item).values()))


def can_fail(node: Node) -> bool:
    divides = isinstance(node.op, Pointwise) and node.op.function.divides
    checks = isinstance(node.op, Check | Indexed | Custom)
    return checks or (divides and node.output.dtype in INTEGERS)


class Space(Enum):
    PORT = "port"
    WEIGHTS = "weights"
    STATE = "state"
    ARENA = "arena"


@dataclass(frozen=True, eq=False)
class Buffer:
    type: TensorType
    space: Space
    contents: Weight | None = None
    """The data of a weight, or the initial value of state."""
    reason: str = ""
    """Why a value was stored rather than fused."""


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    origins: tuple[Origin, ...]
    """The origin of each of the kernel's nodes in this call. Other calls may share the kernel."""

    @property
    def operators(self) -> frozenset[str]:
        return frozenset().union(*(origin.listed for origin in self.origins))

    @property
    def site_texts(self) -> list[str]:
        """What to say of each of the kernel's `fallible_nodes` if it fails in this call."""
        origins = dict(zip(self.kernel.body.nodes, self.origins, strict=True))
        texts = (
            origins[x].after(x.op.message) if isinstance(x.op, Check) else str(origins[x])
            for x in self.kernel.fallible_nodes
        )
        return [text.replace("\0", " ") for text in texts]


@dataclass(frozen=True)
class Copy:
    """Copies all of `source` into `target`, starting at byte `offset`."""

    source: Buffer
    target: Buffer
    offset: Size = 0

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Leave:
    """Ends the `Repeat` around it, unless the bool in `unless` is true."""

    unless: Buffer
    writes = ()

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.unless,)


@dataclass(frozen=True)
class Repeat:
    counter: Symbol | None
    """Without a counter, the loop runs until a `Leave` ends it."""
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Choose:
    condition: Buffer
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]
    writes = ()

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.condition,)


@dataclass(frozen=True)
class ReadSize:
    """Reads a size from the int64 in `source`."""

    symbol: Symbol
    source: Buffer
    origin: Origin
    writes = ()

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (self.source,)


@dataclass(frozen=True)
class CheckSizes:
    """Fails the run if `margin`, a formula of sizes from data, is negative."""

    margin: Size
    message: str
    reads = writes = ()


BufferStep: TypeAlias = Call | Copy | Leave | Choose | ReadSize | CheckSizes
"""A step that takes a moment of its own, in which it may touch buffers."""
Step: TypeAlias = BufferStep | Repeat


def inner_steps(step: Step) -> tuple[Step, ...]:
    if isinstance(step, Choose):
        return step.then + step.otherwise
    return step.steps if isinstance(step, Repeat) else ()


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from walk(inner_steps(step))


def accesses(steps: Iterable[Step]) -> Iterator[BufferStep]:
    return (step for step in walk(steps) if not isinstance(step, Repeat))


def map_blocks(
    steps: Iterable[Step], change: Callable[[Sequence[Step]], Iterable[Step]]
) -> tuple[Step, ...]:
    """Changes each straight run of steps, those within loops and branches first."""

    def inside(step: Step) -> Step:
        match step:
            case Repeat(counter, inner):
                return Repeat(counter, map_blocks(inner, change))
            case Choose(condition, then, otherwise):
                return Choose(condition, map_blocks(then, change), map_blocks(otherwise, change))
        return step

    return tuple(change([inside(step) for step in steps]))


def renamed(steps: Iterable[Step], names: Mapping[Buffer, Buffer]) -> tuple[Step, ...]:
    """The steps, with other buffers in place of some."""

    def new(*buffers: Buffer) -> tuple[Buffer, ...]:
        return tuple(names.get(buffer, buffer) for buffer in buffers)

    def changed(step: Step) -> Step:
        match step:
            case Call(reads=reads, writes=writes):
                return replace(step, reads=new(*reads), writes=new(*writes))
            case Copy(source, target, offset):
                return Copy(new(source)[0], new(target)[0], offset)
            case Leave(unless):
                return Leave(*new(unless))
            case Choose(condition, then, otherwise):
                return Choose(new(condition)[0], renamed(then, names), renamed(otherwise, names))
            case Repeat(counter, inner):
                return Repeat(counter, renamed(inner, names))
            case ReadSize(source=source):
                return replace(step, source=new(source)[0])
        return step

    return tuple(map(changed, steps))


@dataclass(frozen=True)
class Procedure:
    """An entry point as steps on buffers."""

    signature: Signature
    ports: tuple[Buffer, ...]
    """The inputs, then the outputs."""
    steps: tuple[Step, ...]
    capacities: Mapping[Symbol, Size] = field(default_factory=dict)
    """For each size from data, the most that it can be in a run. Memory is placed for that."""
    limits: Mapping[Symbol, Symbol] = field(default_factory=dict)
    """For sizes from data, the limits in their capacities, which the runtime sets."""

    @property
    def definitions(self) -> list[ReadSize]:
        return [step for step in walk(self.steps) if isinstance(step, ReadSize)]

    @property
    def has_unbounded_size(self) -> bool:
        """Whether a run may have to start again, so that it must update nothing early."""
        return any(step.symbol.bound == sizes.LARGEST_SIZE for step in self.definitions)

    @property
    def symbols(self) -> set[Symbol]:
        """All those that have a value at some time in a run."""
        arguments = {binding.symbol for binding in self.signature.bindings}
        return arguments | self.counters | {*self.capacities, *self.limits.values()}

    @property
    def calls(self) -> list[Call]:
        return [step for step in accesses(self.steps) if isinstance(step, Call)]

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(call.kernel for call in self.calls))

    @property
    def counters(self) -> set[Symbol]:
        loops = (step for step in walk(self.steps) if isinstance(step, Repeat))
        return {loop.counter for loop in loops if loop.counter is not None}

    def buffers(self, space: Space) -> list[Buffer]:
        used = (buffer for step in accesses(self.steps) for buffer in step.reads + step.writes)
        return [buffer for buffer in dict.fromkeys(used) if buffer.space is space]

    def lifetimes(self) -> dict[Buffer, range]:
        """For each buffer, the positions among `accesses` at which it must keep its contents."""
        spans: dict[Buffer, range] = {}
        loops: list[tuple[range, set[Buffer]]] = []

        def visit(steps: Iterable[Step], now: int) -> int:
            for step in steps:
                if isinstance(step, Repeat):
                    start, now = now, visit(step.steps, now)
                    used = {b for x in accesses(step.steps) for b in x.reads + x.writes}
                    loops.append((range(start, now), used))
                    continue
                for buffer in step.reads + step.writes:
                    spans[buffer] = range(spans[buffer].start if buffer in spans else now, now + 1)
                now = visit(inner_steps(step), now + 1)
            return now

        visit(self.steps, 0)
        for loop, used in loops:
            for buffer in used:
                span = spans[buffer]
                if span.start < loop.start or span.stop > loop.stop:
                    spans[buffer] = range(min(span.start, loop.start), max(span.stop, loop.stop))
        return spans


@dataclass(frozen=True)
class Region:
    """Buffers placed in one block of memory. Offsets and the size are in bytes."""

    offsets: Mapping[Buffer, Size]
    size: Size
    tops: Mapping[Kernel, Size] = field(default_factory=dict)
    """For some kernels, an offset above which nothing is alive while they run."""


@dataclass(frozen=True)
class Plan:
    procedures: tuple[Procedure, ...]
    arenas: tuple[Region, ...]
    """One for each procedure."""
    weights: Region
    state: Region

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(k for procedure in self.procedures for k in procedure.kernels))

    @property
    def objects(self) -> list[Instance]:
        return [x.contents for x in self.state.offsets if isinstance(x.contents, Instance)]

    @property
    def generator_offset(self) -> int:
        """Where the state of random operators lies, or -1 if there are none."""
        generators = {procedure.signature.generator for procedure in self.procedures}
        placed = self.state.offsets.items()
        return next((sizes.typical(at) for x, at in placed if x.contents in generators), -1)
