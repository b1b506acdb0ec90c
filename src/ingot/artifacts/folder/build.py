"""Compiles generated C into a build folder or a runtime folder."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ingot.artifacts.file import standalone, writer
from ingot.artifacts.folder.footprint import Footprint, linked_bytes, stack_bound
from ingot.artifacts.folder.project import (
    OPERATOR_LIST,
    SIZE_REPORT,
    WEIGHTS_SOURCE,
    check_name,
    describe_model,
    project_files,
    templates,
)
from ingot.artifacts.folder.replacing import check_folder, replacing_build
from ingot.artifacts.folder.runtime_contents import CONTENTS, RuntimeContents
from ingot.artifacts.folder.size_report import Blame, size_report
from ingot.artifacts.folder.sources import executor_sources, gather_sources
from ingot.backends.artifact import Artifact
from ingot.backends.bytecode.print_runtime import RuntimeSource
from ingot.errors import UnsupportedError, reporting_os_errors
from ingot.ir.convention import Convention, task_among
from ingot.progress import Progress, silent
from ingot.toolchain.compiler import find_compiler
from ingot.toolchain.objects import Recipe
from ingot.toolchain.sources import for_target, runtime_sources
from ingot.toolchain.targets import Target

_STATIC_BYTES_OF_A_RUNTIME = 1 << 16
_MOST_WASM_BYTES = 2 * 10**9
"""WebAssembly loads the file into one allocation, which must stay under 2 GiB."""


def check_request(out: Path, name: str, target: str) -> None:
    """Checks the name, target, tools and folder, so that a build can fail before its slow part."""
    check_name(name)
    compiler = find_compiler(target)
    if compiler.target.archive_file(name):
        compiler.find_archiver()
    files = [f"{name}.h", f"{name}.ingot", *compiler.target.products(name)]
    files += templates(name, compiler.target)
    files += [OPERATOR_LIST, SIZE_REPORT]
    with reporting_os_errors(f"build in {out}"):
        files += [f"src/{file}" for file in runtime_sources(name)]
        check_folder(out, name, files)


def build_folder(
    artifact: Artifact,
    conventions: Mapping[str, Convention],
    out: Path,
    *,
    name: str = "model",
    target: str = "native",
    reasons: Mapping[str, str] = {},
    workspace: int | None = None,
    dump: Path | None = None,
    progress: Progress = silent,
) -> Footprint | None:
    """Writes a build folder, and for an embedded one returns what it needs of a board.

    `reasons` tells the size report why each operator is there.
    """
    check_request(out, name, target)
    compiler, sources = find_compiler(target), gather_sources(artifact, name)
    _require_room_for_weights(artifact, compiler.target)
    sources = for_target(sources, name, compiler, static := _static_bytes(artifact))
    if compiler.target.system == "none":
        bare = replace(artifact, bytecode=b"", operators="")
        sources[WEIGHTS_SOURCE] = "".join(standalone.as_c(f"{name}_ingot", bare, {})).encode()
    recipe = Recipe(name, sources, compiler, ships=True)
    summary, task = describe_model(name, artifact.entries), task_among(conventions.values())
    files = project_files(name, summary, sources, compiler, workspace, task)
    if artifact.operators:
        files[OPERATOR_LIST] = artifact.operators
    with reporting_os_errors(f"build in {out}"):
        if dump is not None:
            recipe.dump(dump)
        with _built(recipe, out, files, Blame(artifact.parts, reasons), progress) as (
            folder,
            flash,
        ):
            progress("Writing weights")
            writer.write_file(artifact, conventions, folder / f"{name}.ingot")
    if compiler.target.system != "none":
        return None
    return Footprint(flash, static, workspace, stack_bound(artifact, compiler.has_vectors))


def _require_room_for_weights(artifact: Artifact, target: Target) -> None:
    size = artifact.weights.size + artifact.state.size
    if target.system == "wasi" and size > _MOST_WASM_BYTES:
        raise UnsupportedError(
            f"the weights take {size / 1e9:.2f} GB, but WebAssembly can load "
            f"{_MOST_WASM_BYTES / 1e9:.2f} GB; store them in less with precision int8 or bfloat16"
        )


def _static_bytes(artifact: Artifact) -> int:
    """Bounds the memory of the model and one session, apart from its workspace.

    The numbers bound what `ig_binding_init` allocates for a kernel, a size, a port and an axis,
    with pointers of 64 bits.
    """
    kernels, sizes = 136 * len(artifact.kernels), 8 * len(artifact.slots)
    ports = (port for entry in artifact.entries for port in entry.inputs + entry.outputs)
    tables = (320 + kernels + 2 * sizes) * len(artifact.entries)
    tables += sum(20 + 16 * len(port.shape) for port in ports)
    return 1408 + artifact.state.size + 16 * len(artifact.objects) + tables


def build_runtime(
    generated: RuntimeSource,
    blame: Blame,
    operators: str,
    out: Path,
    *,
    name: str,
    target: str = "native",
    progress: Progress = silent,
) -> None:
    """Writes a runtime folder. `operators` is its list of operators, as YAML."""
    check_request(out, name, target)
    compiler, sources = find_compiler(target), executor_sources(name, generated)
    sources = for_target(sources, name, compiler, _STATIC_BYTES_OF_A_RUNTIME)
    recipe = Recipe(name, sources, compiler, ships=True)
    summary = [f"The runtime '{name}', made by Ingot. It runs .ingot files; see {OPERATOR_LIST}."]
    files = project_files(name, summary, sources, compiler)
    most_state_bytes = 1 << (32 if compiler.target.is_hosted else 30)  # IG_MOST_STATE_BYTES in C.
    contents = RuntimeContents(name, frozenset(generated.parts), most_state_bytes=most_state_bytes)
    files |= {OPERATOR_LIST: operators, CONTENTS: contents.text()}
    with reporting_os_errors(f"build in {out}"), _built(recipe, out, files, blame, progress):
        pass


@contextmanager
def _built(
    recipe: Recipe,
    out: Path,
    files: Mapping[str, str],
    blame: Blame,
    progress: Progress,
) -> Iterator[tuple[Path, int | None]]:
    """Stages the libraries and `files`, yields the staging folder, and installs it as `out`.

    With an embedded build's folder come the bytes that it takes in flash.
    """
    check_folder(out, recipe.name, [*files, *(f"src/{file}" for file in recipe.sources)])
    with replacing_build(out, recipe.name) as folder:
        recipe.make(folder / "src", progress)
        products = recipe.compiler.target.products(recipe.name)
        for library in products:
            os.replace(folder / "src" / library, folder / library)
        objects = sorted((folder / "src").glob("*.o"))
        report = size_report(folder / products[0], objects, blame)
        flash = linked_bytes(objects, recipe.name) if WEIGHTS_SOURCE in recipe.sources else None
        for leftover in set(os.listdir(folder / "src")) - set(recipe.sources):
            (folder / "src" / leftover).unlink()
        for file, text in {**files, SIZE_REPORT: report}.items():
            (folder / file).write_text(text, encoding="utf-8")
        yield folder, flash
