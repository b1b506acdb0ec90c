"""Loads a model from a build folder, or from a file and a runtime."""

import os
import sys
from pathlib import Path

from ingot.errors import FormatError, IngotError
from ingot.runtime import trees
from ingot.runtime.file_format import CONVENTIONS, MAGIC, damaged, read_file
from ingot.runtime.library import Library, Program, for_another_machine
from ingot.runtime.model import Model, make_model
from ingot.runtime.sessions import requested_threads


def load(
    path: str | os.PathLike[str],
    *,
    runtime: str | os.PathLike[str] | None = None,
    threads: int | None = None,
) -> Model:
    """Loads a build folder, or a `.ingot` file into the folder that `ingot runtime` wrote.

    Those folders hold native code, so load only ones that you trust.
    """
    for name, given in (("path", path), ("runtime", "" if runtime is None else runtime)):
        if not isinstance(given, str | os.PathLike):
            raise IngotError(f"{name} is {given!r}; give a path")
    threads = requested_threads(threads)
    try:
        if runtime is None:
            file, library = find_build(Path(path))
            program = Program(Library(library, file.stem), file)
        else:
            file = model_file(Path(path))
            program = _in_runtime(file, Path(runtime))
    except OSError as error:
        raise FormatError(f"cannot read {error.filename or path}: {error.strerror}") from None
    try:
        conventions = trees.conventions_from_json(read_file(file)[CONVENTIONS])
        return make_model(
            program, conventions, threads=threads, restructure={}, tensors_by_default=False
        )
    except (ValueError, RecursionError) as error:
        raise damaged(file, error) from None


def model_file(path: Path) -> Path:
    """The path itself, or if it is a build folder, the file in there."""
    files = list(path.glob("*.ingot")) if path.is_dir() else [path]
    return files[0] if len(files) == 1 else find_build(path)[0]


def _in_runtime(file: Path, folder: Path) -> Program:
    # The format of plans is slow to import, and a build folder has no plan.
    from ingot.runtime.contents import Contents, lack_error, read_plan

    contents = Contents.read(folder)
    if (path := _library_in(folder, contents.name)) is None:
        _require_for_this_machine(folder)
        raise FormatError(f"{folder / f'lib{contents.name}.so'} is missing; build it again")
    library = Library(path, contents.name)
    try:
        return Program(library, file)
    except FormatError as error:
        # A message from C has no room for a long list.
        if " lacks; " in str(error) and (lacks := contents.lacks(read_plan(read_file(file)))):
            raise lack_error(file, folder, lacks) from None
        raise


def _library_in(folder: Path, name: str) -> Path | None:
    suffixes = ("so", "dylib") if sys.platform == "darwin" else ("so",)
    return next(filter(os.path.lexists, (folder / f"lib{name}.{x}" for x in suffixes)), None)


def _require_for_this_machine(folder: Path) -> None:
    """Explains a missing library. Beside one that is there, such files may be the user's."""
    signs = ("*.wasm", "*.dll", "*.dylib", "src/embedded.c")
    if any(any(folder.glob(sign)) for sign in signs):
        raise for_another_machine(folder)


def _remedy_for(file: Path) -> str:
    is_library = file.suffix in (".so", ".dylib", ".a")
    if is_library or (file.suffix == ".ingot" and _library_in(file.parent, file.stem)):
        return "load the folder that it is in"
    with file.open("rb") as stream:
        if stream.read(len(MAGIC)) == MAGIC:
            return "name a runtime for it, with --runtime or runtime="
    return "if it is a model, first compile it with `ingot build` or ingot.build"


def find_build(folder: Path) -> tuple[Path, Path]:
    """The weights and the library in a build folder."""
    if folder.is_file():
        raise FormatError(f"{folder} is a file, not a build folder; {_remedy_for(folder)}")
    names = sorted(os.listdir(folder))
    weights = {name.removesuffix(".ingot") for name in names if name.endswith(".ingot")}
    builds = {name: found for name in sorted(weights) if (found := _library_in(folder, name))}
    if len(builds) > 1:
        raise FormatError(f"{folder} holds several builds, {[*builds]}; give each its own folder")
    if builds:
        name, library = builds.popitem()
        return folder / f"{name}.ingot", library
    from ingot.runtime.contents import CONTENTS

    if CONTENTS in names:
        raise FormatError(f"{folder} is a runtime; name a .ingot file to run in it")
    _require_for_this_machine(folder)
    libraries = {name[3:-3] for name in names if name.startswith("lib") and name.endswith(".so")}
    if len(weights) == 1:
        raise FormatError(f"{folder / f'lib{min(weights)}.so'} is missing; build it again")
    if len(libraries) == 1 and f"{min(libraries)}.h" in names:
        raise FormatError(f"{folder / f'{min(libraries)}.ingot'} is missing; build it again")
    raise FormatError(f"{folder} is not a build folder: it has no NAME.ingot and libNAME.so")
