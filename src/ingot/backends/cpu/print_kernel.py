"""Prints a kernel as C: a function that divides its work, one that does it, and their record."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace

from ingot.backends.c import custom_calls, syntax
from ingot.backends.c.hot_calls import HotCall, describe, initializer_text
from ingot.backends.c.syntax import DIVIDE, RUN, function, size_declarations
from ingot.backends.cpu.distribute import BEGIN, END, UNITS
from ingot.backends.cpu.print_hot import print_chain, print_hot_call
from ingot.backends.cpu.print_loops import print_loops, scratch_offsets
from ingot.backends.cpu.schedule import Scheduled
from ingot.backends.loops.build_loops import TILE_SYMBOLS, TILES, operand_memory
from ingot.ir import loops, sizes
from ingot.ir.custom import Custom
from ingot.ir.graph import Node
from ingot.ir.hot import HotOp, Option
from ingot.ir.hot.records import EPILOGUE_OPTIONS
from ingot.ir.loops.verify import verify_loops
from ingot.ir.plan import Kernel
from ingot.ir.primitives import Constant, Full, Pointwise, View
from ingot.ir.sizes import Symbol
from ingot.ir.text import op_name

_EPILOGUE = (
    "static void {}_epilogue(const ig_call *call, const {} *restrict tile, int64_t stride,\n"
    "    int64_t row, int64_t rows, int64_t column, int64_t columns)"
)
_OPERATORS_IN_A_NAME = 3
_LINES_IN_A_COMMENT = 6


@dataclass(frozen=True)
class KernelSource:
    name: str
    text: str
    hot_calls: tuple[HotCall, ...] = ()
    headers: tuple[str, ...] = ()
    definitions: tuple[str, ...] = ()
    """The C that must precede it, once in each file."""

    @property
    def options(self) -> frozenset[Option]:
        return frozenset().union(*(call.options for call in self.hot_calls))

    def files(self, options: Set[Option]) -> tuple[str, ...]:
        """The hand-written C files that it calls, in a library with these options."""
        driver = ["chain"] if "chain" in self.headers else []
        return (*driver, *(x for call in self.hot_calls for x in call.record.files(options)))


def kernel_name(kernel: Kernel, number: int | str) -> str:
    def short(node: Node) -> str:
        parts = node.origin.operator.replace("::", ".").split(".")
        return parts[1].strip("_") if len(parts) > 1 else op_name(node.op)

    operators = list(dict.fromkeys(map(short, _working_nodes(kernel))))
    return syntax.identifier("_".join([f"k{number}", *operators[:_OPERATORS_IN_A_NAME]]))


def print_kernel(
    kernel: Kernel, scheduled: Scheduled, name: str, known: Set[Symbol], slots: Mapping[str, int]
) -> KernelSource:
    """Prints one kernel. `known` has the symbols in the array of sizes, at their `slots`."""
    ops = [node.op for node in kernel.body.nodes]
    definitions = [op.function.definition for op in ops if isinstance(op, Pointwise)]
    calls: list[HotCall] = []
    headers: list[str] = []
    parts: list[str] = []

    def add_hot_call(kernel: Kernel, epilogue: Scheduled, name: str, by_bands: bool) -> None:
        assert kernel.hot_node
        call = describe(kernel.hot_node, kernel.orders)
        used = {epilogue.simple.option} if epilogue.simple else set()
        call = replace(call, options=call.options - EPILOGUE_OPTIONS | used)
        if not epilogue.simple:
            head = _EPILOGUE.format(name, syntax.memory_type(call.record.real))
            parts.append(function(head, _body(kernel, epilogue, known, slots)))
        calls.append(call)
        parts.extend(print_hot_call(kernel, call, epilogue.simple, name, slots, by_bands))

    def add_loops(kernel: Kernel, scheduled: Scheduled, name: str) -> None:
        lines = [*_body(kernel, scheduled, known, slots), "return 0;"]
        parts.extend(_own_functions(scheduled, name, lines, slots))

    if kernel.windows:
        stages = {f"{name}_stage{at}": stage for at, (stage, _) in enumerate(scheduled.stages)}
        for own, (stage, its_loops) in zip(stages, scheduled.stages, strict=True):
            if stage.kernel.hot_node:
                add_hot_call(stage.kernel, its_loops, own, by_bands=True)
            else:
                add_loops(stage.kernel, its_loops, own)
        parts += print_chain(kernel, stages, name, slots)
        headers = ["chain", "hot_kernels"]
    elif kernel.hot_node:
        add_hot_call(kernel, scheduled, name, by_bands=False)
        headers = ["hot_kernels"]
    elif isinstance(custom := ops[-1], Custom):
        body = custom_calls.call_lines(kernel.body.nodes[-1], custom, slots)
        parts += _own_functions(scheduled, name, body, slots)
        headers, definitions = ["custom", "program"], [custom_calls.declaration(custom)]
    else:
        add_loops(kernel, scheduled, name)
    text = description(kernel) + "\n" + "\n".join([*parts, syntax.kernel_record(name, name)])
    return KernelSource(name, text, (*calls,), (*headers,), (*filter(None, definitions),))


def _own_functions(
    scheduled: Scheduled, name: str, body: Iterable[str], slots: Mapping[str, int]
) -> Iterator[str]:
    """The functions that divide and run a kernel that calls no hot kernel."""
    scratch = scratch_offsets(scheduled.block)[1]
    work = {"units": scheduled.units, "cost": scheduled.cost, "scratch": scratch}
    divide = [*size_declarations(work.values(), slots, "sizes"), "(void)cpu;"]
    divide.append(f"*work = (ig_work){initializer_text(work)};")
    if scheduled.has_unit_per_thread and scheduled.units != 1:
        divide.append("work->units = ig_smaller(work->units, cpu->threads);")
    yield function(DIVIDE.format(name), divide)
    yield function(RUN.format(name), ["(void)begin, (void)end, (void)scratch;", *body])


def _working_nodes(kernel: Kernel) -> list[Node]:
    working = [x for x in kernel.body.nodes if not isinstance(x.op, Constant | Full | View)]
    return sorted(working, key=lambda node: not isinstance(node.op, HotOp))


def description(kernel: Kernel) -> str:
    body = kernel.body
    reads, writes = (", ".join(str(x.type) for x in side) for side in (body.params, body.results))
    origins = dict.fromkeys(str(x.origin) for x in _working_nodes(kernel) if x.origin.operator)
    return syntax.comment([f"({reads}) -> {writes}", *list(origins)[:_LINES_IN_A_COMMENT]])


def _body(
    kernel: Kernel, scheduled: Scheduled, known: Set[Symbol], slots: Mapping[str, int]
) -> Iterator[str]:
    operands = operand_memory(kernel)
    symbols = {*known, BEGIN, END, UNITS, *TILE_SYMBOLS}
    verify_loops(scheduled.block, {*symbols, *TILES.values(), *operands.values()})
    used = {x for statement in loops.walk(scheduled.block) for x in loops.uses(statement)}
    for position, (value, memory) in enumerate(operands.items()):
        if memory in used:
            kind = ("const " if value.node is None else "") + syntax.memory_type(memory.dtype)
            pointer = "*" if kernel.overwrites else "*restrict "
            yield f"{kind} {pointer}{memory} = call->operands[{position}];"
    if UNITS in used:
        yield f"const int64_t {UNITS} = call->work->units;"
    offsets = scratch_offsets(scheduled.block)[0].values()
    # The length of a row is only needed for the offset of the next.
    printed = [
        *(
            x
            for s in loops.walk(scheduled.block)
            if not isinstance(s, loops.Reserve)
            for x in loops.formulas(s)
        ),
        *offsets,
    ]
    outside = {symbol for size in printed for symbol in sizes.symbols(size) if symbol in known}
    yield from size_declarations(outside, slots, "call->sizes")
    yield from print_loops(scheduled.block, outside)
