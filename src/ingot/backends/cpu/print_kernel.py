"""Prints a kernel as C: a function that divides its work, one that does it, and their record."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

from ingot.backends.c import custom_calls, hot_calls, syntax
from ingot.backends.c.syntax import function, size_declarations, size_text
from ingot.backends.cpu.distribute import BEGIN, END
from ingot.backends.cpu.print_loops import print_loops, scratch_offsets
from ingot.backends.cpu.schedule import Scheduled
from ingot.backends.loops.build_loops import TILE, TILE_SYMBOLS, operand_memory
from ingot.ir import loops, sizes
from ingot.ir.custom import Custom
from ingot.ir.graph import Node
from ingot.ir.loops.verify import verify_loops
from ingot.ir.plan import Kernel
from ingot.ir.primitives import Constant, Full, Pointwise, View
from ingot.ir.sizes import Symbol
from ingot.ir.text import op_name

_DIVIDE = "static void {}_divide(const int64_t *sizes, int threads, ig_work *work)"
_RUN = "static int {}_run(const ig_call *call, int64_t begin, int64_t end, void *scratch)"
_EPILOGUE = (
    "static void {}_epilogue(const ig_call *call, const float *restrict tile, int64_t stride,\n"
    "    int64_t row, int64_t rows, int64_t column, int64_t columns)"
)
_OPERATORS_IN_A_NAME = 3
_LINES_IN_A_COMMENT = 6


@dataclass(frozen=True)
class KernelSource:
    name: str
    text: str
    hot_kernel: str | None
    headers: tuple[str, ...] = ()
    definitions: tuple[str, ...] = ()
    """The C that must precede it, once in each file."""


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
    memory = {TILE, *operand_memory(kernel).values()}
    verify_loops(scheduled.block, {*known, BEGIN, END, *TILE_SYMBOLS} | memory)
    body = list(_body(kernel, scheduled, known, slots))
    if not kernel.hot_node:
        body.append("return 0;")
    ops = [node.op for node in kernel.body.nodes]
    definitions = [op.function.definition for op in ops if isinstance(op, Pointwise)]
    hot_kernel, headers = None, list[str]()
    if isinstance(custom := ops[-1], Custom):
        body = list(custom_calls.call_lines(kernel.body.nodes[-1], custom, slots))
        headers, definitions = ["custom", "program"], [custom_calls.declaration(custom)]
    if node := kernel.hot_node:
        call = hot_calls.describe(node, kernel.orders)
        hot_kernel, headers = call.name, [call.name]
        parts = [function(_EPILOGUE.format(name), body), *_hot_call(kernel, call, name, slots)]
    else:
        work = {
            "units": scheduled.units,
            "cost": scheduled.cost,
            "scratch": scratch_offsets(scheduled.block)[1],
        }
        divide = [
            *size_declarations(work.values(), slots, "sizes"),
            "(void)threads;",
            f"*work = (ig_work){hot_calls.initializer_text(work)};",
        ]
        run = ["(void)begin, (void)end, (void)scratch;", *body]
        parts = [function(_DIVIDE.format(name), divide), function(_RUN.format(name), run)]
    parts.append(f"const ig_kernel IG_LINK_NAME({name}) = {{{name}_divide, {name}_run}};\n")
    text = description(kernel) + "\n" + "\n".join(parts)
    return KernelSource(name, text, hot_kernel, tuple(headers), tuple(filter(None, definitions)))


def _working_nodes(kernel: Kernel) -> list[Node]:
    working = [x for x in kernel.body.nodes if not isinstance(x.op, Constant | Full | View)]
    return sorted(working, key=lambda node: node is not kernel.hot_node)


def description(kernel: Kernel) -> str:
    body = kernel.body
    reads, writes = (", ".join(str(x.type) for x in side) for side in (body.params, body.results))
    origins = dict.fromkeys(str(x.origin) for x in _working_nodes(kernel) if x.origin.operator)
    return syntax.comment([f"({reads}) -> {writes}", *list(origins)[:_LINES_IN_A_COMMENT]])


def _body(
    kernel: Kernel, scheduled: Scheduled, known: Set[Symbol], slots: Mapping[str, int]
) -> Iterator[str]:
    used = {x for statement in loops.walk(scheduled.block) for x in loops.uses(statement)}
    for position, (value, memory) in enumerate(operand_memory(kernel).items()):
        if memory in used:
            kind = ("const " if value.node is None else "") + syntax.memory_type(memory.dtype)
            pointer = "*" if kernel.overwrites else "*restrict "
            yield f"{kind} {pointer}{memory} = call->operands[{position}];"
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


def _hot_call(
    kernel: Kernel, call: hot_calls.HotCall, name: str, slots: Mapping[str, int]
) -> Iterator[str]:
    kind, formulas = f"ig_{call.name}_shape", list(hot_calls.numbers(call.shape))
    fields = [f".{key} = {hot_calls.initializer_text(part)}," for key, part in call.shape.items()]
    if all(isinstance(size, int) for size in formulas):
        yield syntax.definition(f"static const {kind} {name}_shape", fields)
        divide, run, shape = ["(void)sizes;"], [], f"&{name}_shape"
    else:
        lines = [*size_declarations(formulas, slots, "sizes"), f"return ({kind}){{"]
        lines += [*(f"  {field}" for field in fields), "};"]
        yield function(f"static {kind} {name}_shape(const int64_t *sizes)", lines)
        declare = f"const {kind} shape = {name}_shape({{}});"
        divide, run, shape = [declare.format("sizes")], [declare.format("call->sizes")], "&shape"
    divide.append(f"ig_{call.name}_divide({shape}, threads, work);")
    yield function(_DIVIDE.format(name), [*_no_work_if_negative(kernel, slots), *divide])
    run += size_declarations((x[1] for x in call.operands if x), slots, "call->sizes")
    run.append(f"ig_{call.name}({shape},")
    for operand in call.operands:
        if operand is None:
            run.append("    NULL,")
            continue
        value, start = operand
        pointer = f"call->operands[{kernel.body.params.index(value)}]"
        moved = f"(const {syntax.memory_type(value.dtype)} *){pointer} + {size_text(start)}"
        run.append(f"    {pointer if start == 0 else moved},")
    run += [f"    {name}_epilogue, call, begin, end, scratch);", "return 0;"]
    yield function(_RUN.format(name), run)


def _no_work_if_negative(kernel: Kernel, slots: Mapping[str, int]) -> Iterator[str]:
    """Scratch is sized at samples of the sizes from data, which a run might stop at before."""
    assert kernel.hot_node
    extents = (
        x for value in (*kernel.hot_node.inputs, kernel.hot_node.output) for x in value.shape
    )
    doubtful = dict.fromkeys(x for x in extents if sizes.from_data(x) and not sizes.at_most(0, x))
    if doubtful:
        yield from size_declarations(doubtful, slots, "sizes")
        yield f"if ({' || '.join(f'{size_text(x)} < 0' for x in doubtful)}) return;"
