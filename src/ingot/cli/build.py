"""`ingot build` and `pack`: compile a model into a folder or a file, and say what they made."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ingot import api
from ingot.artifacts.file import standalone
from ingot.artifacts.folder import build as folders
from ingot.backends.artifact import Artifact, PortSummary
from ingot.cli.examples import Shapes
from ingot.cli.models import Dynamic, Libraries, Model, dynamic_shapes, parse_ranges, read_model
from ingot.cli.options import (
    Dump,
    Gradients,
    GradientsOf,
    KeepFloat32,
    Name,
    Precision,
    Target,
    folder,
    read_options,
)
from ingot.cli.policy import Decompose, Experimental, Keep, read_policy
from ingot.ir.sizes import LARGEST_SIZE
from ingot.progress import shown_progress
from ingot.toolchain.targets import TARGETS


def build(
    model: Model,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", parser=folder, help="The build folder.")
    ],
    name: Name = "model",
    target: Target = "native",
    precision: Precision = "float32",
    keep_float32: KeepFloat32 = None,
    library: Libraries = None,
    dynamic: Dynamic = None,
    shapes: Shapes = None,
    decompose: Decompose = None,
    keep: Keep = None,
    experimental: Experimental = False,
    gradients: Gradients = False,
    gradients_of: GradientsOf = None,
    dump: Dump = None,
) -> None:
    """Compile a model into a C library."""
    started = time.monotonic()
    ranges = parse_ranges(dynamic or [])
    folders.check_request(out, name, target)
    source, examples = read_model(model, library, shapes)
    with shown_progress(in_logs=True) as progress:
        progress("Loading PyTorch")
        policy, axes = read_policy(decompose, keep, experimental), dynamic_shapes(ranges)
        options = read_options(precision, keep_float32, policy, gradients_of or gradients, dump)
        artifact = api.build_folder(source, examples, axes, out, name, target, options, progress)
    print(f"Built {out} in {time.monotonic() - started:.1f} s")
    print(*(f"  {line}" for line in _entries(artifact)), sep="\n")
    for file, what in ((TARGETS[target].products(name)[0], "code"), (f"{name}.ingot", "weights")):
        print(f"  {file}: {decimal((out / file).stat().st_size)} of {what}")


def pack(
    model: Model,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE.ingot", help="The file.")],
    embed: Annotated[
        bool, typer.Option("--embed", help="Writes it as C: an array named after the file.")
    ] = False,
    precision: Precision = "float32",
    keep_float32: KeepFloat32 = None,
    library: Libraries = None,
    dynamic: Dynamic = None,
    shapes: Shapes = None,
    decompose: Decompose = None,
    keep: Keep = None,
    experimental: Experimental = False,
    gradients: Gradients = False,
    gradients_of: GradientsOf = None,
    dump: Dump = None,
) -> None:
    """Write a model as one file of data, for a runtime to load."""
    ranges = parse_ranges(dynamic or [])
    standalone.check_target(out, embed)
    source, examples = read_model(model, library, shapes)
    with shown_progress(in_logs=True) as progress:
        progress("Loading PyTorch")
        policy, axes = read_policy(decompose, keep, experimental), dynamic_shapes(ranges)
        options = read_options(precision, keep_float32, policy, gradients_of or gradients, dump)
        artifact = api.pack_file(source, examples, axes, out, embed, options, progress)
    print(f"Packed {out}: {decimal(out.stat().st_size)}")
    print(*(f"  {line}" for line in _entries(artifact)), sep="\n")


def _entries(artifact: Artifact) -> Iterator[str]:
    for entry in artifact.entries:
        inputs, outputs = (", ".join(map(_port, ports)) for ports in (entry.inputs, entry.outputs))
        yield f"{entry.name}({inputs}) -> {outputs or 'nothing'}"
        for symbol, (low, high) in entry.ranges.items():
            yield f"  {low} <= {symbol}" + (f" <= {high}" if high < LARGEST_SIZE else "")


def _port(port: PortSummary) -> str:
    shape = ", ".join(map(str, port.shape))
    return f"{port.name}: {port.dtype}[{shape}]" + (" (mutated)" if port.mutated else "")
