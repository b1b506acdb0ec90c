"""`ingot build` and `pack`: compile a model into a folder or a file, and say what they made."""

import time
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ingot import api
from ingot.artifacts.file import standalone
from ingot.artifacts.folder import build as folders
from ingot.artifacts.folder.footprint import Footprint
from ingot.backends.artifact import Artifact, PortSummary
from ingot.cli.flags import POLICY, PRECISION, SOURCE, Flags, Name, Target, folder, with_flags
from ingot.cli.models import Model
from ingot.progress import shown_progress
from ingot.toolchain.targets import TARGETS
from ingot.tools.tables import size_range

_FLAGS = (*PRECISION, *SOURCE, *POLICY, "gradients", "gradients_of", "dump")


@with_flags(*_FLAGS)
def build(
    model: Model,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", parser=folder, help="The build folder.")
    ],
    name: Name = "model",
    target: Target = "native",
    *,
    flags: Flags,
) -> None:
    """Compile a model into a C library."""
    started = time.monotonic()
    folders.check_request(out, name, target)
    source, examples = flags.read_model(model)
    with shown_progress(in_logs=True) as progress:
        progress("Loading PyTorch")
        request = flags.request(source, examples)
        artifact, footprint = api.build_folder(request, out, name, target, progress)
    print(f"Built {out} in {time.monotonic() - started:.1f} s")
    _print_entries(artifact)
    if footprint:
        _print_footprint(footprint)
        return
    for file, what in ((TARGETS[target].products(name)[0], "code"), (f"{name}.ingot", "weights")):
        print(f"  {file}: {decimal((out / file).stat().st_size)} of {what}")


@with_flags(*_FLAGS)
def pack(
    model: Model,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE.ingot", help="The file.")],
    embed: Annotated[
        bool, typer.Option("--embed", help="Writes it as C: an array named after the file.")
    ] = False,
    *,
    flags: Flags,
) -> None:
    """Write a model as one file of data, for a runtime to load."""
    standalone.check_target(out, embed)
    source, examples = flags.read_model(model)
    with shown_progress(in_logs=True) as progress:
        progress("Loading PyTorch")
        artifact = api.pack_file(flags.request(source, examples), out, embed, progress)
    print(f"Packed {out}: {decimal(out.stat().st_size)}")
    _print_entries(artifact)


def _print_footprint(footprint: Footprint) -> None:
    if footprint.flash is not None:
        print(f"  flash: {decimal(footprint.flash)} of code and weights")
    size = footprint.workspace
    workspace = (
        "a workspace of the size that a run asks for"
        if size is None
        else f"{decimal(size)} of workspace"
    )
    print(f"  RAM: {decimal(footprint.static)} static, and {workspace}")
    print(f"  stack: at most {decimal(footprint.stack)}")


def _print_entries(artifact: Artifact) -> None:
    for entry in artifact.entries:
        inputs, outputs = (", ".join(map(_port, ports)) for ports in (entry.inputs, entry.outputs))
        print(f"  {entry.name}({inputs}) -> {outputs or 'nothing'}")
        for symbol, (low, high) in entry.ranges.items():
            print(f"    {size_range(symbol, low, high)}")


def _port(port: PortSummary) -> str:
    shape = ", ".join(map(str, port.shape))
    return f"{port.name}: {port.dtype}[{shape}]" + (" (mutated)" if port.mutated else "")
