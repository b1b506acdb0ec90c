"""`ingot build`: compiles a model into a build folder, and says what it made."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ingot import api, toolchain
from ingot.cli.models import Dynamic, Libraries, Model, dynamic_shapes, parse_ranges, read_model
from ingot.cli.policy import Decompose, Experimental, Keep, read_policy
from ingot.cli.precision import KeepFloat32, Precision
from ingot.codegen.artifact import Artifact, PortSummary
from ingot.ir.sizes import LARGEST_SIZE
from ingot.options import Options
from ingot.progress import shown_progress


def build(
    model: Model,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The build folder.")],
    name: Annotated[str, typer.Option(help="Names the files and the C symbols.")] = "model",
    target: Annotated[str, typer.Option(help="The machine to compile for.")] = "native",
    precision: Precision = "float32",
    keep_float32: KeepFloat32 = None,
    library: Libraries = None,
    dynamic: Dynamic = None,
    decompose: Decompose = None,
    keep: Keep = None,
    experimental: Experimental = False,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Adds entry points for the gradients.")
    ] = False,
    gradients_of: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The same, for only these. May be repeated."),
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Writes each stage of the compiler here.")
    ] = None,
) -> None:
    """Compile a model into a C library."""
    started = time.monotonic()
    ranges = parse_ranges(dynamic or [])
    toolchain.check_request(out, name, target)
    source, examples = read_model(model, library)
    with shown_progress(in_logs=True) as progress:
        progress("Loading PyTorch")
        shapes, policy = dynamic_shapes(ranges), read_policy(decompose, keep, experimental)
        options = Options.parse(
            {
                "precision": precision,
                "keep_float32": keep_float32,
                "decompositions": policy,
                "gradients": gradients_of or gradients,
                "dump": dump,
            }
        )
        artifact = api.build_folder(source, examples, shapes, out, name, target, options, progress)
    print(f"Built {out} in {time.monotonic() - started:.1f} s")
    print(*(f"  {line}" for line in _summary(artifact, out, name)), sep="\n")


def _summary(artifact: Artifact, out: Path, name: str) -> Iterator[str]:
    for entry in artifact.entries:
        inputs, outputs = (", ".join(map(_port, ports)) for ports in (entry.inputs, entry.outputs))
        yield f"{entry.name}({inputs}) -> {outputs or 'nothing'}"
        for symbol, (low, high) in entry.ranges.items():
            yield f"  {low} <= {symbol}" + (f" <= {high}" if high < LARGEST_SIZE else "")
    for file, what in ((f"lib{name}.so", "code"), (f"{name}.ingot", "weights")):
        yield f"{file}: {decimal((out / file).stat().st_size)} of {what}"


def _port(port: PortSummary) -> str:
    shape = ", ".join(map(str, port.shape))
    return f"{port.name}: {port.dtype}[{shape}]" + (" (mutated)" if port.mutated else "")
