"""Prints a launch as a kernel in the C++ that CUDA and HIP share, on top of csrc/gpu/gpu.h."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

from ingot.backends.c import elements, syntax
from ingot.backends.c.syntax import literal, memory_type, value_type
from ingot.backends.cpu.print_kernel import description, kernel_name
from ingot.backends.gpu import tasks
from ingot.backends.gpu.schedule import LaunchGrid, formulas
from ingot.backends.gpu.tasks import PART, TRIP, Step, Sweep, Task, Team
from ingot.ir import indexing, loops, sizes
from ingot.ir.dtypes import UNSIGNED, DType, item_size
from ingot.ir.functions import Combiner
from ingot.ir.graph import InvalidIRError
from ingot.ir.loops import (
    Apply,
    Define,
    Fold,
    For,
    Formula,
    Literal,
    Load,
    Locate,
    Memory,
    Move,
    Reserve,
    Store,
    Temp,
)
from ingot.ir.plan import Kernel
from ingot.ir.primitives import Check, Elementwise, Pointwise
from ingot.ir.sizes import Size, Symbol


@dataclass(frozen=True)
class Source:
    """A kernel. It takes its operands, its sizes, the fault record and its first site's number."""

    name: str
    text: str
    operands: tuple[Memory, ...]
    sizes: tuple[Symbol, ...]


def print_grid(
    kernel: Kernel, grid: LaunchGrid, stage: int, dynamic: Set[Symbol], is_2d: bool
) -> Source:
    """`is_2d` says that the grid has two axes, in which case its last few blocks may be idle."""
    inside = [x for task in grid.tasks for x in tasks.statements(task.steps)]
    used = {x for statement in inside for x in loops.uses(statement) if isinstance(x, Memory)}
    operands = sorted((x for x in used if not x.scratch), key=lambda x: (len(x.name), x.name))
    written = {x.memory for x in inside if isinstance(x, Store)}
    written |= {x.target for x in inside if isinstance(x, Move)}
    symbols = {s for task in grid.tasks for size in formulas(task) for s in sizes.symbols(size)}
    taken = sorted(symbols & dynamic, key=lambda symbol: symbol.name)
    index = "int64_t" if grid.is_wide else "int"
    parameters = [
        *(_pointer(x, is_written=x in written, may_alias=kernel.overwrites) for x in operands),
        *(f"{index} {syntax.size_name(symbol)}" for symbol in taken),
        "ig_fault *fault, int sites",
    ]
    located = frozenset(x.result for x in inside if isinstance(x, Locate))
    printer = _Printer(index, frozenset(taken), located)
    name, ops = kernel_name(kernel, stage), (node.op for node in kernel.body.nodes)
    functions = [op.function for op in ops if isinstance(op, Pointwise)]
    includes = '#include "gpu.h"\n'
    if any(x.is_special for x in functions):
        includes += '#include "special.h"\n'
    definitions = dict.fromkeys(x.definition for x in functions)
    head = f"IG_KERNEL {name}(\n    " + ",\n    ".join(parameters) + ")"
    function = syntax.function(head, printer.grid(grid, is_2d))
    parts = [includes, *filter(None, definitions), description(kernel), function]
    return Source(name, "\n".join(parts), tuple(operands), tuple(taken))


