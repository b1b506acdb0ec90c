"""Reads the MODEL and --dynamic arguments, which the commands that compile have in common."""

import importlib.util
import re
import sys
import traceback
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from ingot.errors import FormatError, IngotError

_MODEL = typer.Argument(
    metavar="MODEL",
    help="A .pt2 file, or file.py:function, which returns a module and its example inputs.",
)
Model: TypeAlias = Annotated[str, _MODEL]
OptionalModel: TypeAlias = Annotated[str | None, _MODEL]
Dynamic: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(metavar="INPUT:AXIS=MIN..MAX", help="Lets an axis vary. May be repeated."),
]


def read_model(text: str) -> tuple[Any, Any]:
    """A source and its example inputs, from the path of a `.pt2` file or `file.py:function`."""
    file, _, function = text.rpartition(":")
    if file.endswith(".py"):
        return _call_maker(Path(file), function)
    if text.endswith(".py"):
        raise typer.BadParameter(f"name a function in it, as in {text}:make", param_hint="MODEL")
    if not Path(text).exists():  # Said here, it does not wait for PyTorch to load.
        raise FormatError(f"cannot read {text}: No such file or directory")
    return Path(text), None


def is_model(text: str) -> bool:
    """Whether an argument has the look of a MODEL, whatever the name of its file."""
    return bool(re.search(r"\.(pt2|py|py:\w+)$", text)) or zipfile.is_zipfile(text)


def parse_ranges(options: Sequence[str]) -> dict[tuple[str, int], tuple[int, int]]:
    ranges: dict[tuple[str, int], tuple[int, int]] = {}
    for option in options:
        parts = re.fullmatch(r"(\w+):(-?\d{1,18})=(\d{1,18})\.\.(\d{1,18})", option)
        if not parts:
            raise _bad_range(option, "is not INPUT:AXIS=MIN..MAX, as in input_ids:1=1..512")
        axis, low, high = map(int, parts.groups()[1:])
        if low >= high:
            raise _bad_range(option, "needs a MIN below its MAX")
        if (parts[1], axis) in ranges:
            raise _bad_range(option, "names an axis for the second time")
        ranges[parts[1], axis] = low, high
    return ranges


def dynamic_shapes(ranges: Mapping[tuple[str, int], tuple[int, int]]) -> object:
    """What capture takes for the result of `parse_ranges`. This loads PyTorch."""
    from ingot.frontend.dynamic import AxisRanges

    return AxisRanges(ranges) if ranges else None


def _bad_range(option: str, problem: str) -> typer.BadParameter:
    return typer.BadParameter(f"{option!r} {problem}", param_hint="--dynamic")


def _call_maker(file: Path, name: str) -> tuple[Any, Any]:
    if not file.is_file():
        raise FormatError(f"cannot read {file}: No such file")
    # As for a script, the file can import its neighbours.
    sys.path.insert(0, str(file.parent.resolve()))
    module_name = "ingot_model" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(module_name, file.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        maker = getattr(module, name, None)
        if not callable(maker):
            raise IngotError(f"{file} has no function '{name}'")
        made = maker()
    except IngotError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == spec.origin]
        cause = " ".join(str(error).split())
        raise IngotError(f"{file}{''.join(lines[-1:])}: {type(error).__name__}: {cause}") from error
    if not isinstance(made, tuple) or len(made) != 2:
        raise IngotError(f"{file}:{name} must return a module and its example inputs, as a pair")
    return made
