"""Prints the loop IR as C."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

from ingot.backends.c import elements, syntax, vectors
from ingot.backends.c.syntax import literal, memory_type, value_type
from ingot.backends.c.vectors import Vector
from ingot.backends.cpu import print_folds
from ingot.backends.cpu.cost import iteration_cost
from ingot.backends.cpu.lanes import MOST_LANES, Lanes
from ingot.backends.cpu.print_folds import FoldLines
from ingot.ir import loops, sizes
from ingot.ir.dtypes import UNSIGNED, DType, item_size
from ingot.ir.functions import FUNCTIONS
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
    Prefetch,
    Reserve,
    Sort,
    Statement,
    Store,
    Temp,
    Transpose,
)
from ingot.ir.plan import ALIGNMENT
from ingot.ir.primitives import Check, Pointwise
from ingot.ir.sizes import Extreme, Size, Symbol

_FEWEST_LANES = 4
_SHORTEST_RUN = 8
_COSTLY_ITERATION = 1 << 15
"""From this many cycles for an iteration, the cost of a poll is lost in it."""
_LONG_REDUCTION = 1 << 27
"""The cycles that may pass between two polls. It equals IG_SLICE_COST."""


def scratch_offsets(block: Block) -> tuple[dict[Memory, Size], Size]:
    """Where each reserved row starts in a thread's scratch memory, and the bytes of them all."""
    loops_in_lanes = (x for x in loops.walk(block) if isinstance(x, For) and x.vector)
    widened = {variable for loop in loops_in_lanes for variable in Lanes.of(loop).varying}
    offsets: dict[Memory, Size] = {}
    end: Size = 0
    for statement in loops.walk(block):
        if isinstance(statement, Reserve):
            memory = statement.result
            width = item_size(memory.dtype) * (MOST_LANES if memory in widened else 1)
            offsets[memory] = end
            end += sizes.ceil_divide(statement.length * width, ALIGNMENT) * ALIGNMENT
    return offsets, end


def _needs_polling(loop: For) -> bool:
    """Whether a reduction must poll for interruption, which otherwise comes between units."""
    if not loop.fold or loop.vector:
        return False
    each, trips = sizes.bounds(iteration_cost(loop))[1], sizes.bounds(loop.extent)[1]
    return each >= _COSTLY_ITERATION and each * trips >= _LONG_REDUCTION


def _stride_of_runs(load: Load, lanes: Lanes) -> int | None:
    """None where a wrap comes so often that hardly any vector is without one."""
    is_broken = any(sizes.at_most(x, _SHORTEST_RUN - 1) for x in lanes.periods(load))
    return None if is_broken else lanes.usual_stride(load)


def print_loops(block: Block, outside: Set[Symbol]) -> Iterator[str]:
    """Prints a block. `outside` holds the symbols that come from the array of sizes."""
    return _Printer(frozenset(outside), scratch_offsets(block)[0]).block(block)