@dataclass(frozen=True)
class _Printer:
    index: str
    """The C type of indices."""
    dynamic: frozenset[Symbol]
    located: frozenset[Symbol]
    """Checked indices. One that was out of bounds is -1, and each access through it is skipped."""
    team: Team = field(default_factory=Team)
    writer: tuple[str, ...] = ()
    """The conditions under which this thread may write a result."""

    def grid(self, grid: LaunchGrid, is_2d: bool) -> Iterator[str]:
        row = f"({self.index})blockIdx.y * gridDim.x + " if is_2d else ""
        yield f"{self.index} block = {row}blockIdx.x;"
        *first, last = grid.tasks
        for task in first:
            blocks = self._size(task.blocks)
            yield from _braced(f"if (block < {blocks})", [*self._task(task), "return;"])
            yield f"block -= {blocks};"
        if is_2d:
            yield f"if (block >= {self._size(last.blocks)}) return;"
        yield from self._task(last)

    def _task(self, task: Task) -> Iterator[str]:
        team, units = task.team, tasks.count(task.counters)
        group = f"block / {team.parts}" if team.parts > 1 else "block"
        thread = "(int)threadIdx.x"
        within, member = f"{thread} % {team.per_block}", f"{thread} / {team.per_block}"
        if team.along_rows:
            within, member = f"{thread} / {team.size}", f"{thread} % {team.size}"
        yield f"const {self.index} slot = {group} * {team.per_block} + {within};"
        if team.parts > 1:
            yield f"const int {PART} = block % {team.parts};"
        if task.sweeps:
            yield f"const int member = {member};"
        unit, writer = "slot", list[str]()
        if units % team.per_block != 0 and team.size == 1:
            yield f"if (slot >= {self._size(units)}) return;"
        elif units % team.per_block != 0:
            # Teams past the end repeat the last unit, since every thread must reach each barrier.
            yield f"const bool live = slot < {self._size(units)};"
            yield f"const {self.index} unit = live ? slot : {self._size(units - 1)};"
            unit, writer = "unit", ["live"]
        yield from self._counters(task.counters, unit)
        in_sweeps = replace(self, team=team, writer=tuple(writer))
        if team.size > 1 and task.sweeps:
            writer.append("member == 0")  # Outside sweeps, all members compute the same.
        outside = replace(in_sweeps, writer=tuple(writer))
        for step in task.steps:
            yield from in_sweeps._sweep(step) if isinstance(step, Sweep) else outside._block([step])

    def _counters(self, counters: Sequence[Symbol], number: str) -> Iterator[str]:
        index = indexing.unflatten(sizes.variable(number), tasks.extents(counters))
        for counter, at in zip(counters, index, strict=True):
            yield f"const {self.index} {counter} = {self._size(at)};"

    def _sweep(self, sweep: Sweep) -> Iterator[str]:
        team, length = self.team, tasks.count(sweep.counters)
        first, step, stop = "member", team.size, self._size(length)
        if sweep.is_parted:
            first, step = f"{PART} * {team.size} + member", team.size * team.parts
        body = [*self._counters(sweep.counters, "at"), *self._block(sweep.body)]
        if sweep.after:
            yield from self._scan(sweep, body)
            return
        yield from map(self._start, sweep.folds)
        body += map(self._update, sweep.folds)
        if sweep.trips is None:
            yield from _braced(f"for ({self.index} at = {first}; at < {stop}; at += {step})", body)
        else:
            if length != sweep.trips * step:
                body = list(_braced(f"if (at < {stop})", body))
            yield "#pragma unroll"
            head = f"for (int {TRIP} = 0; {TRIP} < {sweep.trips}; {TRIP}++)"
            yield from _braced(head, [f"const {self.index} at = {TRIP} * {step} + member;", *body])
        for fold in sweep.folds if team.size > 1 else ():
            yield f"{fold.result} = {self._in_team(fold, fold.result)}.all;"

    def _scan(self, sweep: Sweep, body: Sequence[str]) -> Iterator[str]:
        """Members past the end repeat the last element, and do not store their totals."""
        stop, lines = self._size(tasks.count(sweep.counters)), list(body)
        for fold in sweep.folds:
            carry, sums, total = f"{fold.result}_carry", f"{fold.result}_sums", fold.result
            yield self._start(replace(fold, result=Temp(carry, total.dtype)))
            lines.append(f"const auto {sums} = {self._in_team(fold, fold.value)};")
            lines.append(self._assign(total, _combined(fold.combiner, carry, f"{sums}.own", total)))
            lines.append(f"{carry} = {_combined(fold.combiner, carry, f'{sums}.all', total)};")
        inside = replace(self, writer=(*self.writer, f"first + member < {stop}"))
        yield from _braced(
            f"for ({self.index} first = 0; first < {stop}; first += {self.team.size})",
            [
                f"const {self.index} at = ig_smaller(first + member, {stop} - 1);",
                *lines,
                *inside._block(sweep.after),
            ],
        )

    def _in_team(self, fold: Fold, value: Temp) -> str:
        shape = f"{self.team.size}, {self.team.spacing}"
        return f"ig_in_team<{shape}>({value}, {_lambda(fold.combiner, value)})"

    def _start(self, fold: Fold) -> str:
        dtype = fold.result.dtype
        identity = fold.combiner.identity(dtype)
        return f"{value_type(dtype)} {fold.result} = {literal(identity, dtype)};"

    def _update(self, fold: Fold) -> str:
        total = fold.result
        return f"{total} = {_combined(fold.combiner, total.name, fold.value.name, total)};"

    def _block(self, block: Iterable[Step]) -> Iterator[str]:
        for statement in block:
            if isinstance(statement, For):
                yield from self._loop(statement)
            else:
                yield self._statement(statement)

    def _loop(self, loop: For) -> Iterator[str]:
        counter, start, stop = loop.counter, self._size(loop.start), self._size(loop.stop)
        folds = [loop.fold] if loop.fold else []
        yield from map(self._start, folds)
        body = [*self._block(loop.body), *map(self._update, folds), *self._block(loop.after)]
        head = f"for ({self.index} {counter} = {start}; {counter} < {stop}; {counter}++)"
        yield from _braced(head, body)

    def _statement(self, statement: Step) -> str:
        match statement:
            case Literal(result, value):
                return self._assign(result, literal(value, result.dtype))
            case Formula(result, size) if result.dtype is DType.bool:
                return self._assign(result, f"{self._size(size)} >= 0")
            case Formula(result, size):
                return self._assign(result, f"({value_type(result.dtype)})({self._size(size)})")
            case Define(symbol, size):
                return f"const {self.index} {symbol} = {self._size(size)};"
            case Apply(result, op, operands, site):
                return self._assign(result, _applied(op, operands, site))
            case Locate(symbol, index, limit, wraps, site):
                wraps = wraps and index.dtype not in UNSIGNED
                given = f"(int64_t){index}, {self._size(limit)}, {int(wraps)}"
                return f"const {self.index} {symbol} = ig_locate({given}, fault, sites + {site});"
            case Reserve(memory, length):
                return f"alignas(16) {memory_type(memory.dtype)} {memory}[{length}] = {{}};"
            case Load(result, memory, address):
                place = f"{memory}[{self._size(address)}]"
                read = place if memory.scratch else f"ig_read(&{place})"
                text, valid = elements.scalar_load(read, memory.dtype), self._in_bounds(address)
                return self._assign(result, f"{' && '.join(valid)} ? {text} : 0" if valid else text)
            case Store(memory, address, value, combiner):
                text = _stored(f"{memory}[{self._size(address)}]", value, combiner)
                return (
                    text if memory.scratch else _if([*self.writer, *self._in_bounds(address)], text)
                )
            case Move(target, to, source, start, count):
                verb = "load" if target.scratch else "store"
                places = f"&{target}[{self._size(to)}], &{source}[{self._size(start)}]"
                conditions = [
                    *(() if target.scratch else self.writer),
                    *self._in_bounds(to + start),
                ]
                return _if(conditions, f"ig_{verb}<{count}>({places});")
        raise InvalidIRError(f"{statement} cannot run on a GPU")

    def _in_bounds(self, address: Size) -> list[str]:
        return sorted(f"{symbol} >= 0" for symbol in sizes.symbols(address) & self.located)

    def _assign(self, temp: Temp, text: str) -> str:
        return f"const {value_type(temp.dtype)} {temp} = {text};"

    def _size(self, size: Size) -> str:
        def name(symbol: Symbol) -> str:
            return syntax.size_name(symbol) if symbol in self.dynamic else symbol.name

        return syntax.size_text(size, name)


