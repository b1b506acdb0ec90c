"""Loads `.pt2` and TorchScript files, on the CPU wherever they were saved."""

import contextlib
import importlib
import io
import itertools
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO

import torch
from torch.export import ExportedProgram

from ingot import torch_compat
from ingot.capture.file_kinds import FileKind, kind_of
from ingot.errors import FormatError, IngotError, UnsupportedError
from ingot.lower.diagnostics import first_line
from ingot.lower.objects import custom_object
from ingot.lower.tensors import array_of, tensors_of

_DEVICE = re.compile(rb'(device": ?)\{"type": ?"(?!cpu"|meta")\w+", ?"index": ?\w+\}')
_GRAPHS = ("models/model.json", "serialized_exported_program.json")
_TORCHVISION = re.compile(r"(?:resolve torch\.ops\.torchvision\.|builtin op: torchvision::)(\w+)")
_UNDEFINED = "which is not defined; first import the file that defines it, or pass --library"


def load_files(
    paths: Mapping[str, str | os.PathLike[str]],
) -> dict[str, ExportedProgram | torch.jit.ScriptModule]:
    """Loads one model's entry points. Programs that were saved from one module share tensors."""
    files = {name: _load_file(path) for name, path in paths.items()}
    programs = [x for x in files.values() if isinstance(x, ExportedProgram)]
    if sum(any(map(custom_object, x.constants.values())) for x in programs) > 1:
        raise UnsupportedError(
            "files do not say which of their objects are one and the same; "
            "compile these entry points from their module"
        )
    for first, second in itertools.combinations(programs, 2):
        _share_if_one_module(first, second)
    return files


def _share_if_one_module(first: ExportedProgram, second: ExportedProgram) -> None:
    """Shares all weights if all names and values agree, since files do not record sharing."""

    def named(program: ExportedProgram) -> dict[str, torch.Tensor]:
        signature, tensors = program.graph_signature, tensors_of(program)
        return {name: tensors[name] for name in (*signature.parameters, *signature.buffers)}

    def equal(left: torch.Tensor, right: torch.Tensor) -> bool:
        alike = (left.dtype, left.shape) == (right.dtype, right.shape)
        return alike and array_of(left).tobytes() == array_of(right).tobytes()

    ours, theirs = named(first), named(second)
    if ours.keys() == theirs.keys() and all(equal(ours[name], theirs[name]) for name in ours):
        for name, tensor in ours.items():
            (second.state_dict if name in second.state_dict else second.constants)[name] = tensor


def _load_file(path: str | os.PathLike[str]) -> ExportedProgram | torch.jit.ScriptModule:
    is_script, version = kind_of(path) is FileKind.TORCHSCRIPT, None
    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            # PyTorch does not verify the checksums, and would load damaged weights.
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{damaged} is damaged")
            if is_script:
                file.seek(0)
                return torch.jit.load(file, map_location="cpu")  # type: ignore[no-untyped-call,no-any-return]
            version = _saved_by(archive)
            with _on_cpu(file, archive) as moved:
                return _load_with_types(moved)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from None
    except IngotError as error:
        raise FormatError(f"cannot load {path}: {error}") from None
    except Exception as error:  # Unpickling runs arbitrary code.
        missing = _TORCHVISION.search(f"{error} {error.__cause__}")
        if not missing or "torchvision" in sys.modules:
            raise _load_error(path, error, is_script, version) from None
    _import_torchvision(path, missing[1])
    return _load_file(path)


def _import_torchvision(path: object, operator: str) -> None:
    """PyTorch cannot read a file until its operators are defined."""
    try:
        importlib.import_module("torchvision")
    except Exception as error:  # Beside another PyTorch than its own, it raises RuntimeError.
        raise FormatError(
            f"{path} uses {operator} of torchvision, which cannot be imported "
            f"({first_line(error)}); install the torchvision for PyTorch {torch.__version__}"
        ) from None


def _load_error(path: object, error: Exception, is_script: bool, saved: str | None) -> FormatError:
    """Explains why a file did not load. `saved` is the version of PyTorch that wrote it."""
    causes, own = f"{error} {error.__cause__}", torch.__version__
    lacks_custom_operator = re.search(r"resolve torch\.ops\.(?!aten\.)", causes)
    differs = saved is not None and saved.split(".")[:2] != own.split(".")[:2]
    is_other_version = differs or re.search("(archive|schema) version", causes)
    if is_other_version and not (is_script or lacks_custom_operator):
        writer = f"PyTorch {saved}" if differs else "another PyTorch"
        return FormatError(
            f"cannot load {path}: it is a .pt2 file from {writer}, which PyTorch {own} cannot read "
            f"({first_line(error)}); export the model again with this version, or install that one"
        )
    if unknown := re.search(r"(?:resolve|builtin op:) ((?:torch\.ops\.|\w+::)[\w.]+)", causes):
        return FormatError(f"{path} uses {unknown[1].rstrip('.')}, {_UNDEFINED}")
    kind, save = ("TorchScript", "jit") if is_script else ("a .pt2 file", "export")
    return FormatError(
        f"cannot load {path} as {kind} ({first_line(error)}); write it again with torch.{save}.save"
    )


def _saved_by(archive: zipfile.ZipFile) -> str | None:
    graphs = (archive.read(name) for name in archive.namelist() if name.endswith(_GRAPHS))
    found = re.search(rb'"torch_version": ?"(\d[\w.+]*)"', b"".join(graphs))
    return found[1].decode() if found else None


@contextlib.contextmanager
def _on_cpu(file: IO[bytes], archive: zipfile.ZipFile) -> Iterator[IO[bytes]]:
    """Gives the file with all devices set to the CPU, as `torch.export.load` cannot map them."""
    names = archive.namelist()
    if not any(_DEVICE.search(archive.read(name)) for name in names if name.endswith(".json")):
        yield file
        return
    with tempfile.TemporaryFile() as moved:
        with zipfile.ZipFile(moved, "w") as copy:
            for name in names:
                with archive.open(name) as old, copy.open(name, "w", force_zip64=True) as new:
                    _copy_for_cpu(name, old, new)
        yield moved


def _copy_for_cpu(name: str, old: IO[bytes], new: IO[bytes]) -> None:
    if name.endswith(".json"):
        new.write(_DEVICE.sub(rb'\1{"type": "cpu", "index": null}', old.read()))
    elif not name.endswith(".pt"):
        shutil.copyfileobj(old, new)
    elif pickled := old.read():
        saved = io.BytesIO()
        torch.save(torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=False), saved)
        new.write(saved.getbuffer())


def _load_with_types(file: IO[bytes]) -> ExportedProgram:
    """Loads a program, importing the modules that define the classes it takes or returns."""
    imported: set[str] = set()
    while True:
        file.seek(0)
        try:
            return torch_compat.load_program(file)
        except RuntimeError as error:
            causes = f"{error} {error.__cause__}"
            needed = re.search(r"Deserializing ([\w.]+)\.\w+ in pytree is not registered", causes)
            if not needed or needed[1] in imported:
                raise
            imported.add(needed[1])
            importlib.import_module(needed[1])
