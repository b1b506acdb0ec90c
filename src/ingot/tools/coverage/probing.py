"""Finds how operators are supported under a policy, by importing calls of them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ingot import torch_compat
from ingot.capture.program import try_capture
from ingot.ir.builder import Builder
from ingot.ir.functions import Combiner
from ingot.ir.graph import Graph
from ingot.ir.text import op_name
from ingot.lower import arithmetic, complex_values
from ingot.lower.arguments import BoundCall, leaves
from ingot.lower.decisions import Decision
from ingot.lower.diagnostics import first_line, quiet
from ingot.lower.importer import Importer
from ingot.lower.lowering import DeclinedError, Lowering, OpOverload
from ingot.lower.policy import names
from ingot.lower.policy.categories import category_of
from ingot.lower.policy.policy import Policy
from ingot.lower.rule import Rule
from ingot.lower.symbolic import SizeTable
from ingot.lower.tensors import WeightTable
from ingot.tools.coverage.operator_report import Description, RuleSummary
from ingot.tools.coverage.report import Coverage, Row, Support
from ingot.tools.coverage.samples import Operand, runs_eagerly, samples, with_tensors

_MOST_SAMPLES = 12
_UNTRIED = "no sample call of it could be made up, so this was not tried"


@dataclass(frozen=True)
class _Trial:
    row: Row
    sample: BoundCall | None = None
    decisions: Sequence[Decision] = ()
    graph: Graph | None = None


def core_coverage(policy: Policy) -> Coverage:
    rows = tuple(_trial(operator, policy).row for operator in names.core_operators())
    return Coverage(_torch_version(), None, rows)


def model_coverage(
    name: str, source: Any, example_inputs: Any, dynamic_shapes: Any, policy: Policy
) -> Coverage:
    """Lists each operator of a model, with the worst support that any of its calls gets."""
    captured, problems = try_capture(source, example_inputs, dynamic_shapes, policy)
    decisions = captured.decisions
    calls = [_row(x.operator, x.choice, x.reason) for x in decisions if x.depth == 0]
    listed = {x.origin for x in decisions if x.choice is None}
    calls += [
        Row(x.origin.operator, "other", Support.UNSUPPORTED, reason=x.reason)
        for x in problems
        if x.origin not in listed
    ]
    rows = []
    for operator in sorted({row.operator for row in calls}):
        alike = [row for row in calls if row.operator == operator]
        worst = max(alike, key=lambda row: list(Support).index(row.status))
        rows.append(replace(worst, calls=len(alike)))
    return Coverage(_torch_version(), name, tuple(rows))


def describe(operator: OpOverload, policy: Policy) -> Description:
    trial, own = _trial(operator, policy), policy.user_rule(operator)
    active = [own, *([] if policy.is_disabled(operator) else policy.rules(operator))]
    every = [own, *replace(policy, experimental=True).rules(operator)]
    rules = (
        RuleSummary(rule.source, rule.category, rule.place, at < len(active))
        for at, rule in enumerate(every)
        if rule
    )
    inner = (x for x in trial.decisions if x.operator is not operator or x.depth)
    return Description(
        trial.row,
        torch_compat.schema(operator),
        tuple(rules),
        _arguments_text(trial.sample) if trial.sample else None,
        tuple(dict.fromkeys(str(x.operator) for x in inner if not isinstance(x.choice, Rule))),
        tuple(sorted(set(_primitives(trial.graph)))) if trial.graph else (),
    )


def _torch_version() -> str:
    return str(torch.__version__).partition("+")[0]


def _row(operator: OpOverload, choice: Lowering | Rule | None, reason: str = "") -> Row:
    name, category = str(operator), category_of(operator)
    if isinstance(choice, Rule):
        return Row(name, category, Support.DECOMPOSED, choice.source, reason)
    return Row(name, category, Support.LOWERED if choice else Support.UNSUPPORTED, None, reason)


def _trial(operator: OpOverload, policy: Policy) -> _Trial:
    """Imports sample calls until one succeeds, or one fails although eager accepts it."""
    try:
        choice, reason = next(iter(policy.choices(operator)), None), "it has no lowering or rule"
    except DeclinedError as declined:
        choice, reason = None, str(declined)
    with quiet():
        for sample in itertools.islice(samples(operator), _MOST_SAMPLES):
            try:
                trial = _import(sample, policy)
            except Exception as error:  # Tracing runs PyTorch's and the user's rules.
                trial = _Trial(_row(operator, None, f"it failed: {first_line(error)}"), sample)
            if trial.graph or not choice or runs_eagerly(sample):
                return trial
    return _Trial(_row(operator, choice, _UNTRIED if choice else reason))


def _import(sample: BoundCall, policy: Policy) -> _Trial:
    """Traces one sample call, and lowers it to a Graph."""
    operator, tracer = sample.operator, torch_compat.Tracer()
    tensors = [x for x in leaves(with_tensors(sample, tracer).arguments) if torch.is_tensor(x)]

    def call(*inputs: torch.Tensor) -> list[Any]:
        remaining = iter(inputs)
        filled = sample.map(lambda x: next(remaining) if isinstance(x, Operand) else x)
        return leaves(filled.apply(operator))

    builder, sizes = Builder(), SizeTable()
    importer = Importer(builder, policy, WeightTable(), {})
    module = tracer.trace(call, tensors, whole=True)
    params = [builder.param(complex_values.stored_type(sizes.type(x))) for x in tensors]
    pairs = zip(params, tensors, strict=True)
    held = [complex_values.loaded(builder, param, x.is_complex()) for param, x in pairs]
    results = importer.run(module, sizes, held)
    if problem := next(iter(importer.problems.values()), None):
        return _Trial(_row(operator, None, problem.reason), sample)
    graph = builder.finish([arithmetic.in_memory(builder, x) for x in results if x is not None])
    row = Row(str(operator), category_of(operator), Support.LOWERED)
    if torch_compat.mutates(operator):  # Functionalization has replaced it.
        row = replace(row, status=Support.DECOMPOSED, source="pytorch")
    for decision in importer.decisions:
        if decision.operator is operator and not decision.depth:
            row = _row(operator, decision.choice)
    return _Trial(row, sample, importer.decisions, graph)


def _arguments_text(sample: BoundCall) -> str:
    pairs = zip(torch_compat.parameters(sample.operator), sample.arguments, strict=True)
    return ", ".join(
        f"{parameter.name}={list(x) if isinstance(x, tuple) else x!r}"
        for parameter, x in pairs
        if x is not None
    )


def _primitives(graph: Graph) -> Iterable[str]:
    for node in graph.nodes:
        combiners = (x.name for x in vars(node.op).values() if isinstance(x, Combiner))
        yield op_name(node.op) + "".join(f"({name})" for name in combiners)
        for body in node.op.bodies:
            yield from _primitives(body)
