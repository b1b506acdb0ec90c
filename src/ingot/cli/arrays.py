"""Reads and writes NumPy's files, which hold the arrays of one entry point."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ingot.capture.file_kinds import holds_arrays
from ingot.cli.files import is_plain_text, replaced
from ingot.errors import FormatError, InputError
from ingot.ir.dtypes import Array, DType, convert, storage
from ingot.runtime.operands import BFLOAT16
from ingot.tools.tables import counted


def _read(file: Path) -> dict[str, Array] | Array:
    """Reads an `.npz` file's arrays by name, or an `.npy` file's array. It ignores the suffix."""
    try:
        if not zipfile.is_zipfile(file) or _has_npy_magic(file):
            with file.open("rb") as stream:
                return np.lib.format.read_array(stream)
        with zipfile.ZipFile(file) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except OSError as error:
        raise FormatError(f"cannot read {file}: {error.strerror or error}") from None
    except Exception as error:
        # zipfile, its decompressors and NumPy's header parser raise a dozen types for damage.
        raise FormatError(
            f"cannot read {file} as an .npy or .npz file ({error}); "
            "write it with numpy.save or numpy.savez"
        ) from None


def _has_npy_magic(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


def chosen_entry(entries: Sequence[str], name: str | None) -> str:
    if name is None:
        name = entries[0] if len(entries) == 1 else "forward"
    if name not in entries:
        raise InputError(f"the entry points are {', '.join(entries)}; choose one with --entry")
    return name


def read_inputs(files: Sequence[Path], ports: Mapping[str, DType]) -> list[Array]:
    """Reads an array for each port, in the port's dtype. Unnamed arrays are taken in order."""
    named, unnamed = dict[str, Array](), list[Array]()
    for file in files:
        content = _read(file)
        if not isinstance(content, dict):
            unnamed.append(content)
            continue
        # `numpy.savez` names its positional arguments arr_0, arr_1 and so on.
        while (key := f"arr_{len(unnamed)}") in content and key not in ports:
            unnamed.append(content.pop(key))
        if repeated := named.keys() & content.keys():
            raise InputError(f"{file} holds {min(repeated)}, and so does an earlier file")
        named |= content
    names = list(ports)
    if len(unnamed) > len(names) or set(named) != set(names[len(unnamed) :]):
        held = [counted(len(unnamed), "unnamed array")] if unnamed else []
        raise InputError(
            f"{' with '.join(map(str, files))} holds {', '.join([*held, *named]) or 'no arrays'}, "
            f"but the model takes {', '.join(names) or 'none'}"
        )
    arrays = dict(zip(names, unnamed, strict=False)) | named
    return [_converted(name, arrays[name], dtype) for name, dtype in ports.items()]


def _converted(name: str, array: Array, dtype: DType) -> Array:
    """Converts to `dtype` or its complex form. Floats may round; any other change is an error."""
    wanted, is_inexact = storage(dtype), array.dtype.kind in "fc"
    takes_floats = wanted.kind == "f" or dtype is DType.bfloat16
    if array.dtype.kind not in "biufc" or is_inexact != takes_floats:
        raise InputError(
            f"input '{name}' has dtype {array.dtype}, expected {dtype}; convert it with astype"
        )
    if dtype is DType.bfloat16:
        result = convert(array, DType.float64, dtype).view(BFLOAT16)
    else:
        if array.dtype.kind == "c":
            wanted = np.promote_types(wanted, np.complex64)
        with np.errstate(over="ignore"):
            result = array.astype(wanted, order="C")
    numbers = as_numbers(result)
    is_lost = np.isfinite(array) != np.isfinite(numbers) if is_inexact else array != numbers
    if is_lost.any():
        raise InputError(f"input '{name}' holds {array[is_lost][0]}, which does not fit {dtype}")
    return result


def as_numbers(array: Array) -> Array:
    """Widens bfloat16, which NumPy lacks, to float32."""
    if array.dtype != BFLOAT16:
        return array
    return convert(array.view(np.uint16), DType.bfloat16, DType.float32)


def as_tensor(array: Array) -> Any:
    import torch  # Late, since running a model needs no PyTorch.

    made = torch.from_numpy(as_numbers(array))
    return made.bfloat16() if array.dtype == BFLOAT16 else made


def require_room(file: Path, names: Sequence[str]) -> None:
    """Raises if `file` is an `.npy` file, but there is not exactly one output."""
    if _has_npy_suffix(file) and len(names) != 1:
        raise InputError(
            f"{file} can hold one array, but the model gives {', '.join(names) or 'none'}; "
            f"write them to {file.with_suffix('.npz')}"
        )


def _has_npy_suffix(file: Path) -> bool:
    return file.suffix.lower() == ".npy"


def _may_replace(file: Path) -> bool:
    return (
        file.suffix == ".npz" or _has_npy_magic(file) or holds_arrays(file) or is_plain_text(file)
    )


def write_arrays(file: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an `.npy` or `.npz` file. `numpy.savez` would refuse an array called `file`."""
    with replaced(file, _may_replace) as stream:
        if _has_npy_suffix(file):
            (array,) = arrays.values()
            np.lib.format.write_array(stream, array)
            return
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
