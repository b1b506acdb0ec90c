"""Prints the loop IR as C."""

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, replace

from ingot.backends.c import elements, syntax
from ingot.backends.c.syntax import literal, memory_type, value_type
from ingot.backends.cpu.cost import iteration_cost
from ingot.backends.cpu.lanes import MOST_LANES, VECTOR_DTYPES, Lanes
from ingot.ir import loops, sizes
from ingot.ir.dtypes import UNSIGNED, DType, item_size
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
)
from ingot.ir.plan import ALIGNMENT
from ingot.ir.primitives import Check, Pointwise
from ingot.ir.sizes import Extreme, Size, Symbol

_FEWEST_LANES = 4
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
            else:
                result = loops.result_of(statement)
                if isinstance(result, Temp | Symbol):
                    yield f"{self._declaration(result)} = {{0}};"
                yield from self._each_lane(lambda printer: printer._scalar(statement))  # noqa: B023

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
        if isinstance(statement, Apply):
            operands, dtype = map(self._whole, statement.operands), statement.operands[-1].dtype
            text = elements.vector_expression(statement.op, list(operands), dtype)
            yield f"{self._declaration(statement.result)} = {text};"
            return
        assert self.lanes and isinstance(statement, Load | Store)
        memory, stride = statement.memory, self.lanes.stride(statement)
        assert stride is not None
        pointer, step = f"&{memory}[{self._address(memory, statement.address)}]", self._size(stride)
        if isinstance(statement, Load):
            text = elements.vector_load(pointer, step, memory.dtype)
            yield f"{self._declaration(statement.result)} = {text};"
        else:
            yield elements.vector_store(pointer, step, self._whole(statement.value), memory.dtype)

    def _loop(self, loop: For) -> Iterator[str]:
        counter, stop, fold = loop.counter, self._size(loop.stop), loop.fold
        inner = replace(self, lanes=Lanes.of(loop)) if loop.vector else self
        step = f"{counter} += IG_LANES" if loop.vector else f"{counter}++"
        body = list(inner.block(loop.body))
        if loop.vector:
            left = f"(int)ig_smaller({stop} - {counter}, IG_LANES)"
            filled = math.gcd(_lanes_filled(loop.start), _lanes_filled(loop.stop))
            count = f"IG_LANES <= {filled} ? IG_LANES : {left}" if filled >= _FEWEST_LANES else left
            count = "IG_LANES" if filled == MOST_LANES else count
            body.insert(0, f"const int count = {count};")
        if _needs_polling(loop):
            body.insert(0, f"if (ig_is_stopped(call, {counter})) return 1;")
        if fold:
            before, update, finish = (self._vector_fold if loop.vector else self._serial_fold)(
                fold, inner
            )
            yield from before
            body += [*update, *inner.block(loop.after)]
        yield f"for (int64_t {counter} = {self._size(loop.start)}; {counter} < {stop}; {step}) {{"
        yield from (f"  {line}" for line in body)
        yield "}"
        yield from finish if fold else ()

    def _serial_fold(self, fold: Fold, inner: "_Printer") -> tuple[list[str], list[str], list[str]]:
        """A fold over a serial loop: what goes before the loop, into it, and after it."""
        total, op = fold.result, Pointwise(fold.combiner.function)
        start = literal(fold.combiner.identity(total.dtype), total.dtype)
        if self._varies(total) and total.dtype in VECTOR_DTYPES:
            text = elements.vector_expression(op, [total.name, fold.value.name], total.dtype)
            first = f"{self._declaration(total)} = {elements.splat(start, total.dtype)};"
            return [first], [f"{total} = {text};"], []

        def update(printer: _Printer) -> Iterator[str]:
            texts = [printer._element(total), printer._element(fold.value)]
            yield f"{texts[0]} = {elements.scalar_expression(op, texts, total.dtype)};"

        if not self._varies(total):
            return [self._assign(total, start)], list(update(self)), []
        before = [f"{self._declaration(total)} = {{0}};", f"IG_LIVE_LANES {total}[lane] = {start};"]
        return before, list(self._each_lane(update)), []

    def _vector_fold(self, fold: Fold, inner: "_Printer") -> tuple[list[str], list[str], list[str]]:
        """A fold over a vector loop. Masked lanes keep their partial results.

        Two accumulators take turns, so that an iteration need not wait for the one before.
        """
        total, dtype = fold.result, fold.result.dtype
        start = elements.splat(literal(fold.combiner.identity(dtype), dtype), dtype)
        parts, op = f"{total}_lanes", Pointwise(fold.combiner.function)
        combined = elements.vector_expression(op, [parts, inner._whole(fold.value)], dtype)
        select = "ig_select_integers" if dtype is DType.bool else "ig_select"
        kind, other, new = elements.vector_type(dtype), f"{total}_other", f"{total}_new"
        both = elements.vector_expression(op, [parts, other], dtype)
        return (
            [f"{kind} {parts} = {start}, {other} = {parts};"],
            [
                f"{kind} {new} = {select}(ig_first_lanes(count), {combined}, {parts});",
                f"{parts} = {other}, {other} = {new};",
            ],
            [self._assign(total, f"{fold.combiner.across_lanes}({both})")],
        )

    def _each_lane(self, lines: Callable[["_Printer"], Iterator[str]]) -> Iterator[str]:
        body = list(lines(replace(self, one_lane=True)))
        if len(body) == 1:
            yield f"IG_LIVE_LANES {body[0]}"
        else:
            yield from ("IG_LIVE_LANES {", *(f"  {line}" for line in body), "}")

    def _varies(self, variable: loops.Variable) -> bool:
        return self.lanes is not None and variable in self.lanes.varying

    def _declaration(self, variable: Temp | Symbol) -> str:
        dtype = variable.dtype if isinstance(variable, Temp) else DType.int64
        if not self._varies(variable):
            return f"{value_type(dtype)} {variable}"
        if dtype in VECTOR_DTYPES:
            return f"{elements.vector_type(dtype)} {variable}"
        return f"{value_type(dtype)} {variable}[IG_LANES]"

    def _assign(self, variable: Temp | Symbol, text: str) -> str:
        if not self.one_lane:
            return f"{self._declaration(variable)} = {text};"
        is_mask = isinstance(variable, Temp) and variable.dtype is DType.bool
        return f"{variable}[lane] = -({text});" if is_mask else f"{variable}[lane] = {text};"

    def _element(self, temp: Temp) -> str:
        if not self._varies(temp):
            return temp.name
        return f"({temp}[lane] & 1)" if temp.dtype is DType.bool else f"{temp}[lane]"

    def _whole(self, temp: Temp) -> str:
        return temp.name if self._varies(temp) else elements.splat(temp.name, temp.dtype)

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
