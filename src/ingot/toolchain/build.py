"""What to make of generated C: a build folder, a runtime folder, or a model in this process."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ingot.codegen.artifact import Artifact
from ingot.errors import FormatError, ToolchainError, UnsupportedError
from ingot.ir.convention import Convention
from ingot.packing.c_runtime import RuntimeSource
from ingot.runtime.contents import CONTENTS, Contents
from ingot.runtime.library import Library, Program
from ingot.runtime.model import Model, make_model
from ingot.runtime.private_code import load_code
from ingot.runtime.sessions import requested_threads
from ingot.runtime.trees import Restructure
from ingot.toolchain import packed_file, weights_file
from ingot.toolchain.compiler import find_compiler
from ingot.toolchain.folder import check_folder, replacing_build
from ingot.toolchain.objects import Recipe
from ingot.toolchain.project import (
    OPERATOR_LIST,
    SIZE_REPORT,
    WEIGHTS_SOURCE,
    check_name,
    describe_model,
    project_files,
    templates,
)
from ingot.toolchain.size_report import Blame, size_report
from ingot.toolchain.sources import executor_sources, for_target, gather_sources, runtime_sources
from ingot.toolchain.targets import Target

_STATIC_BYTES_OF_A_RUNTIME = 1 << 16
_MOST_WASM_BYTES = 2 * 10**9
"""The file is one allocation, which must stay under 2 GiB."""


def _silent(_message: str) -> None:
    """Shows no progress."""


@contextmanager
def _reporting_os_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise ToolchainError(f"cannot {action}: {error.strerror or error}{where}") from None


def check_request(out: Path, name: str, target: str) -> None:
    """Raises what `build_folder` would about its name, target, tools and folder. Writes nothing."""
    check_name(name)
    compiler = find_compiler(target)
    if compiler.target.archive_file(name):
        compiler.find_archiver()
    files = [f"{name}.h", f"{name}.ingot", *compiler.target.products(name)]
    files += templates(name, compiler.target)
    files += [OPERATOR_LIST, SIZE_REPORT]
    with _reporting_os_errors(f"build in {out}"):
        files += [f"src/{file}" for file in runtime_sources(name, frozenset())]
        check_folder(out, name, files)


def build_folder(
    artifact: Artifact,
    conventions: Mapping[str, Convention],
    out: Path,
    *,
    name: str = "model",
    target: str = "native",
    reasons: Mapping[str, str] = {},
    dump: Path | None = None,
    progress: Callable[[str], None] = _silent,
) -> None:
    """Writes a build folder. `reasons` says why each operator is there."""
    check_request(out, name, target)
    compiler, sources = find_compiler(target), gather_sources(artifact, name)
    _require_room_for_weights(artifact, compiler.target)
    sources = for_target(sources, name, compiler.target, _static_bytes(artifact))
    if compiler.target.system == "none":
        bare = replace(artifact, packed_plan=b"", operators="")
        sources[WEIGHTS_SOURCE] = "".join(packed_file.as_c(f"{name}_ingot", bare, {})).encode()
    recipe = Recipe(name, sources, compiler, ships=True)
    files = project_files(name, describe_model(name, artifact.entries), sources, compiler)
    files |= {OPERATOR_LIST: artifact.operators} if artifact.operators else {}
    with _reporting_os_errors(f"build in {out}"):
        if dump is not None:
            recipe.dump(dump)
        with _built(recipe, out, files, Blame(artifact.parts, reasons), progress) as folder:
            progress("Writing weights")
            weights_file.write_file(artifact, conventions, folder / f"{name}.ingot")


def _require_room_for_weights(artifact: Artifact, target: Target) -> None:
    size = artifact.weights.size + artifact.state.size
    if target.system == "wasi" and size > _MOST_WASM_BYTES:
        raise UnsupportedError(
            f"the weights take {size / 1e9:.2f} GB, but WebAssembly can load "
            f"{_MOST_WASM_BYTES / 1e9:.2f} GB; store them in less with precision int8 or bfloat16"
        )


def _static_bytes(artifact: Artifact) -> int:
    """Enough for the model and one session, apart from its workspace.

    The numbers bound what `ig_binding_init` allocates for a kernel, a size, a port and an axis.
    """
    kernels, sizes = 120 * len(artifact.kernels), 8 * len(artifact.slots)
    ports = (port for entry in artifact.entries for port in entry.inputs + entry.outputs)
    tables = (256 + kernels + sizes) * len(artifact.entries)
    tables += sum(20 + 8 * len(port.shape) for port in ports)
    return 2048 + artifact.state.size + 16 * len(artifact.objects) + tables


def build_runtime(
    generated: RuntimeSource,
    blame: Blame,
    operators: str,
    out: Path,
    *,
    name: str,
    target: str = "native",
    progress: Callable[[str], None] = _silent,
) -> None:
    """Writes a runtime folder. `operators` is the text of its list."""
    check_request(out, name, target)
    compiler, sources = find_compiler(target), executor_sources(name, generated)
    sources = for_target(sources, name, compiler.target, _STATIC_BYTES_OF_A_RUNTIME)
    recipe = Recipe(name, sources, compiler, ships=True)
    summary = [f"The runtime '{name}', made by Ingot. It runs .ingot files; see {OPERATOR_LIST}."]
    files = project_files(name, summary, sources, compiler)
    most_state_bytes = 1 << (32 if compiler.target.is_hosted else 30)  # As in offers.h.
    contents = Contents(name, frozenset(generated.parts), most_state_bytes=most_state_bytes)
    files |= {OPERATOR_LIST: operators, CONTENTS: contents.text()}
    with _reporting_os_errors(f"build in {out}"), _built(recipe, out, files, blame, progress):
        pass


@contextmanager
def _built(
    recipe: Recipe,
    out: Path,
    files: Mapping[str, str],
    blame: Blame,
    progress: Callable[[str], None],
) -> Iterator[Path]:
    """Yields the new folder with its libraries. If anything fails, `out` is left as it was."""
    check_folder(out, recipe.name, [*files, *(f"src/{file}" for file in recipe.sources)])
    with replacing_build(out, recipe.name) as folder:
        recipe.make(folder / "src", progress)
        products = recipe.compiler.target.products(recipe.name)
        for library in products:
            os.replace(folder / "src" / library, folder / library)
        objects = sorted((folder / "src").glob("*.o"))
        report = size_report(folder / products[0], objects, blame)
        for leftover in set(os.listdir(folder / "src")) - set(recipe.sources):
            (folder / "src" / leftover).unlink()
        for file, text in {**files, SIZE_REPORT: report}.items():
            (folder / file).write_text(text, encoding="utf-8")
        yield folder


def load_program(
    artifact: Artifact,
    conventions: Mapping[str, Convention],
    *,
    dump: Path | None = None,
    progress: Callable[[str], None] = _silent,
) -> Program:
    """Compiles a library and opens its weights, leaving no file behind but those in the cache."""
    with _reporting_os_errors("compile the model"):
        recipe = Recipe("model", gather_sources(artifact, "model"), find_compiler("native"))
        if dump is not None:
            recipe.dump(dump)
        with tempfile.TemporaryDirectory(prefix="ingot-") as folder:
            recipe.make(Path(folder), progress)
            try:
                library = Library(Path(folder, recipe.shared_library).read_bytes(), recipe.name)
            except FormatError as error:
                raise ToolchainError(
                    f"{str(error).rpartition(';')[0]}; CC must compile for this machine, "
                    "and TMPDIR must name a folder from which code may run"
                ) from None
        return Program(library, weights_file.write_memory(artifact, conventions))


def load_unit(file: str, text: str) -> ctypes.CDLL:
    """Compiles and loads one file of C, with all its symbols. It may use the runtime's headers."""
    with _reporting_os_errors("compile the library"):
        sources = {k: x for k, x in runtime_sources("model", frozenset()).items() if k[-1] == "h"}
        sources[file] = b"#pragma GCC visibility push(default)\n" + text.encode(errors="replace")
        recipe = Recipe("custom", sources, find_compiler("native"))
        with tempfile.TemporaryDirectory(prefix="ingot-") as folder:
            recipe.make(Path(folder), _silent)
            return load_code(
                Path(folder, recipe.shared_library).read_bytes(), recipe.shared_library
            )


def build_model(
    artifact: Artifact,
    conventions: Mapping[str, Convention],
    *,
    threads: int | None = None,
    dump: Path | None = None,
    progress: Callable[[str], None] = _silent,
    restructure: Mapping[str, Restructure] | None = None,
    tensors_by_default: bool = True,
) -> Model:
    """Compiles and loads a model.

    `restructure[entry]` makes the source's own result from the leaves of the result tree.
    `tensors_by_default` decides the kind of the outputs where there are no inputs to go by.
    """
    threads = requested_threads(threads)
    program = load_program(artifact, conventions, dump=dump, progress=progress)
    return make_model(
        program,
        conventions,
        threads=threads,
        restructure=restructure or {},
        tensors_by_default=tensors_by_default,
    )
