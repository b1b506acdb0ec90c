"""`compile` and `build`: from a source, through capture and the pipeline, to the toolchain."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ingot.decompose.public import policy_of
from ingot.errors import ToolchainError
from ingot.ir.convention import Leaf
from ingot.options import Options, as_path
from ingot.progress import Progress, shown_progress
from ingot.runtime import Model, trees
from ingot.runtime.model import entries_of

if TYPE_CHECKING:
    from ingot.codegen.artifact import Artifact
    from ingot.frontend.capture import Capture
    from ingot.frontend.structure import Structure


def compile(
    source: Any, example_inputs: Any = None, *, dynamic_shapes: Any = None, **options: Any
) -> Model:
    """Compiles `source` for this machine, with its weights frozen, and returns it loaded.

    `source` is a module, a function, an `ExportedProgram`, the path of a `.pt2` file, or a dict of
    those by entry point. `example_inputs` is a tuple of arguments, or a dict of them by name.
    `dynamic_shapes` is as for `torch.export`. The options are `threads`, `precision`,
    `keep_float32`, `decompositions`, `gradients` and `dump`.
    """
    from ingot import toolchain

    parsed = Options.parse(options)
    with shown_progress() as progress:
        compiled = _compile(source, example_inputs, dynamic_shapes, parsed, progress)
        model = toolchain.build_model(
            compiled.artifact,
            compiled.captured.conventions,
            threads=parsed.threads,
            dump=parsed.dump,
            progress=progress,
            restructure=compiled.restructure,
        )
    from ingot.frontend.torch_private import is_profiling

    for entry in entries_of(model).values():
        entry.is_profiling = is_profiling
    return model


def build(
    source: Any,
    example_inputs: Any = None,
    *,
    out: str | os.PathLike[str],
    name: str = "model",
    target: str = "native",
    dynamic_shapes: Any = None,
    **options: Any,
) -> None:
    """Compiles `source` into the folder `out`: a C library, its header, weights and sources.

    `name` names the files and prefixes the C symbols. The rest is as for `compile`.
    """
    parsed, folder = Options.parse(options), as_path(out, "out")
    with shown_progress() as progress:
        build_folder(source, example_inputs, dynamic_shapes, folder, name, target, parsed, progress)


def build_folder(
    source: Any,
    example_inputs: Any,
    dynamic_shapes: Any,
    out: Path,
    name: str,
    target: str,
    options: Options,
    progress: Progress,
) -> "Artifact":
    from ingot import toolchain

    toolchain.check_request(out, name, target)
    from ingot.selective.usage import usage

    compiled = _compile(source, example_inputs, dynamic_shapes, options, progress)
    toolchain.build_folder(
        compiled.artifact,
        compiled.captured.conventions,
        out,
        name=name,
        target=target,
        operators=usage(compiled.captured, name, bool(options.gradients)).text(),
        dump=options.dump,
        progress=progress,
    )
    return compiled.artifact


@dataclass(frozen=True)
class _Compiled:
    artifact: "Artifact"
    captured: "Capture"
    restructure: Mapping[str, trees.Restructure]


def _compile(
    source: Any, example_inputs: Any, dynamic_shapes: Any, options: Options, progress: Progress
) -> _Compiled:
    progress("Capturing the model")
    # These are imported late so that loading a model needs neither PyTorch nor the compiler.
    from ingot.frontend.capture import capture
    from ingot.pipeline import compile_program

    graphs: list[str] = []

    def exported(entry: str, program: object) -> None:
        progress("Importing operators")
        if options.dump is not None:
            graphs.append(f"# entry point {entry}\n{program}")
            _write(options.dump / "00-aten.txt", "\n".join(graphs))

    policy = policy_of(options.decompositions)
    captured = capture(source, example_inputs, dynamic_shapes, policy, exported, options.gradients)
    artifact = compile_program(
        options.applied(captured.program), dump=options.dump, progress=progress
    )
    restructure = {
        entry: restructurer(result)
        for entry, result in captured.results.items()
        if not result.plain
    }
    return _Compiled(artifact, captured, restructure)


def restructurer(result: "Structure") -> trees.Restructure:
    is_port = [isinstance(leaf, Leaf) for leaf in trees.leaves(result.tree)]
    return lambda leaves: result.rebuild(itertools.compress(leaves, is_port))


def _write(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ToolchainError(f"cannot write {file}: {error.strerror}") from None