def _pointer(memory: Memory, is_written: bool, may_alias: bool) -> str:
    qualifier, pointer = "" if is_written else "const ", "*" if may_alias else "*__restrict__ "
    return f"{qualifier}{memory_type(memory.dtype)} {pointer}{memory}"


def _applied(op: Elementwise, operands: Sequence[Temp], site: int | None) -> str:
    texts = [operand.name for operand in operands]
    if isinstance(op, Check):
        return f"ig_nonzero({texts[0]}, fault, sites + {site})"
    if site is not None:
        texts[-1] = f"ig_nonzero({texts[-1]}, fault, sites + {site})"
    return elements.scalar_expression(op, texts, operands[-1].dtype, on_gpu=True)


def _stored(place: str, value: Temp, combiner: Combiner | None) -> str:
    if combiner is None:
        return elements.scalar_store(place, value.name, value.dtype)
    if combiner.name == "add" and item_size(value.dtype) >= 4:
        return f"ig_add(&{place}, {value});"
    return f"ig_update(&{place}, {value}, {_lambda(combiner, value)});"


def _combined(combiner: Combiner, left: str, right: str, like: Temp) -> str:
    op = Pointwise(combiner.function)
    return elements.scalar_expression(op, [left, right], like.dtype, on_gpu=True)


def _lambda(combiner: Combiner, like: Temp) -> str:
    kind = value_type(like.dtype)
    return f"[]({kind} a, {kind} b) -> {kind} {{ return {_combined(combiner, 'a', 'b', like)}; }}"


def _if(conditions: Sequence[str], statement: str) -> str:
    return f"if ({' && '.join(conditions)}) {statement}" if conditions else statement


def _braced(head: str, lines: Iterable[str]) -> Iterator[str]:
    yield from (f"{head} {{", *(f"  {line}" for line in lines), "}")
