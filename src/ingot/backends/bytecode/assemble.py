"""Assembles a Plan into bytecode: each kernel becomes a routine, and control flow becomes jumps."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ingot.backends.bytecode import encoding
from ingot.backends.bytecode.bodies import lower_body
from ingot.backends.bytecode.encoding import Action, InstructionRecord, PlaceRecord, StepRecord
from ingot.backends.bytecode.formulas import Formulas
from ingot.backends.bytecode.kernel_table import (
    DATA_SIZES,
    CustomClass,
    CustomFunction,
    Feature,
    Generic,
    MapLoop,
    RowLoop,
    TableEntry,
    precision_of,
)
from ingot.backends.bytecode.specialized import Specialized
from ingot.backends.bytecode.terms import Instruction, KernelUse, Number, Stored
from ingot.ir import sizes
from ingot.ir.custom import Instance
from ingot.ir.dtypes import DType, item_size
from ingot.ir.plan import (
    Buffer,
    Call,
    CheckSizes,
    Choose,
    Copy,
    Leave,
    Plan,
    ReadSize,
    Repeat,
    Space,
    Step,
)
from ingot.ir.sizes import Size
from ingot.passes.memory.plan_memory import place_buffers

_SPACES = {
    Space.ARENA: encoding.ARENA,
    Space.WEIGHTS: encoding.WEIGHTS,
    Space.STATE: encoding.STATE,
}


@dataclass(frozen=True)
class Assembly:
    plan: encoding.Bytecode
    table_entries: Mapping[TableEntry, frozenset[str]]
    """The kernel table entries that the generic bodies need, each with its operators."""
    compiled: Mapping[Specialized, frozenset[str]]
    """The kernels that a runtime may compile for speed, each with its operators."""


def assemble(plan: Plan, schemas: Mapping[str, str]) -> Assembly:
    """`schemas` maps the name of each operator in an origin to its ATen schema."""
    needs = _Needs()
    classes = tuple(needs.of(CustomClass(x.kind), frozenset()) for x in plan.objects)
    entries = tuple(
        _EntryAssembler(plan, number, needs, schemas).run()
        for number in range(len(plan.procedures))
    )
    state, generator = sizes.typical(plan.state.size), plan.generator_offset
    return Assembly(
        encoding.Bytecode(tuple(needs.numbers), classes, state, generator, entries),
        needs.entries,
        needs.compiled,
    )


class _Needs:
    """Numbers what the bytecode needs of a runtime, and collects the operators behind each need."""

    def __init__(self) -> None:
        self.numbers: dict[encoding.Need, int] = {}
        self.entries: dict[TableEntry, frozenset[str]] = {}
        self.compiled: dict[Specialized, frozenset[str]] = {}

    def named(self, name: str, options: str = "") -> int:
        return self.numbers.setdefault(encoding.Need(name, options), len(self.numbers))

    def of(self, entry: TableEntry, operators: frozenset[str]) -> int:
        self.entries[entry] = self.entries.get(entry, frozenset()) | operators
        return self.named(entry.name, _options(entry, operators))


def _options(entry: TableEntry, operators: frozenset[str]) -> str:
    """The options that make `ingot runtime` include a kernel table entry."""
    match entry:
        case CustomClass(export) | CustomFunction(export):
            return f"--op {export.name}"
        case Feature():
            return "--op aten::nonzero"
        case Generic() if precision := precision_of(entry):
            return f"--precision {precision}"
        case MapLoop():
            dtypes = [entry.dtype] if entry.result is DType.bool else [entry.dtype, entry.result]
        case RowLoop(dtype=dtype) | Generic(dtype=dtype):
            dtypes = [dtype or DType.float32]
    words = [f"--op {operator}" for operator in operators]
    return " ".join([*words, *(f"--dtype {dtype}" for dtype in dict.fromkeys(dtypes))])


class _EntryAssembler:
    def __init__(self, plan: Plan, number: int, needs: _Needs, schemas: Mapping[str, str]) -> None:
        self.procedure, self.arena = plan.procedures[number], plan.arenas[number]
        self.offsets = {**plan.weights.offsets, **plan.state.offsets, **self.arena.offsets}
        self.ports = {port: at for at, port in enumerate(self.procedure.ports)}
        self.objects, self.needs, self.schemas = plan.objects, needs, schemas
        self.formula = Formulas(self.procedure)
        self.routines: list[encoding.Routine] = []
        self.numbers: dict[Hashable, int] = {}
        self.steps: list[StepRecord] = []

    def run(self) -> encoding.EntryRecord:
        signature, formula = self.procedure.signature, self.formula
        inputs, names = len(signature.inputs), signature.inputs + signature.outputs
        ports = tuple(
            encoding.PortRecord(
                name, x.type.dtype.value, at in signature.mutated, len(x.type.shape)
            )
            for name, (x, at) in zip(names, self.ports.items(), strict=True)
        )
        types = [port.type.at_capacity(self.procedure.capacities) for port in self.ports]
        if any(type != port.type for type, port in zip(types, self.ports, strict=True)):
            types += [port.type for port in self.ports]
        dims = tuple(formula(size) for type in types for size in type.shape)
        input_sizes = tuple(
            encoding.InputSize(
                s.name, formula(s), x.input, x.axis, x.scale, x.offset, s.low, s.high
            )
            for x in signature.bindings
            for s in [x.symbol]
        )
        conditions = tuple(
            encoding.ConditionRecord(formula(x.margin), x.text) for x in signature.conditions
        )
        arena = formula(self.arena.size)
        self._add_steps(self.procedure.steps, [])
        return encoding.EntryRecord(
            signature.name,
            tuple(formula.table),
            ports,
            inputs,
            dims,
            input_sizes,
            conditions,
            arena,
            tuple(self.routines),
            tuple(self.steps),
        )

    def _add_steps(self, steps: Iterable[Step], exits: list[int]) -> None:
        """Adds each jump out of the enclosing loop to `exits`, to be patched later."""
        for step in steps:
            match step:
                case Call():
                    self.steps.append(self._call(step))
                case Copy(source, target, offset):
                    places = self._place(source), self._place(target, offset)
                    length = self.formula(source.type.nbytes)
                    self.steps.append(StepRecord(Action.COPY, amount=length, places=places))
                case ReadSize():
                    self.steps.append(self._definition(step))
                case CheckSizes(margin, message):
                    margin = self.formula(margin)
                    self.steps.append(StepRecord(Action.REQUIRE, amount=margin, origin=message))
                case Leave(unless):
                    exits.append(self._add(Action.JUMP_UNLESS, places=(self._place(unless),)))
                case Choose(condition, then, otherwise):
                    test = self._add(Action.JUMP_UNLESS, places=(self._place(condition),))
                    self._add_steps(then, exits)
                    skip = self._add(Action.JUMP)
                    self._patch_jump(test)
                    self._add_steps(otherwise, exits)
                    self._patch_jump(skip)
                case Repeat():
                    self._add_loop(step)

    def _definition(self, step: ReadSize) -> StepRecord:
        assert step.symbol.bound is not None
        return StepRecord(
            Action.DEFINE,
            subject=self.formula(step.symbol),
            amount=self.formula(step.symbol.bound),
            target=self.needs.of(DATA_SIZES, step.origin.listed),
            origin=str(step.origin),
            places=(self._place(step.source),),
        )

    def _add_loop(self, loop: Repeat) -> None:
        start, exits = len(self.steps), []
        if loop.counter is not None:
            assert loop.counter.extent is not None
            counter, trips = self.formula(loop.counter), self.formula(loop.counter.extent)
            self.steps.append(StepRecord(Action.REWIND, counter))
            self.steps.append(StepRecord(Action.COUNT, counter, trips))
            start += 1  # Each iteration starts at the COUNT, which also leaves the loop.
            exits.append(start)
        self._add_steps(loop.steps, exits)
        self.steps.append(StepRecord(Action.JUMP, target=start))
        for jump in exits:
            self._patch_jump(jump)

    def _add(self, action: Action, places: tuple[PlaceRecord, ...] = ()) -> int:
        self.steps.append(StepRecord(action, places=places))
        return len(self.steps) - 1

    def _patch_jump(self, jump: int) -> None:
        """Makes a jump go to the next step that is appended."""
        self.steps[jump] = replace(self.steps[jump], target=len(self.steps))

    def _place(self, buffer: Buffer, offset: Size = 0) -> PlaceRecord:
        if buffer in self.ports:
            return PlaceRecord(encoding.FIRST_PORT + self.ports[buffer], self.formula(offset))
        return PlaceRecord(_SPACES[buffer.space], self.formula(self.offsets[buffer] + offset))

    def _call(self, call: Call) -> StepRecord:
        buffers = call.reads + call.writes
        objects = {
            at: x.contents for at, x in enumerate(buffers) if isinstance(x.contents, Instance)
        }
        key = (call.kernel, *objects.items())
        if key not in self.numbers:
            self.numbers[key] = len(self.routines)
            self.routines.append(self._routine(call, objects))
        operators = dict.fromkeys(x.operator for x in call.origins if x.operator)
        return StepRecord(
            Action.CALL,
            self.numbers[key],
            origin="\0".join(call.site_texts),
            schemas=tuple(self.schemas.get(name, name) for name in operators),
            places=tuple(self._place(x) for at, x in enumerate(buffers) if at not in objects),
        )

    def _routine(self, call: Call, objects: Mapping[int, Instance]) -> encoding.Routine:
        """Assembles a call's kernel. `objects` has the operands that are objects, by position."""
        kernel, buffers = call.kernel, call.reads + call.writes
        kept = [at for at in range(len(buffers)) if at not in objects]
        parameters = tuple(
            encoding.ParameterRecord(x.dtype.value, at >= len(call.reads), self.formula(x.nbytes))
            for at in kept
            for x in [buffers[at].type]
        )
        body = lower_body(kernel, objects)
        temporaries = place_buffers(_lifetimes(body), self.procedure.capacities)
        sources = {at: encoding.FIRST_PARAMETER + number for number, at in enumerate(kept)}
        sites = {node: site for site, node in enumerate(kernel.fallible_nodes)}
        assert len(sites) <= encoding.MAX_SITES

        def place(tensor: Stored) -> PlaceRecord:
            start = tensor.address * item_size(tensor.dtype)
            match tensor.source:
                case Buffer() as buffer:
                    start += temporaries.offsets[buffer]
                    return PlaceRecord(encoding.TEMPORARY, self.formula(start))
                case Number(bits):
                    offset = item_size(DType.int64) * self.formula(bits)
                    return PlaceRecord(encoding.VALUES, self.formula(offset))
                case Instance() as instance:
                    return PlaceRecord(encoding.OBJECT, self.formula(self.objects.index(instance)))
                case at:
                    return PlaceRecord(sources[at], self.formula(start))

        def need(use: KernelUse) -> int:
            return self.needs.of(use.entry, use.node.origin.listed)

        instructions = tuple(
            InstructionRecord(
                need(x.kernel),
                sites.get(x.kernel.node, 0),
                tuple(
                    -1 - need(y) if isinstance(y, KernelUse) else self.formula(y) for y in x.sizes
                ),
                tuple(map(place, x.operands)),
            )
            for x in body
        )
        compiled = self._compiled(call, [PlaceRecord(x, self.formula(0)) for x in sources.values()])
        return encoding.Routine(parameters, compiled, self.formula(temporaries.size), instructions)

    def _compiled(self, call: Call, operands: Sequence[PlaceRecord]) -> InstructionRecord:
        """The instruction that runs a kernel's compiled form, if the runtime has it.

        A custom operator has none, since the user's C is no faster for knowing its sizes. Nor
        has a kernel with sizes from data: its code relies on guards, which a plan could omit.
        """
        if call.kernel.custom_node or call.kernel.has_sizes_from_data:
            return InstructionRecord(self.needs.named(""), 0, (), ())
        kernel = Specialized.of(call.kernel, self.procedure)
        self.needs.compiled[kernel] = call.operators
        arguments = tuple(map(self.formula, kernel.symbols))
        return InstructionRecord(self.needs.named(kernel.name), 0, arguments, tuple(operands))


def _lifetimes(body: Sequence[Instruction]) -> dict[Buffer, range]:
    spans: dict[Buffer, range] = {}
    for now, instruction in enumerate(body):
        for buffer in (x.source for x in instruction.operands if isinstance(x.source, Buffer)):
            spans[buffer] = range(spans[buffer].start if buffer in spans else now, now + 1)
    return spans
