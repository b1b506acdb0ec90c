"""The compiler's stages in order, from a Program to C or to data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ingot.backends.artifact import Artifact
from ingot.backends.bytecode.assemble import Assembly, assemble
from ingot.backends.bytecode.encoding import encode
from ingot.backends.cpu.generate import generate, loops_text
from ingot.backends.cpu.schedule import schedule_for_cpu
from ingot.backends.outline import without_code
from ingot.dump import Dump
from ingot.ir.plan import Plan
from ingot.ir.plan_text import plan_text
from ingot.ir.program import Program
from ingot.ir.text import program_text
from ingot.ir.verify import verify_program
from ingot.ir.verify_plan import verify_plan
from ingot.passes.fusion.chains import chain_calls, peak_bytes
from ingot.passes.graph.choose_convolutions import choose_convolutions
from ingot.passes.graph.choose_layouts import choose_layouts
from ingot.passes.graph.fold_batch_norm import fold_batch_norm
from ingot.passes.graph.fold_constants import fold_constants
from ingot.passes.graph.gather_first import gather_first
from ingot.passes.graph.identify_state import identify_state
from ingot.passes.graph.narrow import narrow
from ingot.passes.graph.prepack_weights import prepack_weights
from ingot.passes.graph.select_branches import select_branches
from ingot.passes.graph.simplify import simplify
from ingot.passes.graph.split_reductions import split_reductions
from ingot.passes.memory.assign_capacities import assign_capacities
from ingot.passes.memory.bufferize import bufferize
from ingot.passes.memory.coalesce import coalesce
from ingot.passes.memory.join_in_place import join_in_place
from ingot.passes.memory.overwrite_bases import overwrite_bases
from ingot.passes.memory.plan_memory import plan_memory
from ingot.passes.memory.scatter_patches import scatter_patches
from ingot.passes.memory.update_directly import update_directly
from ingot.passes.quantize.expand_quantization import expand_quantization
from ingot.passes.quantize.join_products import join_products
from ingot.passes.quantize.lower_precision import lower_precision

# Simplifying comes both before and after folding, since each makes work for the other.
_GRAPH_PASSES = (
    select_branches,
    simplify,
    fold_constants,
    fold_batch_norm,
    fold_constants,
    simplify,
    narrow,
    gather_first,
    lower_precision,
    join_products,
    expand_quantization,
    choose_convolutions,
    prepack_weights,
    split_reductions,
    scatter_patches,
    choose_layouts,
    overwrite_bases,
)
_WORTH_SAVING = 0.9
"""Chains cost code, so they must bring the peak of memory down to this share."""


@dataclass(frozen=True)
class Machine:
    """All that a Plan knows of the kind of machine that it is for."""

    passes: Sequence[Callable[[Program], Program]]
    traffic_cost: int
    """The cost of storing an element and loading it again, in additions."""
    saves_memory: bool = False
    """Whether kernels run band by band wherever that lowers the peak, not only for speed."""


CPU = Machine(_GRAPH_PASSES, traffic_cost=8)
MICROCONTROLLER = replace(CPU, saves_memory=True)
GPU = Machine(
    [x for x in _GRAPH_PASSES if x not in (lower_precision, split_reductions)], traffic_cost=256
)
"""It has no integer kernels, and its schedule splits reductions itself once it knows the sizes."""


def optimized(program: Program, machine: Machine = CPU) -> Iterator[tuple[str, Program]]:
    """Runs the passes over Graphs, and yields the name and the result of each."""
    for change in machine.passes:
        program = change(program)
        yield change.__name__.replace("_", "-"), program


def make_plan(source: Program, dump: Dump, machine: Machine = CPU) -> Plan:
    dump.write("graph", partial(program_text, source))
    verify_program(source)
    for stage, program in optimized(source, machine):
        dump.write(stage, partial(program_text, program))
    verify_program(program)
    procedures = coalesce(update_directly(bufferize(program, machine.traffic_cost)))
    procedures = join_in_place(procedures)
    plan = plan_memory(assign_capacities(chain_calls(procedures)))
    if machine.saves_memory:
        in_bands = plan_memory(assign_capacities(chain_calls(procedures, for_memory=True)))
        plan = in_bands if peak_bytes(in_bands) < _WORTH_SAVING * peak_bytes(plan) else plan
    dump.write("plan", partial(plan_text, plan))
    verify_plan(plan)
    return plan


def compile_program(
    program: Program,
    *,
    dump: Path | None,
    progress: Callable[[str], None],
    schemas: Mapping[str, str] | None = None,
    machine: Machine = CPU,
) -> Artifact:
    """Generates a Program's C. Given its operators' `schemas`, it adds bytecode for runtimes."""
    stages = Dump(dump)
    progress("Optimizing")
    plan = make_plan(program, stages, machine)
    progress(f"Generating {len(plan.kernels)} kernels")
    bytecode = b"" if schemas is None else encode(assemble(plan, schemas).plan)
    return replace(
        compile_plan(plan, stages), state_identity=identify_state(program), bytecode=bytecode
    )


def pack_program(
    program: Program, schemas: Mapping[str, str], dump: Path | None = None
) -> tuple[Artifact, Assembly]:
    """Assembles a Program as bytecode. The Artifact has no C."""
    plan = make_plan(program, Dump(dump))
    assembly, identity = assemble(plan, schemas), identify_state(program)
    outline = replace(without_code(plan), state_identity=identity, bytecode=encode(assembly.plan))
    return outline, assembly


def compile_plan(plan: Plan, dump: Dump) -> Artifact:
    scheduled = {kernel: schedule_for_cpu(kernel) for kernel in plan.kernels}
    dump.write("loops", partial(loops_text, scheduled))
    return generate(plan, scheduled)
