"""Opens `.pt2` and TorchScript files, on the CPU wherever they were saved."""

import contextlib
import importlib
import io
import itertools
import os
import re
import shutil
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
_UNDEFINED = "which is not defined; first import the file that defines it, or pass --library"


def load_files(
    paths: Mapping[str, str | os.PathLike[str]],
) -> dict[str, ExportedProgram | torch.jit.ScriptModule]:
    """The entry points of one model. Programs that were saved from one module share its tensors."""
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
    """Files do not say which tensors were shared. All were, if all names and values agree."""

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
    is_script = kind_of(path) is FileKind.TORCHSCRIPT
    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            # PyTorch does not check the sums, and would load damaged weights.
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{damaged} is damaged")
            return _load_script(file) if is_script else _load_program(file, archive)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from None
    except IngotError as error:
        raise FormatError(f"cannot load {path}: {error}") from None
    except Exception as error:
        causes = f"{error} {error.__cause__}"
        if unknown := re.search(r"(?:resolve|builtin op:) ((?:torch\.ops\.|\w+::)[\w.]+)", causes):
            raise FormatError(f"{path} uses {unknown[1].rstrip('.')}, {_UNDEFINED}") from None
        kind, save = ("TorchScript", "jit") if is_script else ("a .pt2 file", "export")
        raise FormatError(
            f"cannot load {path} as {kind} ({first_line(error)}); "
            f"write it again with torch.{save}.save"
        ) from None


def _load_script(file: IO[bytes]) -> torch.jit.ScriptModule:
    file.seek(0)
    script: torch.jit.ScriptModule = torch.jit.load(file, map_location="cpu")  # type: ignore[no-untyped-call]
    return script


def _load_program(file: IO[bytes], archive: zipfile.ZipFile) -> ExportedProgram:
    try:
        with _on_cpu(file, archive) as moved:
            return _load_with_types(moved)
    except (IngotError, OSError):
        raise
    except Exception as error:
        causes = f"{error} {error.__cause__}"
        lacks_library = re.search(r"resolve torch\.ops\.(?!aten\.)", causes)
        saved, own = _saved_by(archive), torch.__version__
        differs = saved is not None and saved.split(".")[:2] != own.split(".")[:2]
        if lacks_library or not (differs or re.search("(archive|schema) version", causes)):
            raise
        raise IngotError(
            f"it is a .pt2 file from {f'PyTorch {saved}' if differs else 'another PyTorch'}, which "
            f"PyTorch {own} cannot read ({first_line(error)}); "
            "export the model again with this version, or install that one"
        ) from None


def _saved_by(archive: zipfile.ZipFile) -> str | None:
    graphs = (archive.read(name) for name in archive.namelist() if name.endswith(_GRAPHS))
    found = re.search(rb'"torch_version": ?"(\d[\w.+]*)"', b"".join(graphs))
    return found[1].decode() if found else None


@contextlib.contextmanager
def _on_cpu(file: IO[bytes], archive: zipfile.ZipFile) -> Iterator[IO[bytes]]:
    """`torch.export.load` has no `map_location`, so it gets a copy that names no other device."""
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
    """A program that takes or returns a library's own class loads once that is imported."""
    imported: set[str] = set()
    while True:
        file.seek(0)
        try:
            return torch_compat.load_program(file)
        except Exception as error:
            causes = f"{error} {error.__cause__}"
            needed = re.search(r"Deserializing ([\w.]+)\.\w+ in pytree is not registered", causes)
            if not needed or needed[1] in imported:
                raise
            imported.add(needed[1])
            importlib.import_module(needed[1])
