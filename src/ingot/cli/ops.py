"""`ingot ops`: what Ingot makes of operators. Each command here loads PyTorch only once it runs."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from ingot.cli.flags import POLICY, Flags, with_flags
from ingot.cli.models import OptionalModel, load_libraries
from ingot.cli.reports import Json, ReportCommand, deliver, preparing_report
from ingot.cli.selection import graph, list_operators, merge, trace
from ingot.lower.policy.public import policy_of
from ingot.tools.coverage.report import Coverage

ops = typer.Typer(help="Look at operators, and how they are supported.")
ops.command("list")(list_operators)
ops.command()(trace)
ops.command()(graph)
ops.command()(merge)


@ops.command(cls=ReportCommand)
@with_flags("library", *POLICY)
def show(
    operator: Annotated[
        str,
        typer.Argument(metavar="OP", help="As in aten.var.correction, or var for all overloads."),
    ],
    flags: Flags,
    json: Json = None,
) -> None:
    """Show an operator's schema, its rule, and the primitives that it comes down to."""
    from ingot.lower.policy import names
    from ingot.tools.coverage.probing import describe

    load_libraries(flags.library)
    overloads = names.compilable(names.canonical(operator))
    policy = policy_of(flags.decompositions())
    found = [describe(overload, policy) for overload in overloads]
    deliver("\n\n".join(x.text() for x in found), {"operators": [x.data() for x in found]}, json)


@ops.command(cls=ReportCommand)
@with_flags("dynamic", "shapes", "library", *POLICY)
def coverage(
    model: OptionalModel = None,
    *,
    flags: Flags,
    json: Json = None,
    against: Annotated[
        Path | None, typer.Option(metavar="OLD.json", help="Lists what changed since that report.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Prints it as Markdown.")] = False,
) -> None:
    """List how each operator of MODEL is supported, or without one each core ATen operator."""
    if (flags.dynamic or flags.shapes) and model is None:
        flag = "--dynamic" if flags.dynamic else "--input"
        raise typer.BadParameter("it needs a MODEL", param_hint=flag)
    if markdown and against:
        raise typer.BadParameter("it does not go with --against", param_hint="--markdown")
    old = Coverage.read(against) if against else None
    load_libraries(flags.library)
    source, examples = (None, None) if model is None else flags.read_model(model)
    with preparing_report() as progress:
        progress("Trying operators")
        from ingot.tools.coverage.probing import core_coverage, model_coverage

        policy = policy_of(flags.decompositions())
        if model is None:
            report = core_coverage(policy)
        else:
            report = model_coverage(model, source, examples, flags.dynamic_shapes(), policy)
    if old is None:
        deliver(report.markdown() if markdown else report.text(), report.data(), json)
    else:
        changes = [dataclasses.asdict(change) for change in report.changes_since(old)]
        deliver(report.comparison(old), {**report.data(), "changes": changes}, json)
