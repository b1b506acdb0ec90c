"""`ingot run`: calls a built model on the arrays of an `.npz` file. It never imports torch."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ingot.cli.files import replaced
from ingot.errors import FormatError, IngotError, InputError
from ingot.ir.dtypes import Array
from ingot.runtime import load
from ingot.runtime.library import MAX_THREADS, Port
from ingot.runtime.model import Entry, entries_of


def run(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A build folder.")],
    inputs: Annotated[
        Path, typer.Argument(metavar="INPUTS.npz", help="Arrays by input name, or in order.")
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="OUTPUTS.npz", help="Where the outputs go.")
    ],
    entry: Annotated[
        str | None, typer.Option(help="The entry point, if there are several.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=MAX_THREADS, help="How many threads to use.")
    ] = None,
) -> None:
    """Run a built model on NumPy arrays."""
    chosen = _choose(entries_of(load(path, threads=threads)), entry)
    signature = chosen.signature
    arrays = _match(_read(inputs), signature.inputs, inputs)
    if out.exists() and out.samefile(inputs):
        raise IngotError(f"the outputs would replace the inputs in {out}; choose another file")
    outputs = chosen.run(arrays)
    results = {port.name: array for port, array in zip(signature.outputs, outputs, strict=True)}
    results |= {p.name: x for p, x in zip(signature.inputs, arrays, strict=True) if p.mutated}
    _write(out, results)
    shown = (f"{name}: {x.dtype}{list(x.shape)}" for name, x in results.items())
    print(f"Wrote {out}: {', '.join(shown) or 'no arrays'}")


def _choose(entries: Mapping[str, Entry], name: str | None) -> Entry:
    if name is None:
        name = next(iter(entries)) if len(entries) == 1 else "forward"
    if name not in entries:
        raise InputError(f"the entry points are {', '.join(entries)}; choose one with --entry")
    return entries[name]


def _read(file: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(file) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except OSError as error:
        raise FormatError(f"cannot read {file}: {error.strerror or error}") from None
    except Exception as error:  # Damage can surface in zipfile, zlib or the parser of headers.
        raise FormatError(
            f"cannot read {file} as an .npz file ({error}); write it with numpy.savez"
        ) from None


def _match(arrays: Mapping[str, Array], ports: Sequence[Port], file: Path) -> list[Array]:
    names = [port.name for port in ports]
    unnamed = [f"arr_{position}" for position in range(len(ports))]
    in_order = 0 if set(names) == set(arrays) else sum(name in arrays for name in unnamed)
    keys = [*unnamed[:in_order], *names[in_order:]]
    if set(keys) != set(arrays):
        raise InputError(
            f"{file} holds {', '.join(arrays) or 'no arrays'}, "
            f"but the model takes {', '.join(names) or 'none'}"
        )
    return [arrays[key] for key in keys]


def _write(file: Path, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` would not do: it reserves some names."""
    with replaced(file) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
