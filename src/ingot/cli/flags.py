"""The flags that several commands share, and the options of a compilation that they stand for."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from ingot.api import Request
from ingot.artifacts.folder.project import check_name
from ingot.cli.calibration import CalibrationFiles
from ingot.cli.media import read_samples
from ingot.cli.models import parse_ranges, read_model
from ingot.errors import IngotError
from ingot.lower.policy.public import Decompositions
from ingot.options import PRECISIONS, TASKS, Options, as_path
from ingot.runtime.shared_library import MAX_THREADS
from ingot.toolchain.targets import TARGETS

_Command: TypeAlias = Callable[..., None]


def _one_of(known: Collection[str]) -> Callable[[str | None], str | None]:
    def checked(given: str | None) -> str | None:
        if given is not None and given not in known:
            raise typer.BadParameter(f"use one of {', '.join(known)}")
        return given

    return checked


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except IngotError as error:
        raise typer.BadParameter(str(error)) from None


def _checked_name(name: str) -> str:
    with _as_usage_error():
        check_name(name)
    return name


def folder(text: str) -> Path:
    """Parses a folder's path. `Path` would take "", as from an unset variable, for "."."""
    with _as_usage_error():
        return as_path(text, "it")


def repeatable(*names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=f"{help} May be repeated.")


def _operator_flag(help: str) -> Any:
    return typer.Option(metavar="OP", help=f"{help} May be repeated, or hold several with commas.")


Name: TypeAlias = Annotated[
    str, typer.Option(callback=_checked_name, help="Names the files and the C symbols.")
]
Target: TypeAlias = Annotated[
    str, typer.Option(callback=_one_of(TARGETS), help=f"One of {', '.join(TARGETS)}.")
]
Threads: TypeAlias = Annotated[
    int | None, typer.Option(min=1, max=MAX_THREADS, help="How many threads to use.")
]
GradientsOf: TypeAlias = Annotated[
    list[str] | None,
    repeatable(metavar="NAME", help="As --gradients, for only this input, parameter or layer."),
]

# Groups of the fields of `Flags`, each in the order of --help.
PRECISION = ("precision", "calibration", "keep_float32")
SOURCE = ("task", "library", "dynamic", "shapes")
POLICY = ("decompose", "keep", "experimental")


@dataclass
class Flags:
    """Each field declares one flag. A command chooses those that it takes with `with_flags`."""

    threads: Threads = None
    precision: Annotated[
        str,
        typer.Option(
            callback=_one_of(PRECISIONS), help=f"Of the layers' weights: {', '.join(PRECISIONS)}."
        ),
    ] = "float32"
    calibration: Annotated[
        list[Path] | None,
        repeatable(metavar="FILE.npz", help="Typical inputs, for --precision int8 or int4."),
    ] = None
    keep_float32: Annotated[
        list[str] | None, repeatable(metavar="LAYER", help="Leaves a layer out of --precision.")
    ] = None
    task: Annotated[
        str | None,
        typer.Option(callback=_one_of(TASKS), help=f"For an hf: model: {', '.join(TASKS)}."),
    ] = None
    library: Annotated[
        list[Path] | None, repeatable(metavar="FILE.py", help="Defines custom operators or rules.")
    ] = None
    dynamic: Annotated[
        list[str] | None, repeatable(metavar="INPUT:AXIS=MIN..MAX", help="Lets an axis vary.")
    ] = None
    shapes: Annotated[
        list[str] | None,
        repeatable(
            "--input",
            metavar="[NAME=]SHAPE[:DTYPE]",
            help="An input of TorchScript or an hf: model, as in 1x3x224x224, or sr=16000.",
        ),
    ] = None
    decompose: Annotated[
        list[str] | None,
        _operator_flag("Decomposes an operator or a category, even if Ingot has a kernel for it."),
    ] = None
    keep: Annotated[list[str] | None, _operator_flag("Keeps an operator or a category whole.")] = (
        None
    )
    experimental: Annotated[
        bool,
        typer.Option("--experimental-decompositions", help="Adds all of PyTorch's other rules."),
    ] = False
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Adds entry points for the gradients.")
    ] = False
    gradients_of: GradientsOf = None
    dump: Annotated[
        Path | None,
        typer.Option(metavar="DIR", parser=folder, help="Writes each stage of the compiler here."),
    ] = None

    def __post_init__(self) -> None:
        self.ranges = parse_ranges(self.dynamic or ())

    def read_model(self, model: str) -> tuple[Any, Any]:
        """Returns the source and its example inputs. It loads PyTorch only if it has to."""
        return read_model(model, self.library, self.shapes)

    def dynamic_shapes(self, is_shared: bool = False) -> Any:
        """Returns `--dynamic` in the form that capture takes. This loads PyTorch."""
        from ingot.capture.sizes.dynamic import AxisRanges

        return AxisRanges(self.ranges, is_shared=is_shared) if self.ranges else None

    def decompositions(self) -> Decompositions:
        """Call it after `read_model`, since a model's file may define rules and operators."""
        return Decompositions(_split(self.decompose), _split(self.keep), self.experimental)

    def keywords(self) -> dict[str, Any]:
        """Returns the options as `ingot.compile` takes them."""
        samples = read_samples if self.task else CalibrationFiles
        return {
            "threads": self.threads,
            "precision": self.precision,
            "calibration": samples(self.calibration) if self.calibration else None,
            "keep_float32": self.keep_float32,
            "decompositions": self.decompositions(),
            "gradients": self.gradients_of or self.gradients,
            "dump": self.dump,
            "task": self.task,
        }

    def request(self, source: Any, examples: Any) -> Request:
        return Request(source, examples, self.dynamic_shapes(), Options.parse(self.keywords()))


def _split(values: list[str] | None) -> list[str]:
    return [name for value in values or () for name in value.split(",") if name.strip()]


def with_flags(*names: str) -> Callable[[_Command], _Command]:
    """Makes typer see these fields of `Flags` in place of a command's parameter `flags`."""
    fields = inspect.signature(Flags).parameters

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            flags = Flags(**{name: arguments.pop(name) for name in names})
            command(**arguments, flags=flags)

        parameters: list[inspect.Parameter] = []
        for own in inspect.signature(command).parameters.values():
            parameters += [fields[name] for name in names] if own.name == "flags" else [own]
        keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        gather.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
        return gather

    return decorate
