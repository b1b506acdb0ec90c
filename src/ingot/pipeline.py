"""The compiler's stages in order, from a Program to C or to data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ingot.codegen.artifact import Artifact
from ingot.codegen.cpu_schedule import schedule_for_cpu
from ingot.codegen.generate import generate, loops_text
from ingot.codegen.outline import without_code
from ingot.errors import ToolchainError
from ingot.ir.plan import Plan
from ingot.ir.plan_text import plan_text
from ingot.ir.program import Program
from ingot.ir.text import program_text
from ingot.ir.verify import verify_program
from ingot.ir.verify_plan import verify_plan
from ingot.packing.pack_plan import Packing, pack_plan
from ingot.passes.choose_layouts import choose_layouts
from ingot.passes.fold_batch_norm import fold_batch_norm
from ingot.passes.fold_constants import fold_constants
from ingot.passes.identify_state import identify_state
from ingot.passes.narrow import narrow
from ingot.passes.overwrite_bases import overwrite_bases
from ingot.passes.pack_weights import pack_weights
from ingot.passes.plan_memory import plan_memory
from ingot.passes.quantize_weights import quantize_weights
from ingot.passes.scatter_patches import scatter_patches
from ingot.passes.schedule import schedule
from ingot.passes.simplify import simplify
from ingot.passes.split_reductions import split_reductions
from ingot.passes.update_directly import update_directly
from ingot.runtime.plan_format import encode

# Simplifying comes both before and after folding, since each makes work for the other.
_GRAPH_PASSES = (
    simplify,
    fold_constants,
    fold_batch_norm,
    fold_constants,
    simplify,
    narrow,
    quantize_weights,
    pack_weights,
    split_reductions,
    scatter_patches,
    choose_layouts,
    overwrite_bases,
)


@dataclass(frozen=True)
class Machine:
    """All that a Plan knows of the kind of machine that it is for."""

    passes: Sequence[Callable[[Program], Program]]
    traffic_cost: int
    """Of storing an element and loading it again, in additions."""


CPU = Machine(_GRAPH_PASSES, traffic_cost=8)
GPU = Machine([x for x in _GRAPH_PASSES if x is not split_reductions], traffic_cost=256)
"""Its schedule splits reductions itself, once it knows the sizes."""


class Dump:
    """Writes each stage's text to a numbered file, if there is a folder for them."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._count, self._last = folder, 0, ""

    def write(self, stage: str, make_text: Callable[[], str]) -> None:
        self._count += 1
        if self._folder is None or (text := make_text()) == self._last:
            return
        self._last = text
        self.write_file(f"{self._count:02}-{stage}.txt", text)

    def write_file(self, name: str, text: str) -> None:
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise ToolchainError(f"cannot write the dump to {self._folder}: {error}") from None


def optimized(program: Program, machine: Machine = CPU) -> Iterator[tuple[str, Program]]:
    """The name of each pass over Graphs, with the Program after it."""
    for change in machine.passes:
        program = change(program)
        yield change.__name__.replace("_", "-"), program


def make_plan(source: Program, dump: Dump, machine: Machine = CPU) -> Plan:
    dump.write("graph", partial(program_text, source))
    verify_program(source)
    for stage, program in optimized(source, machine):
        dump.write(stage, partial(program_text, program))
    verify_program(program)
    plan = plan_memory(update_directly(schedule(program, machine.traffic_cost)))
    dump.write("plan", partial(plan_text, plan))
    verify_plan(plan)
    return plan


def compile_program(
    program: Program,
    *,
    dump: Path | None,
    progress: Callable[[str], None],
    schemas: Mapping[str, str] | None = None,
) -> Artifact:
    """Given the `schemas` of its operators, it also packs the Plan for runtimes."""
    stages = Dump(dump)
    progress("Optimizing")
    plan = make_plan(program, stages)
    progress(f"Generating {len(plan.kernels)} kernels")
    packed = b"" if schemas is None else encode(pack_plan(plan, schemas).plan)
    return replace(
        compile_plan(plan, stages), state_identity=identify_state(program), packed_plan=packed
    )


def pack_program(
    program: Program, schemas: Mapping[str, str], dump: Path | None = None
) -> tuple[Artifact, Packing]:
    """The Artifact has no code."""
    plan = make_plan(program, Dump(dump))
    packing, identity = pack_plan(plan, schemas), identify_state(program)
    outline = replace(without_code(plan), state_identity=identity, packed_plan=encode(packing.plan))
    return outline, packing


def compile_plan(plan: Plan, dump: Dump) -> Artifact:
    scheduled = {kernel: schedule_for_cpu(kernel) for kernel in plan.kernels}
    dump.write("loops", partial(loops_text, scheduled))
    return generate(plan, scheduled)
