"""Makes an explanation, by running the compiler up to the C."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ingot._jit.graphs import GraphCompiler
from ingot.api import Request
from ingot.calibration import with_precision
from ingot.capture.program import try_capture
from ingot.dump import Dump
from ingot.ir import sizes
from ingot.ir.graph import Origin
from ingot.ir.plan import Buffer, Call, Copy, Kernel, Procedure, Region, Space, accesses
from ingot.ir.program import Entry, Program
from ingot.ir.sizes import Symbol
from ingot.lower.decisions import Decision
from ingot.lower.diagnostics import Problem
from ingot.lower.rule import Rule
from ingot.options import JitOptions
from ingot.pipeline import compile_plan, make_plan
from ingot.tools import work
from ingot.tools.explain.report import (
    LEFT_TO_PYTORCH,
    Allocation,
    EntryPlan,
    Explanation,
    KernelCall,
    OperatorOutcome,
)
from ingot.tools.subject import by_name

_MOST_LINES = 5


def explanation(request: Request, options: JitOptions) -> Explanation:
    source, examples, dynamic_shapes, _, task = request
    compiler = GraphCompiler(options)
    captured, problems = try_capture(
        source, examples, dynamic_shapes, compiler.policy, differentiated=options.gradients
    )
    captured = task.marked(captured) if task else captured
    program, known = captured.program, dict(captured.example_sizes)
    if problems or options.torch_executed_ops or options.min_block_size > 1:
        # The JIT may cut the model into segments, so show each of those as an entry point.
        entries: list[Entry] = []
        for name, exported in captured.exports.items():
            cut = compiler.cut(exported.program.graph_module)
            problems += cut.left
            for number, (level, imported) in enumerate(sorted(cut.imports.items())):
                assert imported.entry is not None
                signature = replace(imported.entry.signature, name=f"{name}_segment{number}")
                entries.append(replace(imported.entry, signature=signature))
                known[signature.name] = cut.subgraphs[level].examples
        program = Program(tuple(entries)) if problems else program
    dump = Dump(options.dump)
    # Samples are inputs of the whole model, not of its segments.
    chosen = options if program is captured.program else replace(options, calibration=None)
    plan = make_plan(with_precision(replace(captured, program=program), chosen), dump)
    kernels = dict(compile_plan(plan, dump).kernels)
    names = dict(zip(plan.kernels, kernels, strict=True))
    pairs = zip(plan.procedures, plan.arenas, strict=True)
    return Explanation(
        tuple(_uses(captured.decisions, problems)),
        tuple(_entry(x, arena, known.get(x.signature.name, {}), names) for x, arena in pairs),
        kernels,
        sizes.value_at(plan.weights.size, {}),
        sizes.value_at(plan.state.size, {}),
    )


def _uses(decisions: Sequence[Decision], problems: Iterable[Problem]) -> Iterator[OperatorOutcome]:
    """Groups the model's calls by operator and outcome. Those left to PyTorch come first."""
    left = {problem.origin: problem.reason for problem in problems}
    groups: defaultdict[tuple[str, str, str], list[Origin]] = defaultdict(list)
    for origin, reason in left.items():
        groups[origin.operator, LEFT_TO_PYTORCH, reason].append(origin)
    for decision in (x for x in decisions if x.depth == 0 and x.origin not in left):
        rule = decision.choice if isinstance(decision.choice, Rule) else None
        status = ("decomposed", _described(rule)) if rule else ("kept", "")
        groups[str(decision.operator), *status].append(decision.origin)
    for key, origins in sorted(
        groups.items(), key=lambda item: (item[0][1] != LEFT_TO_PYTORCH, item[0])
    ):
        lines = tuple(dict.fromkeys(origin.line for origin in origins if origin.line))
        yield OperatorOutcome(*key, len(origins), lines[:_MOST_LINES])


def _described(rule: Rule) -> str:
    whose = {"pytorch": "PyTorch's", "ingot": "Ingot's", "user": "your"}[rule.source]
    place = f" at {rule.place}" if rule.source == "user" else ""
    return f"{whose} rule ({rule.category}){place}"


def _entry(
    procedure: Procedure, arena: Region, known: Mapping[Symbol, int], names: Mapping[Kernel, str]
) -> EntryPlan:
    known = work.with_data_sizes(procedure, known)
    shown = {x: size for x, size in known.items() if x not in procedure.limits.values()}
    calls: list[KernelCall] = []
    writers: dict[Buffer, int] = {}
    moments = []  # For each call, its time on the scale of the buffers' lifetimes.
    for moment, step in enumerate(accesses(procedure.steps)):
        if isinstance(step, Call):
            needs = sorted({writers[x] for x in step.reads + step.writes if x in writers})
            writers.update(dict.fromkeys(step.writes, len(calls)))
            calls.append(_call(step, names[step.kernel], needs, known))
            moments.append(moment)
        elif isinstance(step, Copy) and step.source in writers:
            writers[step.target] = writers[step.source]
    lifetimes = procedure.lifetimes()

    def allocation(buffer: Buffer) -> Allocation:
        span = lifetimes[buffer]
        last = max(0, bisect.bisect_left(moments, span.stop) - 1)
        first = min(last, bisect.bisect_left(moments, span.start))
        offset, size = (
            sizes.value_at(arena.offsets[buffer], known),
            sizes.value_at(buffer.type.nbytes, known),
        )
        return Allocation(str(buffer.type), offset, size, first, last)

    held = {buffer: allocation(buffer) for buffer in arena.offsets}
    alive: defaultdict[int, int] = defaultdict(int)
    for buffer, each in held.items():
        for moment in lifetimes[buffer]:
            alive[moment] += each.bytes
    totals = sizes.value_at(arena.size, known), max(alive.values(), default=0)
    return EntryPlan(
        procedure.signature.name, by_name(shown), tuple(calls), tuple(held.values()), *totals
    )


def _call(call: Call, name: str, needs: Sequence[int], known: Mapping[Symbol, int]) -> KernelCall:
    origin = work.main_origin(call)
    reasons = (x.reason if x.space is Space.ARENA else "it is a result" for x in call.writes)
    return KernelCall(
        name,
        work.operators(call),
        origin.module,
        origin.line,
        tuple(str(buffer.type) for buffer in call.writes),
        "; ".join(dict.fromkeys(reasons)),
        tuple(needs),
        sizes.value_at(work.flops(call.kernel), known),
        sizes.value_at(work.bytes_moved(call.kernel), known),
    )
