"""Identifies a model's file by its contents, without unpickling it or importing PyTorch."""

import enum
import os
import zipfile
from collections.abc import Collection

from ingot.artifacts.file.layout import MAGIC
from ingot.errors import FormatError

HUB = "hf:"
"""The prefix of a source that names a model on Hugging Face, or a folder that holds one."""

_BUILD_IT = (
    "write a function that makes the module, loads this file and returns (module.eval(), examples),"
    " and name that as file.py:function; or save the module with torch.export.save"
)
_CHECKPOINT = f"a state_dict or checkpoint from torch.save, without the model's code; {_BUILD_IT}"
_SAFETENSORS = (
    "a safetensors file, with weights but not the model's code; if a config.json lies beside it, "
    f"name their folder as {HUB}FOLDER; otherwise {_BUILD_IT}"
)
_ONNX = (
    "an ONNX file, which Ingot does not read; start from the PyTorch model that it came from: "
    f"save that with torch.export.save, or name it as file.py:function or {HUB}org/name"
)
_COMPILED = (
    "a package that AOTInductor has compiled, without the program; "
    "save the exported program with torch.export.save"
)
_PYTHON = (
    "on the command line, name a function that returns (module, examples) as file.py:function; "
    "in Python, pass the module itself"
)
_BUILT = (
    "a build folder, which is compiled already; use ingot run or ingot.load, "
    "or name the model that it was built from"
)


class FileKind(enum.Enum):
    PROGRAM = enum.auto()
    """A `.pt2` file, possibly damaged, or anything unrecognized."""
    TORCHSCRIPT = enum.auto()


def is_on_hub(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and str(os.fspath(source)).startswith(HUB)


def kind_of(path: str | os.PathLike[str]) -> FileKind:
    """Identifies a file. If it cannot be compiled, the error says what it is and what to do."""
    try:
        found = _identify(os.fspath(path))
    except OSError as error:
        hint = _hint_for_missing(os.fspath(path)) if isinstance(error, FileNotFoundError) else ""
        raise FormatError(f"cannot read {path}: {error.strerror or error}{hint}") from None
    if isinstance(found, str):
        raise FormatError(f"{path} is {found}")
    return found


def holds_arrays(path: str | os.PathLike[str]) -> bool:
    """Whether it is an `.npz` file, under any name."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


def _hint_for_missing(missing: str) -> str:
    file, colon, _ = missing.partition(":")
    if colon and os.path.isfile(file.removesuffix(".py") + ".py"):
        return f"; {_PYTHON}"
    is_name = _looks_like_a_name(missing)
    return f"; for a model on Hugging Face, write {HUB}{missing}" if is_name else ""


def _looks_like_a_name(path: str) -> bool:
    owner, _, name = path.partition("/")
    is_file = name.endswith((".pt2", ".pt", ".pth")) or "/" in name
    return bool(owner and name) and not is_file and not os.path.exists(owner)


def _identify(path: str) -> FileKind | str:
    """Returns the file's kind, or else a description of it for an error message."""
    if os.path.isfile(os.path.join(path, "config.json")):
        return f"a folder; for the model of transformers in it, write {HUB}{path}"
    if os.path.isdir(path):
        names = os.listdir(path)
        is_built = "size_report.txt" in names and any(x.endswith(".ingot") for x in names)
        return _BUILT if is_built else "a folder; name the model's file"
    with open(path, "rb") as file:
        head, size = file.read(32), os.fstat(file.fileno()).st_size
    if path.endswith(".py"):
        return f"Python source; {_PYTHON}"
    if head.startswith(b"version https://git-lfs"):
        return "a pointer of Git LFS, not the file itself; fetch that with git lfs pull"
    if head.startswith(b"PK"):
        if holds_arrays(path):
            return "an .npz file of arrays, not a model; name the model's file"
        try:
            with zipfile.ZipFile(path) as archive:
                return _identify_archive({name.partition("/")[2] for name in archive.namelist()})
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            return FileKind.PROGRAM
    if head.startswith(MAGIC):
        return "a model that Ingot has packed already; use ingot run or ingot.load, with a runtime"
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < size:  # A length, then JSON.
        return _SAFETENSORS
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):  # A pickle.
        return _CHECKPOINT
    # ONNX has no magic number. It starts with field 1, a small version, and then a known tag.
    is_onnx = len(head) > 2 and head[0] == 8 and head[1] < 64 and head[2] in b"\x12\x1a\x22(2:B"
    return _ONNX if is_onnx or path.endswith(".onnx") else FileKind.PROGRAM


def _identify_archive(names: Collection[str]) -> FileKind | str:
    if "data.pkl" in names:
        return FileKind.TORCHSCRIPT if "constants.pkl" in names else _CHECKPOINT
    is_compiled = any(name.startswith("data/aotinductor/") for name in names)
    return _COMPILED if is_compiled and "models/model.json" not in names else FileKind.PROGRAM
