"""`ingot run`: calls a built model on the arrays of an `.npz` file. It never imports torch."""

from pathlib import Path
from typing import Annotated

import typer

from ingot.cli.arrays import chosen_entry, read_inputs, write_arrays
from ingot.cli.options import Threads
from ingot.errors import IngotError
from ingot.runtime import load
from ingot.runtime.model import entries_of


def run(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A build folder, or a .ingot file.")],
    inputs: Annotated[
        Path, typer.Argument(metavar="INPUTS.npz", help="Arrays by input name, or in order.")
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="OUTPUTS.npz", help="Where the outputs go.")
    ],
    runtime: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The runtime for a .ingot file.")
    ] = None,
    entry: Annotated[
        str | None, typer.Option(help="The entry point, if there are several.")
    ] = None,
    threads: Threads = None,
) -> None:
    """Run a built model on NumPy arrays."""
    entries = entries_of(load(path, runtime=runtime, threads=threads))
    chosen = entries[chosen_entry(list(entries), entry)]
    signature = chosen.signature
    arrays = read_inputs(inputs, [port.name for port in signature.inputs])
    if out.exists() and out.samefile(inputs):
        raise IngotError(f"the outputs would replace the inputs in {out}; choose another file")
    outputs = chosen.run(arrays)
    results = {port.name: array for port, array in zip(signature.outputs, outputs, strict=True)}
    results |= {p.name: x for p, x in zip(signature.inputs, arrays, strict=True) if p.mutated}
    write_arrays(out, results)
    shown = (f"{name}: {x.dtype}{list(x.shape)}" for name, x in results.items())
    print(f"Wrote {out}: {', '.join(shown) or 'no arrays'}")
