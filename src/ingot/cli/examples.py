"""Parses `--input`, and makes example inputs from it for a model that has none."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import typer

from ingot.ir.dtypes import DType

_SIZES = r"\d{1,9}(?: *[x\N{MULTIPLICATION SIGN}*, ] *\d{1,9})*,?"
_SHAPE = rf"scalar|{_SIZES}|\[ *(?:{_SIZES})? *\]|\( *(?:{_SIZES})? *\)"
_OPTION = re.compile(rf"(?:(\w+) *= *)?({_SHAPE})(?: *: *([\w.]+))?", re.IGNORECASE)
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
    name: str | None
    shape: tuple[int, ...]
    dtype: DType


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
    if not (parts := _OPTION.fullmatch(option.strip())):
        raise bad_input(f"{option!r} is not [NAME=]SHAPE[:DTYPE], as in input_ids=1x16:int64")
    shape = tuple(map(int, re.findall(r"\d+", parts[2])))
    dtype = parse_dtype(parts[3] or "float32", "--input")
    if math.prod(shape) > _MOST_ELEMENTS:
        raise bad_input(f"{option!r} is too large for an example; let it vary with --dynamic")
    return Example(parts[1], shape, dtype)


def example_inputs(examples: Sequence[Example]) -> Any:
    """Makes random floats, or ones and zeros, which are valid indices and masks. Loads PyTorch."""
    import torch

    generator, tensors = torch.Generator().manual_seed(0), []
    for example in examples:
        dtype, count = getattr(torch, example.dtype.name), math.prod(example.shape)
        is_float = dtype.is_floating_point
        flat = torch.randn(count, generator=generator) if is_float else torch.arange(count) % 3 < 2
        tensors.append(flat.to(dtype).reshape(example.shape))
    names = [example.name for example in examples]
    return dict(zip(names, tensors, strict=True)) if all(names) else tuple(tensors)
