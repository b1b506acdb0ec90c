"""Judges the compiled model and eager PyTorch against float64."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ingot.capture.exported import example_of, user_outputs
from ingot.capture.products import has_cotangent
from ingot.errors import IngotError, InputError, UnsupportedError
from ingot.ir.custom import Instance
from ingot.ir.program import general_name
from ingot.lower.diagnostics import first_line
from ingot.runtime.model import entries_of
from ingot.tools.reaching import untaken
from ingot.tools.subject import NO_EXAMPLES, Inputs, Subject, by_name, sizes_of
from ingot.tools.verify import reference
from ingot.tools.verify.locating import locate
from ingot.tools.verify.reference import ReferenceRun
from ingot.tools.verify.report import Comparison, Divergence, Verification
from ingot.tools.verify.reproducing import write_script
from ingot.tools.verify.sensitivity import layer_losses
from ingot.tools.verify.texts import text_verification
from ingot.tools.verify.tolerances import LOW_PRECISION_LIMITS, error_of, limit_for
from ingot.tools.verify.trials import other_sizes

_COMPILED_IS_OFF = "the compiled model is wrong"
_GRADIENT_IS_OFF = "the compiled gradient is wrong"
_TRACE_IS_OFF = "eager differs from its own trace"
_LOSES_TOO_MUCH = "the precision loses too much; keep the layers that lose most in float32"
_BOTH_REFUSE = "both refuse them"
_FROZEN = "the model does something else on these inputs than when PyTorch traced it"


def task_verification(subject: Subject, samples: Sequence[Any], out: Path | None) -> Verification:
    """`samples` are what a user would call the model with."""
    task = subject.request.task
    assert task is not None
    if task.writer:
        return text_verification(subject, task.writer, samples)
    calls = (call for sample in samples for call in task.calls(sample))
    return verification(subject, list(map(subject.captured.flattened, calls)), out)


def verification(subject: Subject, given: Sequence[Inputs], out: Path | None) -> Verification:
    if any(x.signature.generator for x in subject.plan.procedures):
        raise UnsupportedError("the model draws random numbers, which are not eager's; call eval()")
    if not (trials := list(_trials(subject, given))):
        raise IngotError(NO_EXAMPLES)
    comparisons: list[Comparison] = []
    divergence, samples = None, []
    for general, label, inputs in trials:
        name = subject.captured.serving(general, [x.shape for x in inputs])
        found = list(_compare(subject, name, label, inputs))
        comparisons += found
        samples += (
            [(name, inputs)] if not any(x.note.startswith(_BOTH_REFUSE) for x in found) else []
        )
        problems = [x.problem for x in found if x.problem]
        if problems and divergence is None:
            divergence = _divergence(subject, name, inputs, problems, out)
    if all(x.note.startswith(_BOTH_REFUSE) for x in comparisons):
        raise InputError(f"nothing was compared, as {comparisons[0].note}; give valid inputs")
    first = {name: inputs for name, _, inputs in reversed(trials)}
    losses = (
        x for name in first for x in layer_losses(subject.captured.exports[name], first[name])
    )
    ranked = sorted(losses, key=lambda loss: -max(loss.bfloat16, loss.int8))
    return Verification(
        divergence is None,
        tuple(comparisons),
        divergence,
        tuple(ranked),
        tuple(untaken(subject.captured, samples)),
        tuple(subject.choices),
    )


def _trials(
    subject: Subject, given: Sequence[Inputs]
) -> Iterator[tuple[str, str, Sequence[Tensor]]]:
    """Yields each call to compare: its entry point, a label, and its inputs."""
    examples = subject.examples()
    for number, each in enumerate(given):
        for name, inputs in each.items():
            _run(subject, name, inputs)  # Raises if they do not fit, which is no mismatch.
            yield name, f"inputs {number}", inputs
    for name, example in {**(given[0] if given else {}), **examples}.items():
        procedure = subject.procedures[name]
        sizes = sizes_of(procedure.signature, example)
        fits = all(symbol.low <= value <= symbol.high for symbol, value in sizes.items())
        if name in examples and fits:
            yield name, "the example", example
        yield from ((name, "the example", x) for x in other_sizes(procedure, example))


def _run(subject: Subject, name: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Runs the compiled model. Returns its outputs, and then the inputs that it mutates."""
    entry, copies = entries_of(subject.model)[general_name(name)], [x.clone() for x in inputs]
    subject.model.reset()
    outputs = entry.run(copies)
    pairs = zip(entry.signature.inputs, copies, strict=True)
    return [*outputs, *(x for port, x in pairs if port.mutated)]


