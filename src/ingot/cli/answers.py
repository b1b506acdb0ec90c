"""`ingot run` for the model of a task: it calls the model, and prints the answers."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ingot.cli.media import read_image, read_sound, read_texts
from ingot.errors import InputError
from ingot.ir.dtypes import Array
from ingot.runtime import Model
from ingot.runtime.model import task_of

_SPEECH_SETTINGS = ("language", "timestamps", "num_beams")


def answers(model: Model, inputs: Sequence[str]) -> dict[str, Array]:
    """Gives them by name, as they go into a file."""
    match task_of(model):
        case "embed":
            return {"embeddings": model(read_texts(inputs))}
        case "classify_text":
            return {"probabilities": model(read_texts(inputs))}
        case "classify_image":
            return {"probabilities": np.stack([model(read_image(path)) for path in inputs])}
    if len(inputs) > 1:
        raise InputError("a detector takes one image at a time")
    return dict(model(read_image(inputs[0])))


def print_generated(
    model: Model, inputs: Sequence[str], settings: Sequence[str], is_chat: bool
) -> None:
    """Prints the new text for each input as it comes."""
    given = _settings(settings)
    for text in read_texts(inputs):
        for piece in model.stream(
            [{"role": "user", "content": text}] if is_chat else text, **given
        ):
            print(piece, end="", flush=True)
        print()


def print_transcribed(model: Model, inputs: Sequence[str], settings: Sequence[str]) -> None:
    given = _settings(settings)
    if unknown := given.keys() - set(_SPEECH_SETTINGS):
        raise InputError(
            f"unknown setting '{min(unknown)}'; there are {', '.join(_SPEECH_SETTINGS)}"
        )
    for path in inputs:
        found = model(read_sound(path, model.sample_rate), **given)
        if isinstance(found, str):
            print(found)
        else:
            sys.stdout.writelines(f"{x['start']:.2f}\t{x['end']:.2f}\t{x['text']}\n" for x in found)


def _settings(settings: Sequence[str]) -> dict[str, Any]:
    """Each is NAME=VALUE, with a value in JSON or else a word."""
    return {name.strip(): _value(text) for name, _, text in (x.partition("=") for x in settings)}


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text.strip()


def as_lines(model: Model, found: Mapping[str, Array]) -> Iterator[str]:
    """In the form in which the build's `example.c` prints them."""
    for row in found.get("embeddings", ()):
        yield " ".join(f"{x:.9g}" for x in row)
    names = dict(enumerate(getattr(model, "labels", ())))
    for row in found.get("probabilities", ()):
        yield f"{row.max():.4f}\t{names[row.argmax()]}"
    for at, (left, top, right, bottom) in enumerate(found.get("boxes", ())):
        box, label = f"{left:.1f} {top:.1f} {right:.1f} {bottom:.1f}", found["labels"][at]
        yield f"{found['scores'][at]:.4f}\t{box}\t{names.get(label, label)}"