@dataclass(frozen=True)
class _Printer:
    outside: frozenset[Symbol]
    scratch: dict[Memory, Size]
    lanes: Lanes | None = None
    one_lane: bool = False
    """Whether expressions are printed for the lane `lane`, not for a whole vector."""

    def block(self, block: Block) -> Iterator[str]:
        for statement in block:
            if isinstance(statement, For):
                yield from self._loop(statement)
            elif isinstance(statement, Prefetch):
                yield f"IG_PREFETCH({statement.memory}, {self._size(statement.address)});"
            elif not self.lanes or not self.lanes.touch(statement):
                yield from self._scalar(statement)
            elif self.lanes.has_vector_form(statement):
                yield from self._vector(statement)
            elif isinstance(statement, Load) and (stride := _stride_of_runs(statement, self.lanes)):
                yield from self._piecewise_load(statement, stride)
            elif isinstance(statement, Load) and item_size(statement.memory.dtype) == 4:
                yield self._gather(statement)
            else:
                yield from self._by_lanes(statement)

    def _piecewise_load(self, load: Load, stride: int) -> Iterator[str]:
        result = load.result
        last = replace(self, one_lane=True)._size(load.address)
        whole = vectors.load(f"&{load.memory}[first]", str(stride), load.memory.dtype)
        *gathering, _ = self._by_lanes(load)
        gathered = vectors.from_lanes(f"{result}_lanes", result.dtype)
        yield vectors.definition(result.name, result.dtype, vectors.splat("0", result.dtype))
        yield "{"
        yield f"  const int64_t first = {self._size(load.address)}, lane = count - 1;"
        yield f"  if ({last} == first + lane * {stride}) {{"
        yield f"    {vectors.assignment(result.name, result.dtype, whole)}"
        yield "  } else {"
        yield from (f"    {line}" for line in gathering)
        yield f"    {vectors.assignment(result.name, result.dtype, gathered)}"
        yield "  }"
        yield "}"

    def _gather(self, load: Load) -> str:
        address = replace(self, one_lane=True)._address(load.memory, load.address)
        lanes = f"IG_GATHERED({load.memory}[{address}])"
        return vectors.definition(load.result.name, load.result.dtype, [lanes])

    def _by_lanes(self, statement: Statement) -> Iterator[str]:
        """Results go through an array, since writing one lane of a vector is slow."""
        result = loops.result_of(statement)
        if isinstance(result, Symbol):
            yield f"int64_t {result}[IG_LANES] = {{0}};"
        elif isinstance(result, Temp):
            yield f"{vectors.lane_type(result.dtype)} {result}_lanes[IG_LANES] = {{0}};"
        body = list(replace(self, one_lane=True)._scalar(statement))
        if len(body) == 1:
            yield f"IG_LIVE_LANES {body[0]}"
        else:
            yield from ("IG_LIVE_LANES {", *(f"  {line}" for line in body), "}")
        if isinstance(result, Temp):
            value = vectors.from_lanes(f"{result}_lanes", result.dtype)
            yield vectors.definition(result.name, result.dtype, value)

    def _scalar(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Literal(result, value):
                yield self._assign(result, literal(value, result.dtype))
            case Formula(result, size) if result.dtype is DType.bool:
                yield self._assign(result, f"{self._size(size)} >= 0")
            case Formula(result, size):
                yield self._assign(result, f"({value_type(result.dtype)})({self._size(size)})")
            case Define(symbol, size):
                yield self._assign(symbol, self._size(size))
            case Load(result, memory, address):
                place = f"{memory}[{self._address(memory, address)}]"
                yield self._assign(result, elements.scalar_load(place, memory.dtype))
            case Store(memory, address, value, combiner):
                place, text = f"{memory}[{self._address(memory, address)}]", self._element(value)
                if combiner:
                    both = [f"({elements.scalar_load(place, memory.dtype)})", text]
                    op = Pointwise(combiner.function)
                    text = elements.scalar_expression(op, both, memory.dtype)
                yield elements.scalar_store(place, text, memory.dtype)
            case Reserve(memory):
                kind, offset = memory_type(memory.dtype), self._size(self.scratch[memory])
                yield f"{kind} *restrict {memory} = ({kind} *)((char *)scratch + {offset});"
            case Sort(memory, count, first, keep):
                yield f"ig_sort({memory}, {', '.join(map(self._size, (count, first, keep)))});"
            case Transpose(target, source, start, stride, rows, columns):
                arguments = f"{target}, &{source}[{self._size(start)}]"
                sides = ", ".join(map(self._size, (stride, rows, columns)))
                yield f"ig_transpose_tile_{item_size(source.dtype)}({arguments}, {sides});"
            case Apply(result, op, operands, site):
                texts = [self._element(operand) for operand in operands]
                if site is not None:
                    fault = "IG_FAULT_CHECK" if isinstance(op, Check) else "IG_FAULT_DIVISION"
                    yield f"if (!{texts[-1]}) return ig_fail_at(call, {site}, {fault}, 0, 0);"
                text = elements.scalar_expression(op, texts, operands[-1].dtype)
                yield self._assign(result, text)
            case Locate(symbol, index, limit, wraps, site):
                given, bound = f"(int64_t){self._element(index)}", self._size(limit)
                wraps = wraps and index.dtype not in UNSIGNED
                yield self._assign(
                    symbol, f"{given} + ({given} < 0 ? {bound} : 0)" if wraps else given
                )
                yield f"if ((uint64_t){self._size(symbol)} >= (uint64_t)({bound}))"
                yield f"  return ig_fail_at(call, {site}, IG_FAULT_INDEX, {given}, {bound});"

    def _vector(self, statement: Statement) -> Iterator[str]:
        assert self.lanes
        match statement:
            case Apply(result, Check(), (truth,), site):
                yield f"if (ig_any(~{truth} & ig_first_lanes(count)))"
                yield f"  return ig_fail_at(call, {site}, IG_FAULT_CHECK, 0, 0);"
                yield f"__attribute__((unused)) ig_mask {result} = {truth};"
            case Apply(result, op, operands):
                value = vectors.expression(op, [*map(self._whole, operands)], operands[-1].dtype)
                yield vectors.definition(result.name, result.dtype, value)
            case Formula(result, size):
                yield vectors.definition(result.name, result.dtype, self._ramp(size, result.dtype))
            case Locate():
                yield from self._locate(statement)
            case Load(result, memory, _, before, after):
                value = vectors.load(*self._strided(statement), memory.dtype, before, after)
                yield vectors.definition(result.name, result.dtype, value)
            case Store(value=given, streams=True):
                (value,) = self._whole(given)
                yield f"ig_stream_first({self._strided(statement)[0]}, {value}, count);"
            case Store(memory, _, given, combiner):
                place, value = self._strided(statement), self._whole(given)
                if combiner:
                    both = [vectors.variable(old := f"{given}_in_{memory}", given.dtype), value]
                    yield vectors.definition(old, given.dtype, vectors.load(*place, memory.dtype))
                    value = vectors.expression(Pointwise(combiner.function), both, memory.dtype)
                yield vectors.store(*place, value, memory.dtype)

    def _strided(self, access: Load | Store) -> tuple[str, str]:
        """A pointer to the first lane's element, and the stride."""
        stride = self.lanes.stride(access) if self.lanes else None
        assert stride is not None
        address = self._address(access.memory, access.address)
        return f"&{access.memory}[{address}]", self._size(stride)

    def _ramp(self, size: Size, dtype: DType) -> Vector:
        slope = self.lanes.slope(size) if self.lanes else None
        assert slope is not None
        low, high = sizes.bounds(size)
        counted = DType.int32 if low >= -(2**31) and high < 2**31 else DType.int64
        numbers = vectors.ramp(self._size(size), self._size(slope), counted)
        if dtype is not DType.bool:
            return vectors.cast(numbers, counted, dtype)
        at_most = Pointwise(FUNCTIONS["le"])
        return vectors.expression(at_most, [vectors.splat("0", counted), numbers], counted)

    def _locate(self, locate: Locate) -> Iterator[str]:
        symbol, index, bound = locate.result, locate.index, self._size(locate.limit)
        wide = ", ".join(vectors.cast(self._whole(index), index.dtype, DType.int64))
        wraps = int(locate.wraps and index.dtype not in UNSIGNED)
        given = replace(self, one_lane=True)._element(index)
        yield f"int64_t {symbol}[IG_LANES];"
        yield "{"
        yield f"  int lane = ig_locate({symbol}, {wide}, {bound}, {wraps}, count);"
        yield "  if (lane >= 0)"
        yield f"    return ig_fail_at(call, {locate.site}, IG_FAULT_INDEX, {given}, {bound});"
        yield "}"

    def _loop(self, loop: For) -> Iterator[str]:
        counter, stop, fold = loop.counter.name, self._size(loop.stop), loop.fold
        inner = replace(self, lanes=Lanes.of(loop)) if loop.vector else self
        body = list(inner.block(loop.body))
        if loop.overlaps:
            first = f"const int64_t {counter} = ig_smaller({counter}_next, {stop} - IG_LANES);"
            body, counter = [first, "const int count = IG_LANES;", *body], f"{counter}_next"
        elif loop.vector:
            left = f"(int)ig_smaller({stop} - {counter}, IG_LANES)"
            filled = math.gcd(_lanes_filled(loop.start), _lanes_filled(loop.stop))
            count = f"IG_LANES <= {filled} ? IG_LANES : {left}" if filled >= _FEWEST_LANES else left
            count = "IG_LANES" if filled == MOST_LANES else count
            body.insert(0, f"const int count = {count};")
        if _needs_polling(loop):
            body.insert(0, f"if (ig_is_stopped(call, {counter})) return 1;")
        lines = self._fold(loop, fold, inner) if fold else FoldLines([], [], [])
        yield from lines.before
        body += [*lines.update, *inner.block(loop.after)]
        step = f"{counter} += IG_LANES" if loop.vector else f"{counter}++"
        if loop.unroll > 1:
            yield f"#pragma GCC unroll {loop.unroll}"
        yield f"for (int64_t {counter} = {self._size(loop.start)}; {counter} < {stop}; {step}) {{"
        yield from (f"  {line}" for line in body)
        yield "}"
        if any(isinstance(x, Store) and x.streams for x in loop.body):
            yield "ig_end_streaming();"
        yield from lines.after

    def _fold(self, loop: For, fold: Fold, inner: "_Printer") -> FoldLines:
        total, dtype, start = fold.result, fold.result.dtype, print_folds.identity(fold)
        if loop.vector:
            printer = print_folds.scan if loop.after else print_folds.reduction
            return printer(fold, inner._whole(fold.value))
        if self._varies(total):
            first = vectors.definition(total.name, dtype, vectors.splat(start, dtype))
            both = print_folds.combined(fold, self._whole(total), self._whole(fold.value))
            return FoldLines([first], [vectors.assignment(total.name, dtype, both)], [])
        op, texts = Pointwise(fold.combiner.function), [total.name, fold.value.name]
        update = f"{total} = {elements.scalar_expression(op, texts, dtype)};"
        return FoldLines([self._assign(total, start)], [update], [])

    def _varies(self, variable: loops.Variable) -> bool:
        return self.lanes is not None and variable in self.lanes.varying

    def _assign(self, variable: Temp | Symbol, text: str) -> str:
        if isinstance(variable, Symbol):
            return (
                f"{variable}[lane] = {text};" if self.one_lane else f"int64_t {variable} = {text};"
            )
        if not self.one_lane:
            return f"{value_type(variable.dtype)} {variable} = {text};"
        text = f"-({text})" if variable.dtype is DType.bool else text
        return f"{variable}_lanes[lane] = {text};"

    def _element(self, temp: Temp) -> str:
        if not self._varies(temp):
            return temp.name
        text = vectors.lane(temp.name, temp.dtype)
        return f"({text} & 1)" if temp.dtype is DType.bool else text

    def _whole(self, temp: Temp) -> Vector:
        return (vectors.variable if self._varies(temp) else vectors.splat)(temp.name, temp.dtype)

    def _size(self, size: Size) -> str:
        def name(symbol: Symbol) -> str:
            if symbol in self.outside:
                return syntax.size_name(symbol)
            if not self.lanes or not self.one_lane or not self._varies(symbol):
                return symbol.name
            return f"({symbol} + lane)" if symbol == self.lanes.counter else f"{symbol}[lane]"

        return syntax.size_text(size, name)

    def _address(self, memory: Memory, address: Size) -> str:
        if not self._varies(memory):
            return self._size(address)
        return self._size(address * MOST_LANES) + (" + lane" if self.one_lane else "")


def _lanes_filled(size: Size) -> int:
    """The largest number of lanes that `size` is sure to be a multiple of."""

    def of_atom(atom: sizes.Atom) -> int:
        return math.gcd(*map(_lanes_filled, atom.operands)) if isinstance(atom, Extreme) else 1

    terms = sizes.terms(size).items()
    return math.gcd(MOST_LANES, *(n * math.prod(map(of_atom, atoms)) for atoms, n in terms))
