"""The report on a .ingot file. The file is untrusted, so control characters are replaced."""

import dataclasses
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rich.filesize import decimal

from ingot.artifacts.file import layout
from ingot.artifacts.folder.runtime_contents import RuntimeContents, read_plan
from ingot.backends.bytecode.encoding import Action, Bytecode, EntryRecord, Operation, StepRecord
from ingot.ir.dtypes import DType
from ingot.tools.tables import size_range

_TEMPLATES = {
    Operation.ADD: "({} + {})",
    Operation.MULTIPLY: "{} * {}",
    Operation.DIVIDE: "({} // ({}))",
    Operation.MINIMUM: "min({}, {})",
    Operation.MAXIMUM: "max({}, {})",
    Operation.SCALE: "floor({} * {})",
}
_LONGEST_FORMULA = 200


@dataclass(frozen=True)
class StepReport:
    action: str
    schemas: tuple[str, ...] = ()
    primitives: tuple[str, ...] = ()
    is_compiled: bool | None = None
    """Whether the runtime has a compiled kernel or custom C for a call; None with no runtime."""


@dataclass(frozen=True)
class EntryReport:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    conditions: tuple[str, ...]
    steps: tuple[StepReport, ...]


@dataclass(frozen=True)
class FileReport:
    version: int
    weight_bytes: int
    state_bytes: int
    plan_bytes: int
    classes: tuple[str, ...]
    entries: tuple[EntryReport, ...]
    lacks: tuple[str, ...] | None
    """The flags of `ingot runtime` that would add what is missing; None with no runtime."""
    refusal: str | None

    def data(self) -> dict[str, Any]:
        calls, data = self._calls(), dataclasses.asdict(self)
        data |= {"calls": len(calls), "operators": self._operators()}
        if self.lacks is not None:
            data["can_run"] = not self.lacks and not self.refusal
            data["compiled_calls"] = sum(bool(call.is_compiled) for call in calls)
        return data

    def text(self, with_steps: bool) -> str:
        lines = ("".join(c if c.isprintable() else "?" for c in x) for x in self._lines(with_steps))
        return "\n".join(lines)

    def _calls(self) -> list[StepReport]:
        return [step for entry in self.entries for step in entry.steps if step.action == "call"]

    def _operators(self) -> dict[str, int]:
        return dict(sorted(Counter(x for call in self._calls() for x in call.schemas).items()))

    def _lines(self, with_steps: bool) -> Iterator[str]:
        yield (
            f"Format version {self.version}: {decimal(self.weight_bytes)} of weights, "
            f"{decimal(self.state_bytes)} of state, {decimal(self.plan_bytes)} of plan"
        )
        yield from (f"An object of {name}" for name in self.classes)
        for entry in self.entries:
            yield from ("", f"Entry point {entry.name}")
            yield from (f"  input {port}" for port in entry.inputs)
            yield from (f"  output {port}" for port in entry.outputs)
            yield from (f"  where {condition}" for condition in entry.conditions)
            for number, step in enumerate(entry.steps if with_steps else ()):
                names = ", ".join(schema.partition("(")[0] for schema in step.schemas)
                way = {True: " (compiled)", False: " (generic)", None: ""}[step.is_compiled]
                yield f"  {number:4} {step.action} {names}".rstrip() + way
                if step.primitives:
                    yield f"         {' '.join(step.primitives)}"
        yield from ("", "Calls  Operator")
        yield from (f"{count:5}  {schema}" for schema, count in self._operators().items())
        if self.refusal:
            yield from ("", f"The runtime cannot run it: {self.refusal}.")
        elif self.lacks:
            yield from ("", "The runtime cannot run it. It lacks:", *(f"  {x}" for x in self.lacks))
        elif self.lacks is not None:
            calls = self._calls()
            compiled = sum(bool(call.is_compiled) for call in calls)
            share = 100 * compiled // len(calls) if calls else 100
            yield from ("", "The runtime can run it.")
            yield f"{compiled} of {len(calls)} calls ({share}%) run at compiled speed."


def describe_file(file: layout.File, runtime: RuntimeContents | None) -> FileReport:
    plan = read_plan(file)
    try:
        entries = tuple(_entry(plan, entry, runtime) for entry in plan.entries)
    except (ValueError, LookupError):
        raise layout.damaged(file.path, "its plan is not well formed") from None
    return FileReport(
        file.version,
        file.sizes[layout.WEIGHTS],
        plan.state_bytes,
        file.sizes[layout.PLAN],
        tuple(plan.needs[number].name for number in plan.classes),
        entries,
        tuple(runtime.lacks(plan)) if runtime else None,
        runtime.refusal(file, plan) if runtime else None,
    )


def _entry(plan: Bytecode, entry: EntryRecord, runtime: RuntimeContents | None) -> EntryReport:
    texts = _formulas(entry)
    # If the ports' true shapes differ from their capacities, they come second.
    start = len(entry.dims) - sum(port.rank for port in entry.ports)
    dims = (texts[number] for number in entry.dims[start:])
    ports = [
        f"{x.name}: {DType(x.dtype)}[{', '.join(islice(dims, x.rank))}]"
        + (" (mutated)" if x.mutated else "")
        for x in entry.ports
    ]
    ranges = (size_range(x.name, x.low, x.high) for x in entry.input_sizes)
    return EntryReport(
        entry.name,
        tuple(ports[: entry.input_count]),
        tuple(ports[entry.input_count :]),
        (*ranges, *(condition.text for condition in entry.conditions)),
        tuple(_step(plan, entry, step, runtime) for step in entry.steps),
    )


def _formulas(entry: EntryRecord) -> list[str]:
    """Returns the text of each size formula. A formula refers only to earlier ones."""
    names, texts = {size.formula: size.name for size in entry.input_sizes}, list[str]()
    measured = (step.subject for step in entry.steps if step.action == Action.DEFINE)
    names |= {formula: f"data{at}" for at, formula in enumerate(measured)}
    for number, formula in enumerate(entry.formulas):
        if formula.operation not in _TEMPLATES:
            texts.append(names.get(number, str(formula.left)))
            continue
        left, right = texts[formula.left], texts[formula.right]
        if formula.operation == Operation.SCALE:
            bits = entry.formulas[formula.right].left  # The factor, which is a float64.
            right = repr(*struct.unpack("<d", struct.pack("<q", bits)))
        texts.append(
            _TEMPLATES[Operation(formula.operation)].format(left, right)[:_LONGEST_FORMULA]
        )
    return texts


def _step(
    plan: Bytecode, entry: EntryRecord, step: StepRecord, runtime: RuntimeContents | None
) -> StepReport:
    action = Action(step.action)
    if action is not Action.CALL:
        name = action.name.lower().replace("_", " ")
        jumps = action in (Action.JUMP, Action.JUMP_UNLESS, Action.COUNT)
        return StepReport(f"{name} -> {step.target}" if jumps else name)
    routine = entry.routines[step.subject]
    needs = (plan.needs[x].name for instruction in routine.body for x in instruction.needs)
    # Only the name of a custom operator has a schema.
    is_custom = any("(" in plan.needs[x.kernel].name for x in routine.body)
    is_compiled = (is_custom or runtime.has_compiled(plan, routine)) if runtime else None
    return StepReport("call", step.schemas, tuple(needs), is_compiled)
