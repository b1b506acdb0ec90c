"""Prints the calls of hot kernels: one with its epilogue, or the stages of a chain."""

from collections.abc import Iterator, Mapping, Sequence

from ingot.backends.c import syntax, vectors
from ingot.backends.c.hot_calls import HotCall, initializer_text
from ingot.backends.c.syntax import DIVIDE, RUN, function, size_declarations, size_text
from ingot.backends.cpu.simple_epilogue import SimpleEpilogue
from ingot.backends.loops.build_loops import operand_memory
from ingot.ir import sizes
from ingot.ir.chains import Stage
from ingot.ir.dtypes import DType
from ingot.ir.graph import Value
from ingot.ir.plan import Kernel


def print_hot_call(
    kernel: Kernel,
    call: HotCall,
    simple: SimpleEpilogue | None,
    name: str,
    slots: Mapping[str, int],
    by_bands: bool,
) -> Iterator[str]:
    """Prints the functions that divide and run it. With `by_bands`, the second takes rows."""
    record, kind = call.record, call.record.shape.name
    fields = [f".{key} = {initializer_text(part)}," for key, part in call.shape.items()]
    if all(isinstance(size, int) for size in call.numbers):
        yield syntax.definition(f"static const {kind} {name}_shape", fields)
        divide, run, shape = ["(void)sizes;"], [], f"&{name}_shape"
    else:
        lines = [*size_declarations(call.numbers, slots, "sizes"), f"return ({kind}){{"]
        lines += [*(f"  {field}" for field in fields), "};"]
        yield function(f"static {kind} {name}_shape(const int64_t *sizes)", lines)
        declare = f"const {kind} shape = {name}_shape({{}});"
        divide, run, shape = [declare.format("sizes")], [declare.format("call->sizes")], "&shape"
    divide.append(f"ig_{record.name}_divide({shape}, cpu, work);")
    yield function(DIVIDE.format(name), [*_no_work_if_negative(kernel, slots), *divide])
    formulas = [*(start for _, start in call.operands), *(simple.formulas if simple else ())]
    run += size_declarations(formulas, slots, "call->sizes")
    epilogue = f"{name}_epilogue, call"
    if simple:
        run += [
            *_simple(kernel, simple, record.real),
            "ig_call own = *call;",
            "own.simple = &simple;",
        ]
        plain = f"ig_simple_epilogue_{vectors.suffix(record.real)}"
        epilogue = f"{'ig_byte_epilogue' if simple.is_bytes else plain}, &own"
    run.append(f"ig_{record.name}{'_band' if by_bands else ''}({shape},")
    for value, start in call.operands:
        pointer = f"call->operands[{kernel.body.params.index(value)}]"
        moved = f"(const {syntax.memory_type(value.dtype)} *){pointer} + {size_text(start)}"
        run.append(f"    {pointer if start == 0 else moved},")
    run += ["    NULL,"] * (len(record.operands) - len(call.operands))
    run += [f"    {epilogue}, begin, end, scratch);", "return 0;"]
    yield function(RUN.format(name), run)


def _simple(kernel: Kernel, simple: SimpleEpilogue, real: DType) -> Iterator[str]:
    memories = list(operand_memory(kernel).values())
    kind = "ig_byte_simple" if simple.is_bytes else f"ig_simple_{vectors.suffix(real)}"
    yield f"const {kind} simple = {{"
    for name, (memory, start) in simple.places.items():
        pointer = f"call->operands[{memories.index(memory)}]"
        moved = f"({syntax.memory_type(memory.dtype)} *){pointer} + {size_text(start)}"
        yield f"  .{name} = {pointer if start == 0 else moved},"
    low, high = (syntax.literal(bound, real) for bound in (simple.low, simple.high))
    fields = f".stride = {size_text(simple.stride)}, .low = {low}, .high = {high}"
    yield f"  .floats = {{{fields}}}," if simple.is_bytes else f"  {fields},"
    yield "};"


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


def print_chain(
    chain: Kernel, stages: Mapping[str, Stage], name: str, slots: Mapping[str, int]
) -> Iterator[str]:
    """Prints the functions that divide and run a chain. `stages` are by their printed names."""
    geometries = [vars(stage.bands) for stage in stages.values()]
    rows = [
        f"{{{{{own}_divide, {own}_run}}, {_operands(chain, stage)}, {initializer_text(geometry)}}},"
        for (own, stage), geometry in zip(stages.items(), geometries, strict=True)
    ]
    formulas = [size for geometry in geometries for size in geometry.values()]
    arguments = f"stages, {len(rows)}"
    if all(isinstance(size, int) for size in formulas):
        yield syntax.definition(f"static const ig_stage {name}_stages[]", rows)
        divide, run, arguments = [], [], f"{name}_{arguments}"
    else:
        table = syntax.definition("const ig_stage stages[]", rows).splitlines()
        divide = [*size_declarations(formulas, slots, "sizes"), *table]
        run = [*size_declarations(formulas, slots, "call->sizes"), *table]
    divide.append(f"ig_chain_divide({arguments}, sizes, cpu, work);")
    yield function(DIVIDE.format(name), divide)
    run += [f"ig_chain({arguments}, call, begin, end, scratch);", "return 0;"]
    yield function(RUN.format(name), run)


def _operands(chain: Kernel, stage: Stage) -> str:
    outer: Sequence[Value] = chain.body.params + chain.body.results

    def source(value: Value) -> str:
        if value not in chain.windows:
            return str(outer.index(value))
        return "IG_OWN_WINDOW" if value is stage.operands[-1] else "IG_EARLIER_WINDOW"

    return f"{len(stage.operands)}, {{{', '.join(map(source, stage.operands))}}}"
