"""`ingot ops list`, `trace`, `merge` and `graph`, which write YAML about operators."""

import functools
import importlib
import operator
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from ingot.artifacts.operators.dependencies import (
    DependencyGraph,
    is_recorded,
    packet_of,
    recorded_rows,
)
from ingot.artifacts.operators.operator_list import OperatorList
from ingot.artifacts.operators.reading import parse_list, read_list
from ingot.cli.files import write_text
from ingot.cli.flags import (
    POLICY,
    SOURCE,
    Flags,
    with_flags,
)
from ingot.cli.inspection import EntryName, read_sample, read_subject
from ingot.cli.models import Model, load_libraries
from ingot.cli.reports import preparing_report
from ingot.errors import IngotError
from ingot.lower.policy.public import Decompositions, policy_of
from ingot.tasks import tokenizer

Out: TypeAlias = Annotated[
    Path | None,
    typer.Option("--out", "-o", metavar="FILE.yaml", help="Saves it in place of printing it."),
]
Training: TypeAlias = Annotated[
    bool, typer.Option("--gradients", help="Adds what training needs, and marks all as such.")
]


@with_flags(*SOURCE, *POLICY)
def list_operators(
    model: Model,
    out: Out = None,
    gradients: Training = False,
    *,
    flags: Flags,
) -> None:
    """List the operators, dtypes and classes in a model's graph."""
    source, examples = flags.read_model(model)
    with preparing_report() as progress:
        progress("Capturing the model")
        from ingot.capture.program import capture
        from ingot.capture.usage import usage

        asked = replace(flags, gradients=gradients).request(source, examples).resolved()
        policy, wanted = policy_of(asked.options.decompositions), asked.options.gradients
        captured = capture(
            asked.source, asked.example_inputs, asked.dynamic_shapes, policy, differentiated=wanted
        )
    _deliver(usage(captured, Path(model).name, gradients).text(), out)


@with_flags(*SOURCE, *POLICY)
def trace(
    model: Model,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.npz", help="A sample in place of the example. May be repeated."),
    ] = None,
    entry: EntryName = None,
    out: Out = None,
    gradients: Training = False,
    *,
    flags: Flags,
) -> None:
    """List the operators, dtypes and classes that sample inputs really use."""
    with preparing_report() as progress:
        progress("Capturing the model")
        subject = read_subject(model, replace(flags, gradients=gradients))
        from ingot.capture.usage import usage
        from ingot.tools.reaching import differentiated, reached
        from ingot.tools.subject import NO_EXAMPLES

        given = [read_sample(subject, file, entry) for file in inputs or ()] or [subject.examples()]
        if not (samples := [sample for each in given for sample in each.items()]):
            raise IngotError(NO_EXAMPLES)
        roots = reached(subject.captured, samples)
        if gradients:
            roots |= differentiated(subject.captured, {name for name, _ in samples})
    _deliver(usage(subject.captured, Path(model).name, gradients, roots).text(), out)


def merge(
    lists: Annotated[list[Path], typer.Argument(metavar="FILE", help="Lists of operators.")],
    out: Out = None,
) -> None:
    """Unite lists of operators."""
    _deliver(functools.reduce(operator.or_, map(read_list, lists)).text(), out)


@with_flags("library", *POLICY)
def graph(
    operators: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OP]...", help="Where to begin. Without any, at every operator."),
    ] = None,
    out: Out = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Puts what their gradients need under __ROOT__.")
    ] = False,
    *,
    flags: Flags,
) -> None:
    """Show which operators and primitives each operator may need."""
    load_libraries(flags.library)
    listed = _listed(operators or [])
    with preparing_report():
        request = flags.decompositions()
        text = dependency_graph(request, [listed]).text(listed.operators, gradients)
    _deliver(text, out)


def dependency_graph(
    request: Decompositions, lists: Sequence[OperatorList], has_models: bool = False
) -> DependencyGraph:
    """The graph for these lists, and any models. It loads PyTorch only if the table will not do."""
    if any(x.startswith(f"{tokenizer.NAMESPACE}::") for each in lists for x in each.operators):
        importlib.import_module(f"{tokenizer.__name__}.library")
    # Whatever defines a rule or a custom operator has loaded PyTorch.
    if not has_models and "torch" not in sys.modules and request == Decompositions():
        uses = (item for listing in lists for item in listing.operators.items())
        if all(is_recorded(name, use) for name, use in uses):
            return DependencyGraph()
    from ingot.tools.dependencies import PolicyGraph

    return PolicyGraph(policy_of(request))


def _listed(names: Sequence[str]) -> OperatorList:
    """Unlike a list in a file, the command line may leave out `aten`, as in `add.Tensor`."""
    full = [f"aten::{x}" if f"aten::{packet_of(x)}" in recorded_rows() else x for x in names]
    return parse_list("\n".join(full), "the command line") if names else OperatorList()


def _deliver(text: str, out: Path | None) -> None:
    if out is None:
        print(text, end="")
    else:
        write_text(out, text)
