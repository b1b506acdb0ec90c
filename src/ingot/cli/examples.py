"""Parses `--input`, and makes example inputs from it for a model that has none."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import typer

from ingot.ir.dtypes import DType

_SIZES = r"\d{1,9}(?: *[x\N{MULTIPLICATION SIGN}*, ] *\d{1,9})*,?"
_SHAPE = rf"scalar|{_SIZES}|\[ *(?:{_SIZES})? *\]|\( *(?:{_SIZES})? *\)"
_OPTION = re.compile(rf"(?:(\w+) *= *)?({_SHAPE})(?: *: *([\w.]+))?", re.IGNORECASE)
_NUMBER = re.compile(
    r"(?:(\w+) *= *)?(true|false|[-+]?(?:inf|(?:\d{1,18}(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?))",
    re.IGNORECASE,
)
_NUMBER_TYPES = {"int": (int,), "float": (float, int), "bool": (bool,), "number": (int, float)}
"""For each such type of TorchScript, the types of the literals that it takes."""
_DTYPE_PREFIXES = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_DTYPE_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
}
"""These have their meanings in PyTorch, not those in NumPy."""
_MOST_ELEMENTS = 1 << 31


@dataclass(frozen=True)
class Example:
    """What an option can mean. `16000` is both a shape and a number; its parameter decides."""

    name: str | None
    shape: tuple[int, ...] | None
    dtype: DType
    number: float | None = None


def parse_shapes(options: Sequence[str]) -> list[Example]:
    examples = list(map(_parsed, options))
    names = [example.name for example in examples]
    if any(names) and (not all(names) or len(set(names)) < len(names)):
        raise bad_input("name each input once, or none of them")
    return examples


def bad_input(problem: str) -> typer.BadParameter:
    return typer.BadParameter(problem, param_hint="--input")


def parse_dtype(text: str, flag: str) -> DType:
    """Takes PyTorch's and NumPy's names, and short ones such as fp32 and i64."""
    name = re.sub(r"^(torch|numpy|np)\.", "", text.strip().lower())
    name = re.sub(r"^[a-z]+(?=\d)", lambda x: _DTYPE_PREFIXES.get(x[0], x[0]), name)
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DType.__members__:
        known = ", ".join(DType.__members__)
        raise typer.BadParameter(f"{text!r} is none of {known}", param_hint=flag)
    return DType[name]


def _parsed(option: str) -> Example:
    if option.endswith((".npz", ".npy")):
        raise bad_input("it takes a shape; verify, profile and ops trace take arrays with --inputs")
    literal, parts = (x.fullmatch(option.strip()) for x in (_NUMBER, _OPTION))
    number = _number(literal[2].lower()) if literal else None
    if parts:
        shape = tuple(map(int, re.findall(r"\d+", parts[2])))
        if math.prod(shape) > _MOST_ELEMENTS:
            raise bad_input(f"{option!r} is too large for an example; let it vary with --dynamic")
        return Example(parts[1], shape, parse_dtype(parts[3] or "float32", "--input"), number)
    if literal:
        return Example(literal[1], None, DType.float32, number)
    raise bad_input(
        f"{option!r} is not [NAME=]SHAPE[:DTYPE] or [NAME=]NUMBER, as in input_ids=1x16:int64"
    )


def _number(text: str) -> float:
    if text in ("true", "false"):
        return text == "true"
    return int(text) if text.lstrip("-+").isdigit() else float(text)


def example_inputs(examples: Sequence[Example], script: Path | None = None) -> Any:
    """Makes a model's arguments. Only a TorchScript file can take numbers. Loads PyTorch."""
    import torch

    has_numbers = any(example.number is not None for example in examples)
    declared = _parameter_types(script) if script and has_numbers else {}
    generator, values = torch.Generator().manual_seed(0), list[Any]()
    for position, example in enumerate(examples):
        name = example.name or next(islice(declared, position, None), f"input {position + 1}")
        if (kind := declared.get(name, "")) in _NUMBER_TYPES:
            if (number := example.number) is None or type(number) not in _NUMBER_TYPES[kind]:
                raise bad_input(f"{name} must be of type {kind}, as in 16000, 0.5 or true")
            values.append(float(number) if kind == "float" else number)
        elif example.shape is None:
            raise bad_input(f"{name} is no parameter that takes a number; give a tensor's shape")
        else:
            values.append(_tensor(example.shape, getattr(torch, example.dtype.name), generator))
    names = [example.name for example in examples]
    return dict(zip(names, values, strict=True)) if all(names) else tuple(values)


def _parameter_types(script: Path) -> dict[str, str]:
    """The types of the parameters of a TorchScript file's `forward`, by name and in order."""
    from ingot.capture.files import load_files

    forward = getattr(load_files({"forward": script})["forward"], "forward", None)
    declared = forward.schema.arguments[1:] if forward and hasattr(forward, "schema") else []
    return {x.name: re.sub(r"^Optional\[(.*)\]$", r"\1", str(x.type)) for x in declared}


def _tensor(shape: tuple[int, ...], dtype: Any, generator: Any) -> Any:
    """Makes random floats, or ones and zeros, which are valid indices and masks."""
    import torch

    count, is_float = math.prod(shape), dtype.is_floating_point
    flat = torch.randn(count, generator=generator) if is_float else torch.arange(count) % 3 < 2
    return flat.to(dtype).reshape(shape)
