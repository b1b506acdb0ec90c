"""Reads the arguments that describe a model: MODEL, --library and --dynamic."""

import contextlib
import importlib.machinery
import importlib.util
import re
import sys
import traceback
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TypeAlias

import typer

from ingot.capture.file_kinds import FileKind, is_on_hub, kind_of
from ingot.cli.examples import bad_input, example_inputs, parse_shapes
from ingot.errors import FormatError, IngotError

_MODEL = typer.Argument(
    metavar="MODEL",
    help="A .pt2 or TorchScript file, hf:org/name, or file.py:function, "
    "which returns a module and its example inputs.",
)
_RANGE = re.compile(r"(\w+):(-?\d{1,18})=(\d{1,18})?(?:\.\.\.?|-)(\d{1,18})?")
Model: TypeAlias = Annotated[str, _MODEL]
OptionalModel: TypeAlias = Annotated[str | None, _MODEL]


def load_libraries(files: Sequence[Path] | None) -> None:
    for file in files or ():
        with _running(file):
            _imported(file)


def read_model(
    text: str,
    libraries: Sequence[Path] | None,
    shapes: Sequence[str] | None = None,
    is_shared: bool = False,
) -> tuple[Any, Any]:
    """Returns the source that `text` names, and its example inputs.

    With `is_shared`, the `shapes` are for several models, and apply only to TorchScript.
    """
    examples = parse_shapes(shapes or ())
    load_libraries(libraries)
    if is_on_hub(text):
        return text, example_inputs(examples) if examples and not is_shared else None
    file, _, function = text.rpartition(":")
    if text.endswith(".py"):
        raise typer.BadParameter(f"name a function in it, as in {text}:make", param_hint="MODEL")
    # `kind_of` raises for a bad file, so the error does not wait for PyTorch to load.
    if not file.endswith(".py") and kind_of(text) is FileKind.TORCHSCRIPT:
        return Path(text), example_inputs(examples, Path(text)) if examples else None
    if examples and not is_shared:
        raise bad_input(f"{text} is not TorchScript, and has its own example inputs")
    return _call_maker(Path(file), function) if file.endswith(".py") else (Path(text), None)


def is_model(text: str) -> bool:
    """Whether an argument looks like a MODEL, by its name or by the contents of its file."""
    return bool(re.search(r"^hf:|\.(pt2?|py|py:\w+)$", text)) or zipfile.is_zipfile(text)


def parse_ranges(options: Sequence[str]) -> dict[tuple[str, int], tuple[int, int | None]]:
    """Parses `--dynamic` into the lowest and highest size of each input's axis."""
    ranges: dict[tuple[str, int], tuple[int, int | None]] = {}
    for option in options:
        parts = _RANGE.fullmatch(re.sub(r"\s*([:=.-])\s*", r"\1", option.strip()))
        if not parts:
            raise _bad_range(option, "is not INPUT:AXIS=MIN..MAX, as in input_ids:1=1..512")
        axis, low, high = int(parts[2]), int(parts[3] or 1), int(parts[4]) if parts[4] else None
        if high is not None and low >= high:
            raise _bad_range(option, "needs a MIN below its MAX")
        if (parts[1], axis) in ranges:
            raise _bad_range(option, "names an axis for the second time")
        ranges[parts[1], axis] = low, high
    return ranges


def _bad_range(option: str, problem: str) -> typer.BadParameter:
    return typer.BadParameter(f"{option!r} {problem}", param_hint="--dynamic")


def _call_maker(file: Path, name: str) -> tuple[Any, Any]:
    with _running(file):
        maker = getattr(_imported(file), name, None)
        if not callable(maker):
            raise IngotError(f"{file} has no function '{name}'")
        made = maker()
    if not isinstance(made, tuple | list) or len(made) != 2:
        raise IngotError(f"{file}:{name} must return a module and its example inputs, as a pair")
    return made[0], made[1]


def _imported(file: Path) -> ModuleType:
    """Imports a file, but only once: it may be named twice, or imported by another such file."""
    if not file.is_file():
        raise FormatError(f"cannot read {file}: No such file")
    path = file.resolve()
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(path):
            return module
    # As for a script, the file can import its neighbours.
    sys.path.insert(0, str(path.parent))
    name = f"ingot_file{len(sys.modules)}" if file.stem in sys.modules else file.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextlib.contextmanager
def _running(file: Path) -> Iterator[None]:
    """Turns any failure of the user's code in `file` into an error of one line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the report.
            yield
    except IngotError:
        raise
    except (Exception, SystemExit) as error:  # That code can raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(file.resolve())]
        cause = " ".join(str(error).split())
        raise IngotError(f"{file}{''.join(lines[-1:])}: {type(error).__name__}: {cause}") from error
