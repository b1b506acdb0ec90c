"""`compile`, `build` and `pack`: from a source, through the pipeline, to the toolchain."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ingot.errors import IngotError
from ingot.ir.convention import Convention, Leaf
from ingot.lower.policy.public import policy_of
from ingot.options import Options, as_path
from ingot.progress import Progress, shown_progress
from ingot.runtime import Model, trees
from ingot.runtime.model import entries_of

if TYPE_CHECKING:
    from ingot.artifacts.folder.footprint import Footprint
    from ingot.artifacts.operators.operator_list import OperatorList
    from ingot.backends.artifact import Artifact
    from ingot.backends.bytecode.assemble import Assembly
    from ingot.capture.program import Capture
    from ingot.capture.structure import Structure
    from ingot.tasks.program import TaskProgram


class Request(NamedTuple):
    """What to compile and how: the arguments that `compile` and all its relatives take."""

    source: Any
    example_inputs: Any
    dynamic_shapes: Any
    options: Options
    task: "TaskProgram | None" = None
    """What `resolved` has made of a model's name and `options.task`."""

    def resolved(self) -> "Request":
        """Puts a task's program in place of the model's name. Other requests stay as they are."""
        options = self.options
        if options.task is None or self.task:
            return self
        if self.example_inputs is not None or self.dynamic_shapes is not None or options.gradients:
            raise IngotError(
                "a task takes inputs of any size, and has no gradients; "
                "leave out example_inputs, dynamic_shapes and gradients"
            )
        from ingot.tasks.choosing import program_for

        task = program_for(self.source, options.task)
        if isinstance(options.calibration, Iterable):
            options = replace(options, calibration=map(task.calls, options.calibration))
        return Request(task.functions, task.examples, task.dynamic_shapes, options, task)


def compile(
    source: Any, example_inputs: Any = None, *, dynamic_shapes: Any = None, **options: Any
) -> Model:
    """Compiles `source` for this machine, with its weights frozen, and returns it loaded.

    `source` is a module, a function, an `ExportedProgram`, TorchScript, the path of a `.pt2` or
    TorchScript file, `"hf:org/name"`, or a dict of those by entry point.
    `example_inputs` is a tuple of arguments, or a dict of them by name.
    `dynamic_shapes` is as for `torch.export`. The options are `threads`, `precision`,
    `calibration`, `keep_float32`, `decompositions`, `gradients`, `task` and `dump`.
    """
    from ingot import in_process
    from ingot.calibration import with_precision
    from ingot.pipeline import compile_program

    request = Request(source, example_inputs, dynamic_shapes, Options.parse(options))
    with shown_progress() as progress:
        captured, parsed = capture_request(request, progress)
        program, results = with_precision(captured, parsed, progress), captured.results.items()
        model = in_process.build_model(
            compile_program(program, dump=parsed.dump, progress=progress),
            captured.conventions,
            threads=parsed.threads,
            dump=parsed.dump,
            progress=progress,
            restructure={entry: restructurer(x) for entry, x in results if not x.plain},
        )
    from ingot.torch_compat import is_profiling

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
    request = Request(source, example_inputs, dynamic_shapes, Options.parse(options))
    with shown_progress() as progress:
        build_folder(request, as_path(out, "out"), name, target, progress)


