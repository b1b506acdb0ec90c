"""Generates the C of a runtime: its loops, its compiled kernels, and its kernel table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from ingot.backends.artifact import CodePart
from ingot.backends.bytecode import print_checks, print_loops
from ingot.backends.bytecode.kernel_table import (
    CustomClass,
    CustomFunction,
    Feature,
    Generic,
    MapLoop,
    RowLoop,
    TableEntry,
)
from ingot.backends.bytecode.print_hot import print_generic
from ingot.backends.bytecode.specialized import Specialized
from ingot.backends.c import syntax
from ingot.backends.c.hot_header import print_header
from ingot.backends.c.syntax import constant_name
from ingot.backends.cpu.generate import shards
from ingot.backends.cpu.print_kernel import KernelSource, kernel_name, print_kernel
from ingot.backends.cpu.schedule import schedule_for_cpu
from ingot.ir.hot import RECORDS, Option
from ingot.ir.hot.records import EPILOGUE_OPTIONS, HEADER
from ingot.ir.primitives import Pointwise

_LOOPS_PER_FILE = 120

_FILES = {
    **dict.fromkeys(("map", "iota"), ("generic_map", "grid")),
    **dict.fromkeys(("fold", "argselect", "argsort"), ("generic_rows", "grid")),
    **dict.fromkeys(("gather", "scatter"), ("generic_indexed", "grid")),
}
"""The hand-written C files of each generic kernel that is not a hot one."""


@dataclass
class RuntimeSource:
    sources: dict[str, str] = field(default_factory=dict)
    parts: dict[str, CodePart] = field(default_factory=dict)
    """The code behind each entry of the kernel table, by the entry's name."""


def generate_runtime(
    entries: Iterable[TableEntry], compiled: Iterable[Specialized]
) -> RuntimeSource:
    """Entries or kernels that have the same name are generated once."""
    chosen = dict(sorted({x.name: x for x in entries}.items()))
    kernels = {x.name: x for x in compiled}
    printed = [_compiled(kernel, number) for number, kernel in enumerate(kernels.values())]
    options = set[Option]().union(*map(_options, chosen.values()), *(x.options for x in printed))
    runtime, table = RuntimeSource({HEADER: print_header(options)}), _Table()
    loops: list[tuple[str, str]] = []
    for number, (name, entry) in enumerate(chosen.items()):
        symbol = f"g{number}_{syntax.identifier(name)[:40]}"
        runtime.parts[name] = CodePart(symbol)
        match entry:
            case Generic(kernel):
                table.add_kernel(name, f"generic_{kernel}", f"check_{kernel}")
                if record := RECORDS.get(kernel):
                    runtime.sources[f"generic_{kernel}.c"] = print_generic(record)
                files = (f"generic_{kernel}", *record.files(options)) if record else _FILES[kernel]
                runtime.parts[name] = CodePart(files=files)
            case MapLoop() | RowLoop():
                loops.append(table.add_loop(entry, symbol))
            case CustomFunction(export):
                table.definitions.append(print_checks.custom_kernel(export, symbol))
                table.add_kernel(name, symbol, f"{symbol}_check")
                runtime.sources[export.file] = export.text
                runtime.parts[name] = CodePart(
                    symbol, ("generic_custom", export.file.removesuffix(".c"))
                )
            case Feature(file=file):
                table.add_feature(name)
                runtime.parts[name] = CodePart(files=(file,))
            case CustomClass(export):
                table.add_class(name, export.symbol)
                runtime.sources[export.file] = export.text
                runtime.parts[name] = CodePart(files=(export.file.removesuffix(".c"),))
    for (name, specialized), source in zip(kernels.items(), printed, strict=True):
        counters = sum(symbol.extent is not None for symbol in specialized.symbols)
        table.add_kernel(name, source.name, f"{source.name}_check", counters)
        runtime.parts[name] = CodePart(source.name, source.files(options))
    runtime.sources |= {f"kernels{number}.c": text for number, text in enumerate(shards(printed))}
    runtime.sources |= {f"loops{number}.c": text for number, text in enumerate(_shards(loops))}
    runtime.sources["kernel_table.c"] = table.text()
    return runtime


