"""Reads and writes `.npz` files, which hold the arrays of one entry point."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ingot.capture.file_kinds import holds_arrays
from ingot.cli.files import is_plain_text, replaced
from ingot.errors import FormatError, InputError
from ingot.ir.dtypes import Array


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


def chosen_entry(entries: Sequence[str], name: str | None) -> str:
    if name is None:
        name = entries[0] if len(entries) == 1 else "forward"
    if name not in entries:
        raise InputError(f"the entry points are {', '.join(entries)}; choose one with --entry")
    return name


def read_inputs(file: Path, names: Sequence[str]) -> list[Array]:
    """An array for each name. Unnamed ones are taken in order."""
    arrays = _read(file)
    unnamed = [f"arr_{position}" for position in range(len(names))]
    in_order = 0 if set(names) == set(arrays) else sum(name in arrays for name in unnamed)
    keys = [*unnamed[:in_order], *names[in_order:]]
    if set(keys) != set(arrays):
        raise InputError(
            f"{file} holds {', '.join(arrays) or 'no arrays'}, "
            f"but the model takes {', '.join(names) or 'none'}"
        )
    return [arrays[key] for key in keys]


def _may_replace(file: Path) -> bool:
    return file.suffix == ".npz" or holds_arrays(file) or is_plain_text(file)


def write_arrays(file: Path, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` would not do: it reserves some names."""
    with replaced(file, _may_replace) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
