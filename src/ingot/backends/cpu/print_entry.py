"""Prints an entry point as C: its ports, the checks on its sizes, and its calls in order."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ingot.backends.c import syntax
from ingot.backends.c.syntax import function, size_declarations, size_text, string
from ingot.backends.cpu import call_tables
from ingot.backends.cpu.call_tables import Pointer, PrintedCall
from ingot.ir import sizes
from ingot.ir.graph import TensorType
from ingot.ir.plan import (
    Buffer,
    Call,
    CheckSizes,
    Choose,
    Copy,
    Kernel,
    Leave,
    Plan,
    ReadSize,
    Repeat,
    Step,
)
from ingot.ir.sizes import LARGEST_SIZE, Size, Symbol

_STEPS_IN_A_FUNCTION = 128
"""C compilers take more than linear time on a long function."""


class EntryPrinter:
    def __init__(
        self, plan: Plan, number: int, names: Mapping[Kernel, str], slots: Mapping[str, int]
    ) -> None:
        self.procedure, self.arena = plan.procedures[number], plan.arenas[number]
        self.regions = {"weights": plan.weights, "state": plan.state, "arena": self.arena}
        self.prefix, self.names, self.slots = f"entry{number}", names, slots
        self.kernels = {kernel: position for position, kernel in enumerate(self.procedure.kernels)}
        self.ports = {port: position for position, port in enumerate(self.procedure.ports)}

    def definitions(self) -> str:
        data_sizes = self._data_sizes() if self.procedure.capacities else ()
        parts = [*self._tables(), *self._size_functions(), *data_sizes, *self._run_functions()]
        return "\n".join(parts)

    def record(self) -> str:
        """The initializer of its `ig_entry`."""
        signature, prefix = self.procedure.signature, self.prefix
        counts = signature.inputs, signature.outputs, signature.bindings, self.kernels
        tables = {"ports": self.ports, "symbols": signature.bindings, "kernels": self.kernels}
        fields = [
            string(signature.name),
            *(str(len(counted)) for counted in counts),
            *(f"{prefix}_{table}" if rows else "NULL" for table, rows in tables.items()),
            *(f"{prefix}_{name}" for name in ("violated", "shapes", "arena_bytes", "run")),
            "NULL",
            f"&{prefix}_data_sizes" if self.procedure.capacities else "NULL",
        ]
        return "{" + ", ".join(fields) + "}"

    def _tables(self) -> Iterator[str]:
        signature = self.procedure.signature
        names = signature.inputs + signature.outputs
        ports = [
            f"{{{string(name)}, {syntax.constant_name(port.type.dtype)}, {len(port.type.shape)}, "
            f"{int(position in signature.mutated)}}},"
            for name, (port, position) in zip(names, self.ports.items(), strict=True)
        ]
        symbols = [
            f"{{{string(b.symbol.name)}, {self.slots[b.symbol.name]}, {b.input}, {b.axis}, "
            f"{b.scale}, {b.offset}, {b.symbol.low}, {b.symbol.high}}},"
            for b in signature.bindings
        ]
        kernels = [f"&IG_LINK_NAME({self.names[kernel]})," for kernel in self.kernels]
        for kind, table, rows in (
            ("ig_port", "ports", ports),
            ("ig_symbol", "symbols", symbols),
            ("ig_kernel *const", "kernels", kernels),
        ):
            if rows:
                yield syntax.definition(f"static const {kind} {self.prefix}_{table}[]", rows)

    def _over_sizes(self, head: str, formulas: Iterable[Size], lines: Iterable[str]) -> str:
        return function(head, [*size_declarations(formulas, self.slots, "sizes"), *lines])

    def _shapes_function(self, name: str, types: Iterable[TensorType]) -> str:
        dims = [size for type in types for size in type.shape]
        return self._over_sizes(
            f"static void {self.prefix}_{name}(const int64_t *sizes, int64_t *dims)",
            dims,
            [f"dims[{n}] = {size_text(size)};" for n, size in enumerate(dims)] or ["(void)dims;"],
        )

    def _data_sizes(self) -> Iterator[str]:
        """Prints the entry point's `ig_data_sizes`, with what that points to."""
        procedure, prefix = self.procedure, self.prefix
        limits = [
            f"{{{self.slots[limit.name]}, {int(symbol.bound != LARGEST_SIZE)}}},"
            for symbol, limit in procedure.limits.items()
        ]
        yield syntax.definition(f"static const ig_limit {prefix}_limits[]", limits or ["{0, 0},"])
        flags = ", ".join(str(int(kernel.has_sizes_from_data)) for kernel in self.kernels)
        yield f"static const char {prefix}_uses_data_sizes[] = {{{flags or 0}}};\n"
        yield self._over_sizes(
            f"static void {prefix}_assume(int64_t *sizes, int halvings)",
            procedure.capacities.values(),
            [
                f"sizes[{self.slots[symbol.name]}] = (int64_t)({size_text(capacity)}) >> halvings;"
                for symbol, capacity in procedure.capacities.items()
            ],
        )
        fields = [
            str(len(limits)),
            *(f"{prefix}_{x}" for x in ("limits", "uses_data_sizes", "assume")),
        ]
        if any(sizes.from_data(size) for port in self.ports for size in port.type.shape):
            yield self._shapes_function("true_shapes", (port.type for port in self.ports))
            fields += ["1", f"{prefix}_true_shapes"]
        else:
            fields += ["0", "NULL"]
        yield syntax.definition(
            f"static const ig_data_sizes {prefix}_data_sizes", [", ".join(fields)]
        )

    def _size_functions(self) -> Iterator[str]:
        conditions = self.procedure.signature.conditions
        tests = [f"if ({size_text(x.margin)} < 0) return {string(x.text)};" for x in conditions]
        yield self._over_sizes(
            f"static const char *{self.prefix}_violated(const int64_t *sizes)",
            [condition.margin for condition in conditions],
            [*tests, "return NULL;"],
        )
        largest = (port.type.at_capacity(self.procedure.capacities) for port in self.ports)
        yield self._shapes_function("shapes", largest)
        tops = {
            self.kernels[k]: top for k, top in self.arena.tops.items() if top != self.arena.size
        }
        lower = [f"if (kernel == {k}) return {size_text(top)};" for k, top in tops.items()]
        yield self._over_sizes(
            f"static int64_t {self.prefix}_arena_bytes(const int64_t *sizes, int kernel)",
            [self.arena.size, *tops.values()],
            [*(lower or ["(void)kernel;"]), f"return {size_text(self.arena.size)};"],
        )

    def _run_functions(self) -> Iterator[str]:
        steps = self.procedure.steps
        if len(steps) <= _STEPS_IN_A_FUNCTION:
            yield self._steps_function(f"static int {self.prefix}_run", steps)
            return
        calls = []
        for start in range(0, len(steps), _STEPS_IN_A_FUNCTION):
            name = f"{self.prefix}_from_{start}"
            head = f"static __attribute__((noinline)) int {name}"
            yield self._steps_function(head, steps[start : start + _STEPS_IN_A_FUNCTION])
            calls.append(f"IG_TRY({name}(run));")
        yield function(f"static int {self.prefix}_run(ig_run *run)", [*calls, "return 0;"])

    def _steps_function(self, head: str, steps: Sequence[Step]) -> str:
        formulas: list[Size] = []
        lines = list(self._lines(steps, formulas))
        arguments = (binding.symbol for binding in self.procedure.signature.bindings)
        bound = {x.name: self.slots[x.name] for x in (*arguments, *self.procedure.limits.values())}
        declarations = size_declarations(formulas, bound, "run->sizes")
        return function(f"{head}(ig_run *run)", [*declarations, *lines, "return 0;"])

    def _with_tables(self, steps: Iterable[Step]) -> Iterator[Step | list[Call]]:
        def fits(step: Step) -> bool:
            return (
                isinstance(step, Call)
                and len(step.reads + step.writes) <= call_tables.MAX_OPERANDS
                and self.kernels[step.kernel] < call_tables.MAX_KERNELS
            )

        for is_table, group in itertools.groupby(steps, fits):
            adjacent = list(group)
            if is_table and len(adjacent) >= call_tables.MIN_CALLS:
                yield [step for step in adjacent if isinstance(step, Call)]
            else:
                yield from adjacent

    def _lines(self, steps: Iterable[Step], formulas: list[Size]) -> Iterator[str]:
        """Prints steps, and appends each size that it prints to `formulas`."""

        def size(formula: Size) -> str:
            formulas.append(formula)
            return size_text(formula, variable)

        def variable(symbol: Symbol) -> str:
            """A size from data changes as the run goes, so it is read where it is used."""
            is_fixed = symbol.bound is None
            return (
                syntax.size_name(symbol) if is_fixed else f"run->sizes[{self.slots[symbol.name]}]"
            )

        def pointer(buffer: Buffer, offset: Size = 0) -> Pointer:
            if buffer in self.ports:
                start = f"(char *)run->ports[{self.ports[buffer]}]"
            else:
                start = f"run->{buffer.space.value}"
                offset += self.regions[buffer.space.value].offsets[buffer]
            fixed = sizes.terms(offset).get((), 0)
            if offset != fixed and fixed < 0:
                return Pointer(f"{start} + ({size(offset)})", 0)
            return Pointer(
                start if offset == fixed else f"{start} + ({size(offset - fixed)})", fixed
            )

        def printed(call: Call) -> PrintedCall:
            kernel = f"{self.kernels[call.kernel]} /* {self.names[call.kernel]} */"
            operands = [pointer(buffer) for buffer in call.reads + call.writes]
            return PrintedCall(kernel, _sites(call), operands, call.kernel.has_sizes_from_data)

        def indented(inner: Iterable[Step]) -> Iterator[str]:
            return (f"  {line}" for line in self._lines(inner, formulas))

        for step in self._with_tables(steps):
            match step:
                case [*calls]:
                    yield from call_tables.as_tables([printed(call) for call in calls])
                case Call():
                    yield from call_tables.as_code(printed(step))
                case Copy(source, target, offset):
                    length = size(source.type.nbytes)
                    yield f"ig_copy({pointer(target, offset)}, {pointer(source)}, {length});"
                case ReadSize(symbol, source, origin):
                    assert symbol.bound is not None
                    limits = list(self.procedure.limits)
                    limit = limits.index(symbol) if limits else -1
                    read = f"{self.slots[symbol.name]}, {pointer(source)}, {size(symbol.bound)}"
                    yield f"IG_TRY(ig_define(run, {read}, {limit}, {string(str(origin))}));"
                case CheckSizes(margin, message):
                    yield f"if ({size(margin)} < 0) return ig_unmet(run, {string(message)});"
                case Leave(unless):
                    yield f"if (!*(const uint8_t *)({pointer(unless)})) break;"
                case Choose(condition, then, otherwise):
                    yield f"if (*(const uint8_t *)({pointer(condition)})) {{"
                    yield from (*indented(then), "} else {", *indented(otherwise), "}")
                case Repeat(None, inner):
                    yield from ("for (;;) {", "  IG_TRY(ig_poll(run));", *indented(inner), "}")
                case Repeat(Symbol() as counter, inner):
                    assert counter.extent is not None
                    name = syntax.size_name(counter)
                    yield f"for (int64_t {name} = 0; {name} < {size(counter.extent)}; {name}++) {{"
                    yield f"  run->sizes[{self.slots[counter.name]}] = {name};"
                    yield from (*indented(inner), "}")


def _sites(call: Call) -> str:
    return string("\0".join(texts)) if (texts := call.site_texts) else "NULL"