def _options(entry: TableEntry) -> set[Option]:
    """A generic kernel takes any shape and layout, but only its entry's dtype of weights."""
    if not isinstance(entry, Generic) or entry.kernel not in RECORDS:
        return set()
    record = RECORDS[entry.kernel]
    for_weights = record.weights[entry.dtype] if entry.dtype else set()
    return {*record.options, *for_weights} - EPILOGUE_OPTIONS


def _compiled(kernel: Specialized, number: int) -> KernelSource:
    name, known = kernel_name(kernel.kernel, number), set(kernel.symbols)
    slots = {symbol.name: slot for slot, symbol in enumerate(kernel.symbols)}
    source = print_kernel(kernel.kernel, schedule_for_cpu(kernel.kernel), name, known, slots)
    text = f"{source.text}\n{print_checks.compiled_check(kernel, name)}"
    return replace(source, text=text, headers=(*source.headers, "kernel_table"))


def _shards(loops: Iterable[tuple[str, str]]) -> Iterator[str]:
    remaining = iter(loops)
    while shard := list(islice(remaining, _LOOPS_PER_FILE)):
        heading = '/* Loops generated by Ingot. */\n#include "generic_loops.h"\n'
        definitions = dict.fromkeys(definition for definition, _ in shard if definition)
        yield "\n".join([heading, *definitions, *(text for _, text in shard)])


class _Table:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self._declarations: dict[str, None] = {}
        self._rows: list[str] = []

    def add_kernel(self, name: str, kernel: str, check: str, counters: int = 0) -> None:
        kernel, check = (
            self._declare("extern const ig_kernel", kernel),
            self._declare("ig_check", check),
        )
        self._add(name, "KERNEL", f".counters = {counters}, .check = {check}, .kernel = &{kernel}")

    def add_feature(self, name: str) -> None:
        self._add(name, "FEATURE", ".kernel = NULL")

    def add_class(self, name: str, symbol: str) -> None:
        self._declarations[f"extern const ig_class IG_CORE_NAME({symbol});\n"] = None
        self._add(name, "CLASS", f".objects = &IG_CORE_NAME({symbol})")

    def add_loop(self, loop: MapLoop | RowLoop, stem: str) -> tuple[str, str]:
        """Adds a loop's entry. Returns the definitions that its C needs, and that C."""
        if isinstance(loop, RowLoop):
            symbol = self._declare("ig_row_loop", stem)
            fields = f".result = {constant_name(loop.dtype)}, .rows = {symbol}"
            self._add(loop.name, f"{loop.kind.upper()}_LOOP", fields)
            return "", print_loops.row_loop(loop, symbol, stem)
        symbol = self._declare("ig_map_loop", stem)
        result, first, others = map(constant_name, (loop.result, loop.operands[0], loop.dtype))
        fields = f".arity = {len(loop.operands)}, {result}, {first}, {others}, .map = {symbol}"
        self._add(loop.name, "MAP_LOOP", fields)
        definition = loop.op.function.definition if isinstance(loop.op, Pointwise) else ""
        return definition, print_loops.map_loop(loop, symbol)

    def text(self) -> str:
        return "\n".join(
            [
                "/* This runtime's kernel table, generated by Ingot. */\n"
                '#include "generic_custom.h"\n',
                *self.definitions,
                "".join(self._declarations),
                syntax.definition("const ig_table_entry ig_kernel_table[]", [*self._rows, "{0},"]),
                f"const int ig_kernel_table_size = {len(self._rows)};\n",
            ]
        )

    def _declare(self, kind: str, symbol: str) -> str:
        self._declarations[f"{kind} IG_LINK_NAME({symbol});\n"] = None
        return f"IG_LINK_NAME({symbol})"

    def _add(self, name: str, kind: str, fields: str) -> None:
        self._rows.append(f"{{{syntax.string(name)}, IG_{kind}, {fields}}},")
