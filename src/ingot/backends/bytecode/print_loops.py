"""Prints the loops of the generic kernels, from the same templates as compiled kernels use."""

from collections.abc import Iterator

from ingot.backends.bytecode import kernel_table
from ingot.backends.bytecode.kernel_table import MapLoop, RowLoop
from ingot.backends.c import elements, vectors
from ingot.backends.c.syntax import function, literal, memory_type, value_type
from ingot.ir.dtypes import HALVES, INTEGERS, DType
from ingot.ir.primitives import Pointwise

_COMPACT = HALVES | {DType.float32, DType.bool}
_COSTLY = 16


def map_loop(loop: MapLoop, symbol: str) -> str:
    lines = [
        f"const {memory_type(dtype)} *in{at} = from[{at}];"
        for at, dtype in enumerate(loop.operands)
    ]
    lines.append(f"{memory_type(loop.result)} *out = to;")
    if _is_worth_vectors(loop):
        head, body = "IG_EACH_VECTOR {", _vector_body(loop)
    else:
        head, body = "for (int i = 0; i < length; i++) {", _scalar_body(loop)
    lines += [head, *(f"  {line}" for line in body), "}", "return 0;"]
    return function(f"int {symbol}(IG_MAP_PARAMETERS)", lines)


def _is_worth_vectors(loop: MapLoop) -> bool:
    """Most loops in other dtypes work on indices, and vectors would triple their size."""
    is_compact = {loop.result, *loop.operands} <= _COMPACT
    is_costly = isinstance(loop.op, Pointwise) and loop.op.function.cost >= _COSTLY
    return (is_compact or is_costly) and vectors.has_form(loop.op, loop.dtype)


def _vector_body(loop: MapLoop) -> Iterator[str]:
    for at, dtype in enumerate(loop.operands):
        yield vectors.definition(f"x{at}", dtype, vectors.load(f"&in{at}[i]", "1", dtype))
    operands = list(map(vectors.variable, _names(loop), loop.operands))
    yield vectors.store(
        "&out[i]", "1", vectors.expression(loop.op, operands, loop.dtype), loop.result
    )


def _scalar_body(loop: MapLoop) -> Iterator[str]:
    for at, dtype in enumerate(loop.operands):
        yield f"{value_type(dtype)} x{at} = {elements.scalar_load(f'in{at}[i]', dtype)};"
    if loop == kernel_table.CHECK:
        yield "if (!x0) return ig_fail(call, IG_FAULT_CHECK, 0, 0);"
    elif isinstance(loop.op, Pointwise) and loop.op.function.divides and loop.dtype in INTEGERS:
        yield "if (!x1) return ig_fail(call, IG_FAULT_DIVISION, 0, 0);"
    result = elements.scalar_expression(loop.op, _names(loop), loop.dtype)
    yield f"{value_type(loop.result)} y = {result};"
    if loop in (kernel_table.LOCATE, kernel_table.LOCATE_WRAPPING):
        yield "if ((uint64_t)y >= (uint64_t)x1) return ig_fail(call, IG_FAULT_INDEX, x0, x1);"
    yield elements.scalar_store("out[i]", "y", loop.result)


def _names(loop: MapLoop) -> list[str]:
    return [f"x{at}" for at in range(len(loop.operands))]


def row_loop(loop: RowLoop, symbol: str, stem: str) -> str:
    """Prints a loop that reduces or scans rows. `stem` is the prefix of its helpers' names."""
    op, dtype = Pointwise(loop.combiner.function), loop.dtype
    head = f"void {symbol}(const ig_rows *job)"
    identity = literal(loop.combiner.identity(dtype), dtype)
    if loop.kind == "reduce" and dtype is DType.float32:
        (in_lanes,) = vectors.expression(op, [["a"], ["b"]], dtype)
        blocks = elements.scalar_expression(op, "ab", DType.float64)
        across = loop.combiner.across_lanes
        call = f"ig_reduce_floats(job, {identity}, {stem}_vectors, {across}, {stem}_blocks);"
        return (
            f"static inline ig_vec {stem}_vectors(ig_vec a, ig_vec b) {{ return {in_lanes}; }}\n"
            f"static inline double {stem}_blocks(double a, double b) {{ return {blocks}; }}\n"
            + function(head, [call])
        )
    held, kind = memory_type(dtype), value_type(dtype)
    element = f"((const {held} *)r.from)[row * r.from_row + i * r.from_column]"
    lines = [
        "const ig_rows r = *job;",
        "for (int64_t row = 0; row < r.rows; row++) {",
        f"  {kind} total = {identity};",
        "  for (int64_t i = 0; i < r.columns; i++) {",
        f"    {kind} x = {elements.scalar_load(element, dtype)};",
        f"    total = {elements.scalar_expression(op, ['total', 'x'], dtype)};",
    ]
    if loop.kind == "scan":
        lines += [f"    (({held} *)r.to)[row * r.to_row + i * r.to_column] = total;", "  }"]
    else:
        lines += ["  }", f"  (({held} *)r.to)[row * r.to_row] = total;"]
    return function(head, [*lines, "}"])
