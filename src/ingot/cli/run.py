"""`ingot run`: calls a built model on arrays from NumPy's files. It never imports torch."""

from pathlib import Path
from typing import Annotated

import typer

from ingot.cli.arrays import as_numbers, chosen_entry, read_inputs, require_room, write_arrays
from ingot.cli.flags import Threads
from ingot.errors import IngotError
from ingot.runtime import load
from ingot.runtime.model import entries_of


def run(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A build folder, or a .ingot file.")],
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUTS...", help="An .npz file, or an .npy file for each input."),
    ],
    out: Annotated[
        Path,
        typer.Option(
            "--out", "-o", metavar="OUTPUTS", help="An .npz file, or .npy for one output."
        ),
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
    arrays = read_inputs(inputs, {port.name: port.dtype for port in signature.inputs})
    if out.exists() and any(map(out.samefile, inputs)):
        raise IngotError(f"the outputs would replace the inputs in {out}; choose another file")
    mutated = {p.name: x for p, x in zip(signature.inputs, arrays, strict=True) if p.mutated}
    names = [*(port.name for port in signature.outputs), *mutated]
    require_room(out, names)
    found = map(as_numbers, (*chosen.run(arrays), *mutated.values()))
    results = dict(zip(names, found, strict=True))
    write_arrays(out, results)
    shown = (f"{name}: {x.dtype}{list(x.shape)}" for name, x in results.items())
    print(f"Wrote {out}: {', '.join(shown) or 'no arrays'}")
