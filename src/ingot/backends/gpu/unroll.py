"""Thread coarsening: gives each thread several adjacent elements (lanes), for vector accesses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ingot.backends.gpu import tasks
from ingot.backends.gpu.coalesce import WIDEST_ACCESS, is_multiple
from ingot.backends.gpu.tasks import Step, Sweep, Task
from ingot.ir import sizes
from ingot.ir.dtypes import item_size
from ingot.ir.graph import InvalidIRError
from ingot.ir.loops import (
    Apply,
    Block,
    Define,
    Fold,
    For,
    Formula,
    Literal,
    Load,
    Locate,
    Memory,
    Reserve,
    Statement,
    Store,
    Temp,
    Variable,
)
from ingot.ir.primitives import Known, Pointwise
from ingot.ir.sizes import Size, Symbol

_MAX_LANES = 8
_MAX_STATEMENTS = 512
"""The limit after unrolling. It bounds the compile time, and the registers that a thread needs."""
_TILE_ROWS = 4


def unrolled(task: Task, known: Known) -> list[Task]:
    if task.team.along_rows:
        steps = (_unrolled_sweep(x, known) if isinstance(x, Sweep) else x for x in task.steps)
        return [replace(task, steps=tuple(steps))]
    if not task.counters:
        return [task]
    *outer, inner = task.counters
    if not outer and not task.sweeps:
        return _with_remainder(task, known)
    wide = _unrolled_units(task, len(outer), lanes_for(task.steps, inner, known))
    can_grow = not task.sweeps and _fits(wide.steps, _TILE_ROWS)
    axis = _second_axis(task, known) if can_grow else None
    return [wide if axis is None else _unrolled_units(wide, axis, _TILE_ROWS)]


def stride_along(access: Load | Store, counter: Symbol, known: Known) -> int | None:
    line = sizes.linear_in(sizes.substitute(access.address, known), counter)
    return line[0] if line and isinstance(line[0], int) else None


def lanes_for(steps: Sequence[Step], counter: Symbol, known: Known, divides: bool = True) -> int:
    """The most lanes along `counter` that keep at least half of the dense accesses aligned.

    With `divides`, their number must also divide the counter's extent.
    """
    dense = [x for x in tasks.accesses(steps) if stride_along(x, counter, known) == 1]
    dense = [x for x in dense if isinstance(x, Load) or not x.combiner]
    bodies = (x.body for x in steps if isinstance(x, Sweep))
    if not dense or any(isinstance(x, For) for body in bodies for x in body):
        return 1
    # Bytes, such as a mask among floats, are not worth more lanes.
    narrowest = min((n for x in dense if (n := item_size(x.memory.dtype)) > 1), default=1)
    lanes = min(WIDEST_ACCESS // narrowest, _MAX_LANES)
    while lanes > 1:
        aligned = sum(is_multiple(x.address - counter, lanes, known) for x in dense)
        is_whole = not divides or is_multiple(tasks.count([counter]), lanes, known)
        if is_whole and 2 * aligned >= len(dense) and _fits(steps, lanes):
            break
        lanes //= 2
    return lanes


def sweep_lanes(sweep: Sweep, known: Known) -> int:
    return sweep.lanes or (1 if sweep.after else lanes_for([sweep], sweep.counters[-1], known))


def _fits(steps: Sequence[Step], lanes: int) -> bool:
    return lanes * sum(1 for _ in tasks.statements(steps)) <= _MAX_STATEMENTS


def _second_axis(task: Task, known: Known) -> int | None:
    """For strided reads, as in a transpose, an outer axis along which they share cache lines."""
    *outer, inner = task.counters
    strided = [x for x in tasks.accesses(task.steps) if (stride_along(x, inner, known) or 0) > 1]
    for axis, counter in reversed(list(enumerate(outer))):
        helps = any(stride_along(x, counter, known) in (0, 1) for x in strided)
        if helps and is_multiple(tasks.count([counter]), _TILE_ROWS, known):
            return axis
    return None


def _with_remainder(task: Task, known: Known) -> list[Task]:
    """Unrolls a single long loop whatever its length. A second task does the remainder."""
    (counter,), length = task.counters, tasks.count(task.counters)
    lanes = lanes_for(task.steps, counter, known, divides=False)
    if length % lanes == 0:
        return [_unrolled_units(task, 0, lanes)]
    rest = sizes.counter(counter.name, length % lanes)
    last = _Lane("", {counter: length // lanes * lanes + rest})
    steps = tuple(last.copy(step) for step in task.steps if not isinstance(step, Sweep))
    return [_unrolled_units(task, 0, lanes), Task((rest,), steps, task.team)]


def _unrolled_units(task: Task, axis: int, lanes: int) -> Task:
    if lanes == 1:
        return task
    unroller = _Unroller(task.counters[axis], lanes)
    counters = (*task.counters[:axis], unroller.coarse, *task.counters[axis + 1 :])
    steps: list[Step] = []
    for step in task.steps:
        steps += [unroller.sweep(step)] if isinstance(step, Sweep) else unroller.block((step,))
    return Task(counters, tuple(steps), task.team)


def _unrolled_sweep(sweep: Sweep, known: Known) -> Sweep:
    if (lanes := sweep_lanes(sweep, known)) == 1:
        return sweep
    unroller = _Unroller(sweep.counters[-1], lanes)
    body, folds = list(unroller.block(sweep.body)), []
    for fold in sweep.folds:
        terms = [lane.temp(fold.value) for lane in unroller.lanes]
        while len(terms) > 1:
            total = Temp(f"{fold.result}_pair{len(terms)}", fold.result.dtype)
            body.append(Apply(total, Pointwise(fold.combiner.function), tuple(terms[:2])))
            terms = [*terms[2:], total]
        folds.append(replace(fold, value=terms[0]))
    counters = (*sweep.counters[:-1], unroller.coarse)
    return replace(sweep, counters=counters, body=tuple(body), folds=tuple(folds))


class _Lane:
    """Copies statements, with new names for what they define."""

    def __init__(self, suffix: str, symbols: dict[Symbol, Size]) -> None:
        self._suffix, self._symbols = suffix, symbols
        self._renamed: set[Temp | Memory] = set()

    def differs(self, used: set[Variable]) -> bool:
        return not (used.isdisjoint(self._renamed) and used.isdisjoint(self._symbols))

    def temp(self, temp: Temp) -> Temp:
        return replace(temp, name=temp.name + self._suffix) if temp in self._renamed else temp

    def fold(self, fold: Fold) -> Fold:
        return Fold(self._new(fold.result), fold.combiner, self.temp(fold.value))

    def copy(self, statement: Statement) -> Statement:
        match statement:
            case Literal():
                return replace(statement, result=self._new(statement.result))
            case Formula(result, size):
                return Formula(self._new(result), self._size(size))
            case Apply(result, op, operands, site):
                return Apply(self._new(result), op, tuple(map(self.temp, operands)), site)
            case Load(result, memory, address):
                return Load(self._new(result), self._memory(memory), self._size(address))
            case Store(memory, address, value, combiner):
                return Store(self._memory(memory), self._size(address), self.temp(value), combiner)
            case Locate(symbol, index):
                return replace(statement, result=self._symbol(symbol), index=self.temp(index))
            case Define(symbol, size):
                return Define(self._symbol(symbol), self._size(size))
            case Reserve(memory, length):
                self._renamed.add(memory)
                return Reserve(self._memory(memory), length)
            case For(body=body, fold=fold, after=after):
                body = tuple(map(self.copy, body))
                fold = fold and self.fold(fold)
                return replace(statement, body=body, fold=fold, after=tuple(map(self.copy, after)))
        raise InvalidIRError(f"{statement} cannot run on a GPU")

    def _new(self, temp: Temp) -> Temp:
        self._renamed.add(temp)
        return self.temp(temp)

    def _symbol(self, symbol: Symbol) -> Symbol:
        new = Symbol(symbol.name + self._suffix, symbol.low, symbol.high, symbol.extent)
        self._symbols[symbol] = new
        return new

    def _memory(self, memory: Memory) -> Memory:
        is_own = memory in self._renamed
        return replace(memory, name=memory.name + self._suffix) if is_own else memory

    def _size(self, size: Size) -> Size:
        return sizes.substitute(size, self._symbols)


class _Unroller:
    """Unrolls along a counter: copies, for each lane, the statements that depend on it."""

    def __init__(self, counter: Symbol, lanes: int) -> None:
        self.coarse = sizes.counter(counter.name, tasks.count([counter]) // lanes)
        self.lanes = [_Lane(f"_{n}", {counter: self.coarse * lanes + n}) for n in range(lanes)]

    def block(self, block: Block) -> Block:
        return tuple(copy for statement in block for copy in self._copies(statement))

    def sweep(self, sweep: Sweep) -> Sweep:
        body = self.block(sweep.body)
        folds = tuple(lane.fold(fold) for fold in sweep.folds for lane in self.lanes)
        return replace(sweep, body=body, folds=folds, after=self.block(sweep.after))

    def _copies(self, statement: Statement) -> Iterator[Statement]:
        if isinstance(statement, Reserve) or self.lanes[0].differs(tasks.reads(statement)):
            yield from (lane.copy(statement) for lane in self.lanes)
        else:
            yield statement
