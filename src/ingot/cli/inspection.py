"""`ingot explain`, `ingot verify` and `ingot profile`."""

import json as json_format
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from ingot.cli.arrays import as_tensor, chosen_entry, read_inputs
from ingot.cli.files import write_text
from ingot.cli.flags import POLICY, PRECISION, SOURCE, Flags, folder, repeatable, with_flags
from ingot.cli.media import read_samples, read_sound
from ingot.cli.models import Model
from ingot.cli.reports import Json, deliver, preparing_report
from ingot.tools import public

if TYPE_CHECKING:
    from ingot.tools.subject import Inputs, Subject

EntryName: TypeAlias = Annotated[
    str | None, typer.Option("--entry", help="The entry point that --inputs are for.")
]


@with_flags(*PRECISION, *SOURCE, *POLICY)
def explain(
    model: Model,
    flags: Flags,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also writes it as one page.")
    ] = None,
    json: Json = None,
) -> None:
    """Show what the compiler makes of a model, without running a C compiler."""
    source, examples = flags.read_model(model)
    with preparing_report() as progress:
        progress("Compiling")
        axes = flags.dynamic_shapes()
        report = public.explain(source, examples, dynamic_shapes=axes, **flags.keywords())
    if html:
        write_text(html, report.html())
    deliver(str(report), report.data(), json)


@with_flags("threads", *PRECISION, *SOURCE, *POLICY)
def verify(
    model: Model,
    inputs: Annotated[
        list[Path] | None,
        repeatable(
            metavar="FILE", help="More inputs to try: .npz, or a task's .txt, image or sound."
        ),
    ] = None,
    entry: EntryName = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="DIR",
            parser=folder,
            help="Where a script that reproduces a mismatch goes.",
        ),
    ] = None,
    *,
    flags: Flags,
    json: Json = None,
) -> None:
    """Compare the compiled model with eager PyTorch, and find the kernel to blame."""
    with preparing_report() as progress:
        progress("Compiling")
        subject = read_subject(model, flags)
        progress("Comparing")
        from ingot.tools.verify.verifying import task_verification, verification

        if flags.task == "transcribe":
            sounds = [read_sound(str(file), subject.model.sample_rate) for file in inputs or ()]
            report = task_verification(subject, sounds, out)
        elif flags.task:
            report = task_verification(subject, list(read_samples(inputs or ())), out)
        else:
            samples = [read_sample(subject, file, entry) for file in inputs or ()]
            report = verification(subject, samples, out)
    deliver(str(report), report.data(), json)
    if not report.passed:
        raise typer.Exit(1)


@with_flags("threads", *PRECISION, *SOURCE, *POLICY)
def profile(
    model: Model,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Inputs in place of the example.")
    ] = None,
    entry: EntryName = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Writes a trace that Perfetto opens.")
    ] = None,
    *,
    flags: Flags,
    json: Json = None,
) -> None:
    """Time each kernel of a model."""
    with preparing_report() as progress:
        progress("Compiling")
        subject = read_subject(model, flags)
    from ingot.tools.profile.timing import profile_kernels

    report = profile_kernels(subject, read_sample(subject, inputs, entry) if inputs else {})
    if trace:
        write_text(trace, json_format.dumps(report.trace()))
    deliver(str(report), report.data(), json)


def read_subject(model: str, flags: Flags) -> "Subject":
    source, examples = flags.read_model(model)
    from ingot.tools.subject import Subject  # Late, so that a bad MODEL fails before torch loads.

    return Subject(flags.request(source, examples))


def read_sample(subject: "Subject", file: Path, entry: str | None) -> "Inputs":
    """Reads the inputs of one entry point from a NumPy file, as tensors."""
    name = chosen_entry(list(subject.captured.exports), entry)
    procedure = subject.procedures[name]
    dtypes = (port.type.dtype for port in procedure.ports)
    arrays = read_inputs([file], dict(zip(procedure.signature.inputs, dtypes, strict=False)))
    return {name: list(map(as_tensor, arrays))}
