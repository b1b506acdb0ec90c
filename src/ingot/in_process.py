"""Compiles generated C and loads it into this process."""

import ctypes
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from ingot.artifacts.file import writer
from ingot.artifacts.folder.sources import gather_sources
from ingot.backends.artifact import Artifact
from ingot.errors import FormatError, ToolchainError, reporting_os_errors
from ingot.ir.convention import Convention
from ingot.progress import silent
from ingot.runtime.model import Model, make_model
from ingot.runtime.private_code import load_code
from ingot.runtime.sessions import requested_threads
from ingot.runtime.shared_library import LoadedProgram, SharedLibrary, without_remedy
from ingot.runtime.trees import Restructure
from ingot.toolchain.compiler import Compiler, find_compiler
from ingot.toolchain.objects import Recipe
from ingot.toolchain.sources import runtime_sources


def load_program(
    artifact: Artifact,
    conventions: Mapping[str, Convention],
    *,
    dump: Path | None = None,
    progress: Callable[[str], None] = silent,
    compiler: Compiler | None = None,
) -> LoadedProgram:
    """Compiles a library and opens its weights, leaving no file behind but those in the cache."""
    with reporting_os_errors("compile the model"):
        recipe = Recipe(
            "model", gather_sources(artifact, "model"), compiler or find_compiler("native")
        )
        if dump is not None:
            recipe.dump(dump)
        try:
            library = SharedLibrary(_compile(recipe, progress), recipe.name)
        except FormatError as error:
            raise ToolchainError(
                f"{without_remedy(error)}; CC must compile for this machine, "
                "and TMPDIR must name a folder from which code may run"
            ) from None
        return LoadedProgram(library, writer.write_memory(artifact, conventions))


def load_unit(file: str, text: str) -> ctypes.CDLL:
    """Compiles and loads one C file, exporting all its symbols. It may include Ingot's headers."""
    with reporting_os_errors("compile the library"):
        sources = {k: x for k, x in runtime_sources("model").items() if k.endswith(".h")}
        sources[file] = b"#pragma GCC visibility push(default)\n" + text.encode(errors="replace")
        recipe = Recipe("custom", sources, find_compiler("native"))
        return load_code(_compile(recipe, silent), recipe.shared_library)


def _compile(recipe: Recipe, progress: Callable[[str], None]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ingot-") as folder:
        recipe.make(Path(folder), progress)
        return Path(folder, recipe.shared_library).read_bytes()


def build_model(
    artifact: Artifact,
    conventions: Mapping[str, Convention],
    *,
    threads: int | None = None,
    dump: Path | None = None,
    progress: Callable[[str], None] = silent,
    restructure: Mapping[str, Restructure] | None = None,
    tensors_by_default: bool = True,
    compiler: Compiler | None = None,
) -> Model:
    """Compiles and loads a model.

    `restructure[entry]` makes the source's own result from the leaves of the result tree.
    `tensors_by_default` makes the outputs torch tensors when a call has no tensor or array input.
    """
    threads = requested_threads(threads)
    program = load_program(artifact, conventions, dump=dump, progress=progress, compiler=compiler)
    return make_model(
        program,
        conventions,
        threads=threads,
        restructure=restructure or {},
        tensors_by_default=tensors_by_default,
    )