def build_folder(
    request: Request, out: Path, name: str, target: str, progress: Progress
) -> tuple["Artifact", "Footprint | None"]:
    from ingot.artifacts.folder import build as folders
    from ingot.toolchain.compiler import find_compiler

    folders.check_request(out, name, target)
    captured, options = capture_request(request, progress)
    from ingot.artifacts.operators.choosing import reasons
    from ingot.calibration import with_precision
    from ingot.pipeline import CPU, MICROCONTROLLER, compile_program
    from ingot.workspace import workspace_bytes

    compiler = find_compiler(target)
    is_embedded = compiler.target.system == "none"
    program = with_precision(captured, options, progress, is_native=target == "native")
    program = replace(program, precision=replace(program.precision, saves_memory=is_embedded))
    machine = MICROCONTROLLER if is_embedded and not compiler.has_vectors else CPU
    artifact = compile_program(
        program, dump=options.dump, progress=progress, schemas=captured.schemas, machine=machine
    )
    listing, conventions = _listing(captured, name, options), captured.conventions
    artifact = replace(artifact, operators=listing.text())
    footprint = folders.build_folder(
        artifact,
        conventions,
        out,
        name=name,
        target=target,
        reasons=reasons(listing),
        workspace=workspace_bytes(program, artifact, conventions, compiler)
        if is_embedded
        else None,
        dump=options.dump,
        progress=progress,
    )
    return artifact, footprint


def pack(
    source: Any,
    example_inputs: Any = None,
    *,
    out: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    embed: bool = False,
    **options: Any,
) -> None:
    """Writes `source` as the one file `out`, which a runtime loads. It needs no C compiler.

    With `embed`, the file is C that defines the same bytes as an array, named after the file.
    The rest is as for `compile`.
    """
    request = Request(source, example_inputs, dynamic_shapes, Options.parse(options))
    with shown_progress() as progress:
        pack_file(request, as_path(out, "out", "file"), embed, progress)


def pack_file(request: Request, out: Path, embed: bool, progress: Progress) -> "Artifact":
    from ingot.artifacts.file import standalone

    standalone.check_target(out, embed)
    made = pack_in_memory(request, out.stem, progress)
    progress("Writing weights")
    standalone.write(made.artifact, made.conventions, out, embed)
    return made.artifact


@dataclass(frozen=True)
class Packed:
    """A model as bytecode and weights, with what a runtime needs in order to run it."""

    artifact: "Artifact"
    conventions: Mapping[str, Convention]
    assembly: "Assembly"
    listing: "OperatorList"


def pack_in_memory(request: Request, name: str, progress: Progress) -> Packed:
    captured, options = capture_request(request, progress)
    from ingot.calibration import with_precision
    from ingot.pipeline import pack_program

    progress("Optimizing")
    listing = _listing(captured, name, options)
    program = with_precision(captured, options, progress)
    made, assembly = pack_program(program, captured.schemas, options.dump)
    return Packed(replace(made, operators=listing.text()), captured.conventions, assembly, listing)


def _listing(captured: "Capture", name: str, options: Options) -> "OperatorList":
    """Lists the operators that the model uses, and those that its precision adds."""
    from ingot.artifacts.operators.choosing import of_precision
    from ingot.capture.usage import usage

    return usage(captured, name, bool(options.gradients)) | of_precision(options.precision)


def capture_request(request: Request, progress: Progress) -> tuple["Capture", Options]:
    """Also returns the options, in which a task's samples have become tensors."""
    progress("Capturing the model")
    # These are imported late so that loading a model needs neither PyTorch nor the compiler.
    from ingot.capture.program import capture
    from ingot.dump import Dump

    source, examples, dynamic_shapes, options, task = request.resolved()
    graphs: list[str] = []

    def show_graph(entry: str, program: object) -> None:
        progress("Importing operators")
        if options.dump is not None:
            graphs.append(f"# entry point {entry}\n{program}")
            Dump(options.dump).write_file("00-aten.txt", "\n".join(graphs))

    policy = policy_of(options.decompositions)
    captured = capture(source, examples, dynamic_shapes, policy, show_graph, options.gradients)
    if not options.gradients:
        captured.warn_of_training()
    return task.marked(captured) if task else captured, options


def restructurer(result: "Structure") -> trees.Restructure:
    """Returns a function that rebuilds the source's own result type from a flat result."""
    is_port = [isinstance(leaf, Leaf) for leaf in trees.leaves(result.tree)]
    return lambda leaves: result.rebuild(itertools.compress(leaves, is_port))
