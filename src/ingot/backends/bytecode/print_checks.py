"""Prints the checks by which a compiled kernel or a custom operator validates a plan's call."""

import math
from collections.abc import Iterator

from ingot.backends.bytecode.specialized import Specialized
from ingot.backends.c import syntax
from ingot.backends.c.syntax import constant_name, function, size_name, size_text
from ingot.ir import sizes
from ingot.ir.custom import Export, Parameter
from ingot.ir.primitives import Insert, Scatter
from ingot.ir.sizes import Atom, Quotient, Scaled, Size, Symbol

_CHECK = "int IG_LINK_NAME({}_check)(const int64_t *sizes, int64_t count, ig_checker *checker)"


def compiled_check(kernel: Specialized, name: str) -> str:
    """Prints a check of a call against the kernel's own types, whatever the file says."""
    symbols, body = kernel.symbols, kernel.kernel.body
    lines = [f"if (count != {len(symbols)}) return 0;", "(void)sizes;"]
    lines += [f"const int64_t {size_name(x)} = sizes[{at}];" for at, x in enumerate(symbols)]
    if counters := " && ".join(_counter_ranges(kernel)):
        lines.append(f"if (ig_is_launch(checker)) return {counters};")
    conditions = [*_ranges(kernel)]
    is_partial = any(isinstance(x.op, Insert | Scatter) for x in body.results)
    writes = "IG_WRITES" if is_partial or kernel.kernel.custom_node else "IG_FILLS"
    for at, value in enumerate(body.params + body.results):
        access = "IG_READS" if at < len(body.params) else writes
        count = size_text(value.type.numel)
        conditions.append(
            f"ig_touch_dense(checker, {constant_name(value.dtype)}, {access}, {count})"
        )
    lines += ("return " + " &&\n       ".join(conditions) + ";").split("\n")
    return function("__attribute__((cold))\n" + _CHECK.format(name), lines)


def _ranges(kernel: Specialized) -> Iterator[str]:
    for symbol in (x for x in kernel.symbols if x.extent is None):
        yield f"{symbol.low} <= {size_name(symbol)} && {size_name(symbol)} <= {symbol.high}"
    counts = [value.type.nbytes for value in kernel.kernel.orders]
    extents = [symbol.extent for symbol in kernel.symbols if symbol.extent is not None]
    formulas = [*counts, *extents, *kernel.margins]
    for bound in dict.fromkeys(_magnitude(x) for x in formulas if not isinstance(x, int)):
        yield f"{bound} < 0x1p56"  # Then no formula of the kernel can overflow.
    for margin in kernel.margins:
        yield f"{size_text(margin)} >= 0"


def _counter_ranges(kernel: Specialized) -> Iterator[str]:
    for counter in kernel.symbols:
        if counter.extent is not None:
            name = size_name(counter)
            yield f"0 <= {name} && {name} < {size_text(counter.extent)}"


def _magnitude(size: Size) -> str:
    """C for an upper bound on the magnitude of a formula and of all its parts, in double."""

    def of_atom(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return f"(1.0 + {size_name(atom)})"
        if isinstance(atom, Scaled):
            return f"{_magnitude(atom.operands[0])} * {1 + math.ceil(abs(atom.factor))}"
        operands = atom.operands[:1] if isinstance(atom, Quotient) else atom.operands
        return f"({' + '.join(map(_magnitude, operands))})"

    terms = sizes.terms(size).items()
    parts = [" * ".join([f"{abs(factor)}.0", *map(of_atom, atoms)]) for atoms, factor in terms]
    return f"({' + '.join(parts) or '0.0'})"


def custom_kernel(export: Export, name: str) -> str:
    """Prints the schema of a custom operator, and the generic kernel that calls it."""
    owners = dict.fromkeys(x.owner.symbol for x in export.parameters if x.owner)
    slots = [f"{_slot(parameter)}," for parameter in export.parameters] or ["{0},"]
    schema = [f"IG_CORE_NAME({export.symbol}), {len(export.parameters)}, {name}_slots,"]
    return "\n".join(
        [
            syntax.comment([export.name]),
            f"ig_function IG_CORE_NAME({export.symbol});",
            *(f"extern const ig_class IG_CORE_NAME({symbol});" for symbol in owners),
            syntax.definition(f"static const ig_slot {name}_slots[]", slots),
            syntax.definition(f"static const ig_schema {name}_schema", schema),
            function(
                _CHECK.format(name),
                [f"return ig_check_custom(&{name}_schema, sizes, count, checker);"],
            ),
            function(
                syntax.RUN.format(name),
                [
                    "(void)begin, (void)end;",
                    f"return ig_run_custom(&{name}_schema, call, scratch);",
                ],
            ),
            f"const ig_kernel IG_LINK_NAME({name}) = {{ig_divide_custom, {name}_run}};\n",
        ]
    )


def _slot(parameter: Parameter) -> str:
    dtypes = sum(1 << dtype.value for dtype in parameter.dtypes)
    flags = parameter.is_list, parameter.is_optional, parameter.is_written, parameter.is_like_first
    owner = f"&IG_CORE_NAME({parameter.owner.symbol})" if parameter.owner else "NULL"
    fields = [f"IG_{parameter.kind.upper()}", hex(dtypes), *(str(int(x)) for x in flags), owner]
    return "{" + ", ".join(fields) + "}"
