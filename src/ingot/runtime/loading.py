"""Loads a model from a build folder, or from a file and a runtime."""

import mmap
import os
from pathlib import Path

from ingot import host
from ingot.artifacts.file import memory
from ingot.artifacts.file.conventions import conventions_from_json
from ingot.artifacts.file.layout import CONVENTIONS, MAGIC, damaged, parse
from ingot.errors import FormatError, IngotError
from ingot.runtime.model import Model, make_model
from ingot.runtime.sessions import requested_threads
from ingot.runtime.shared_library import LoadedProgram, SharedLibrary, for_another_machine


def load(
    path: str | os.PathLike[str],
    *,
    runtime: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    mapped: bool = False,
) -> Model:
    """Loads a build folder, or a `.ingot` file into the folder that `ingot runtime` wrote.

    The model does not depend on its files afterwards, unless `mapped`: processes then share the
    pages of the `.ingot` file, which must not be written to while the model lives.

    Those folders hold native code, so load only ones that you trust.
    """
    for name, given in (("path", path), ("runtime", "" if runtime is None else runtime)):
        if not isinstance(given, str | os.PathLike):
            raise IngotError(f"{name} is {given!r}; give a path")
    if not isinstance(mapped, bool):
        raise IngotError(f"mapped is {mapped!r}; give True or False")
    threads = requested_threads(threads)
    try:
        if runtime is None:
            file, library_path = _find_build(Path(path))
            library = SharedLibrary(library_path, file.stem)
            # A runtime's folder looks like a build if it holds a model of the runtime's name.
            is_runtime = library_path.with_name("contents.json").exists()
            program = _open(library, file, memory.load_file(file, mapped=mapped), is_runtime)
        else:
            file = model_file(Path(path))
            program = _open_in_runtime(file, Path(runtime), mapped)
    except OSError as error:
        raise FormatError(f"cannot read {error.filename or path}: {error.strerror}") from None
    try:
        unchecked = program.library.is_first_release  # Later libraries check the weights.
        sections = parse(file, program.file, len(program.file), check_weights=unchecked)
        conventions = conventions_from_json(sections[CONVENTIONS])
        return make_model(
            program, conventions, threads=threads, restructure={}, tensors_by_default=False
        )
    except (ValueError, RecursionError) as error:
        raise damaged(file, error) from None


def model_file(path: Path) -> Path:
    """Returns the `.ingot` file in a build folder, or `path` itself if it is not a folder."""
    files = list(path.glob("*.ingot")) if path.is_dir() else [path]
    return files[0] if len(files) == 1 else _find_build(path)[0]


def _open(
    library: SharedLibrary, file: Path, content: mmap.mmap, is_runtime: bool
) -> LoadedProgram:
    """Opens a file's content, and puts the file's path in any error message."""
    try:
        return LoadedProgram(library, content, is_runtime)
    except FormatError as error:
        raise FormatError(str(error).replace("the file in memory", str(file), 1)) from None


def _open_in_runtime(file: Path, folder: Path, mapped: bool) -> LoadedProgram:
    # The bytecode format is slow to import, and a build folder does not need it.
    from ingot.artifacts.folder.runtime_contents import RuntimeContents, lack_error, read_plan

    contents = RuntimeContents.read(folder)
    if (path := _library_in(folder, contents.name)) is None:
        _refuse_other_targets(folder)
        raise FormatError(f"{folder / host.library_file(contents.name)} is missing; build it again")
    library, content = SharedLibrary(path, contents.name), memory.load_file(file, mapped=mapped)
    try:
        return _open(library, file, content, is_runtime=True)
    except FormatError as error:
        # The message from C has no room to list all that the runtime lacks.
        if " lacks; " in str(error):
            plan = read_plan(parse(file, content, len(content)))
            if lacks := contents.lacks(plan):
                raise lack_error(file, folder, lacks) from None
        raise


def _library_in(folder: Path, name: str) -> Path | None:
    candidates = (folder / file for file in host.library_files(name))
    return next(filter(os.path.lexists, candidates), None)


def _refuse_other_targets(folder: Path) -> None:
    """Raises if the folder holds the files of a build for another kind of machine.

    This only explains a missing library. Beside a native one, such files may be the user's own.
    """
    patterns = {"*.wasm", "*.dll", "*.dylib", "lib*.so", "src/embedded.c"}
    if any(any(folder.glob(pattern)) for pattern in patterns - {host.library_file("*")}):
        raise for_another_machine(folder)


def _remedy_for(file: Path) -> str:
    is_library = file.suffix in (".so", ".dylib", ".dll", ".a")
    if is_library or (file.suffix == ".ingot" and _library_in(file.parent, file.stem)):
        return "load the folder that it is in"
    with file.open("rb") as stream:
        if stream.read(len(MAGIC)) == MAGIC:
            return "name a runtime for it, with --runtime or runtime="
    return "if it is a model, first compile it with `ingot build` or ingot.build"


def _find_build(folder: Path) -> tuple[Path, Path]:
    """Returns the paths of the weights and the library, or raises with what is missing."""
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
    from ingot.artifacts.folder.runtime_contents import CONTENTS

    if CONTENTS in names:
        raise FormatError(f"{folder} is a runtime; name a .ingot file to run in it")
    _refuse_other_targets(folder)
    headers = (name.removesuffix(".h") for name in names if name.endswith(".h"))
    libraries = {name for name in headers if _library_in(folder, name)}
    if len(weights) == 1:
        raise FormatError(f"{folder / host.library_file(min(weights))} is missing; build it again")
    if len(libraries) == 1:
        raise FormatError(f"{folder / f'{min(libraries)}.ingot'} is missing; build it again")
    raise FormatError(
        f"{folder} is not a build folder: it has no NAME.ingot and {host.library_file('NAME')}"
    )