def _compare(
    subject: Subject, name: str, label: str, inputs: Sequence[Tensor]
) -> Iterator[Comparison]:
    """Compares each output of one call. `name` may be that of a specialization."""
    general, exported = general_name(name), subject.captured.traces[name][0]
    signature = entries_of(subject.model)[general].signature
    known = by_name(sizes_of(subject.procedures[general].signature, inputs))
    row = Comparison(general, label, known, "all", math.nan, math.nan, math.nan)
    copies, failures = [x.clone() for x in inputs], {}
    try:
        eager = reference.eager_outputs(subject.captured.exports[general], copies)
    except Exception as error:  # This runs the user's model, which can raise anything.
        failures["eager"] = first_line(error)
    try:
        compiled = _run(subject, name, inputs)
    except InputError as error:
        failures["the compiled model"] = first_line(error)
    if len(failures) == 2:
        yield replace(row, note=f"{_BOTH_REFUSE}: {failures['the compiled model']}")
    elif failures:
        who, why = failures.popitem()
        yield replace(row, problem=f"only {who} refuses them: {why}")
    else:
        eager += [x for port, x in zip(signature.inputs, copies, strict=True) if port.mutated]
        ports = [*signature.outputs, *(port for port in signature.inputs if port.mutated)]
        traced, exact = (ReferenceRun(exported, inputs, wide).results for wide in (False, True))
        if len(eager) != len(compiled):
            yield replace(row, problem=_TRACE_IS_OFF)
            return
        for port, *results in zip(ports, compiled, eager, traced, exact, strict=True):
            yield _judged(replace(row, output=port.name), subject.options.precision, *results)
        if f"{name}_vjp" in subject.captured.products:
            yield from _compare_gradients(
                subject, name, row, inputs, compiled[: len(signature.outputs)]
            )


def _compare_gradients(
    subject: Subject,
    name: str,
    row: Comparison,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> Iterator[Comparison]:
    exported, entry = subject.captured.products[f"{name}_vjp"], f"{general_name(name)}_vjp"
    generator = torch.Generator().manual_seed(0)
    forward = subject.captured.traces[name][0]
    nodes = itertools.compress(user_outputs(forward.program), forward.is_port)
    results = itertools.compress(outputs, (has_cotangent(example_of(x)) for x in nodes))
    vectors = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in results]
    compiled = _run(subject, entry, [*inputs, *vectors])
    eager = reference.eager_outputs(exported, [x.clone() for x in (*inputs, *vectors)])
    runs = (ReferenceRun(exported, inputs, wide, cotangents=vectors) for wide in (False, True))
    references = (x.returned[len(x.returned) - len(eager) :] for x in runs)
    ports = entries_of(subject.model)[entry].signature.outputs
    for port, *found in zip(ports, compiled, eager, *references, strict=True):
        judged = _judged(replace(row, output=port.name), subject.options.precision, *found)
        yield replace(judged, problem=judged.problem.replace(_COMPILED_IS_OFF, _GRADIENT_IS_OFF))


def _judged(
    row: Comparison, precision: str, compiled: Tensor, eager: Tensor, traced: Tensor, exact: Tensor
) -> Comparison:
    ours, theirs = error_of(compiled, exact), error_of(eager, exact)
    limit = limit_for(compiled.dtype, error_of(traced, exact))
    if precision in LOW_PRECISION_LIMITS:
        limit = max(limit, LOW_PRECISION_LIMITS[precision])
    # Where float64 takes another path, as at an overflow or a tie, agreeing with eager is enough.
    if error_of(compiled, eager) <= limit_for(compiled.dtype):
        problem = ""
    elif ours > limit:
        problem = _LOSES_TOO_MUCH if precision in LOW_PRECISION_LIMITS else _COMPILED_IS_OFF
    else:
        problem = _TRACE_IS_OFF if theirs > limit else ""
    return replace(row, compiled_error=ours, eager_error=theirs, limit=limit, problem=problem)


def _divergence(
    subject: Subject, name: str, inputs: Sequence[Tensor], problems: Sequence[str], out: Path | None
) -> Divergence:
    if _COMPILED_IS_OFF not in problems:
        return Divergence(_FROZEN if _TRACE_IS_OFF in problems else problems[0])
    run = ReferenceRun(subject.captured.traces[name][0], inputs, keep=True)
    found, nodes = locate(subject, name, inputs, run)
    if any(isinstance(x, Instance) for x in subject.procedures[name].signature.state):
        return found  # A part of the model would lose the calls that filled its objects.
    return replace(found, script=str(write_script(subject, run, nodes, out)))
