"""Reads the texts, images and sounds that the model of a task takes."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ingot.errors import FormatError, IngotError, InputError, reporting_os_errors


def read_texts(inputs: Sequence[str]) -> Sequence[str]:
    """A single `-` stands for the lines of the standard input."""
    return _lines(sys.stdin.buffer.read(), "the standard input") if [*inputs] == ["-"] else inputs


def _lines(content: bytes, name: str) -> list[str]:
    try:
        return [line.decode("utf-8-sig") for line in content.splitlines()]
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8; save the file in that encoding") from None


def read_samples(files: Sequence[Path]) -> Iterator[Any]:
    """Each line of a .txt file is a text, and any other file is an image."""
    for file in files:
        if file.suffix.lower() != ".txt":
            yield read_image(str(file))
            continue
        with reporting_os_errors(f"read {file}", FormatError):
            content = file.read_bytes()
        yield from filter(str.strip, _lines(content, str(file)))


def read_image(path: str) -> Any:
    try:
        images, operations = map(importlib.import_module, ("PIL.Image", "PIL.ImageOps"))
    except ImportError:
        raise IngotError("reading an image needs Pillow; pip install pillow") from None
    try:
        with images.open(path) as image:
            return operations.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, images.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FormatError(f"cannot read {path} as an image: {reason}") from None


def read_sound(path: str, rate: int) -> Any:
    """The mean of the channels, at `rate`."""
    try:
        soundfile, soxr = map(importlib.import_module, ("soundfile", "soxr"))
    except ImportError:
        raise IngotError("reading a sound needs two packages; pip install soundfile soxr") from None
    try:
        with open(path, "rb") as file:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except (OSError, soundfile.LibsndfileError) as error:
        reason = getattr(error, "strerror", None) or getattr(error, "error_string", error)
        raise FormatError(f"cannot read {path} as a sound: {reason}") from None
    if not channels.size:
        raise FormatError(f"{path} has no samples")
    return channels.mean(1) if own_rate == rate else soxr.resample(channels.mean(1), own_rate, rate)
