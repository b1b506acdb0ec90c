"""Calls the model of a task with Python's strings and images. The model does all the work."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ingot.errors import InputError
from ingot.runtime.texts import ONE_TEXT, joined_texts

Entries: TypeAlias = Mapping[str, Callable[..., Any]]


def pixels_of(image: Any) -> Any:
    """Takes an array or a tensor as it is, and an image of Pillow's as RGB."""
    pixels = np.asarray(image.convert("RGB")) if hasattr(image, "getbands") else image
    shape = list(getattr(pixels, "shape", ()))
    if shape[2:] != [3]:
        given = f"the shape {shape}" if shape else f"a {type(image).__name__}"
        raise InputError(
            f"expected an image of uint8 [height, width, 3], or one of Pillow's, not {given}"
        )
    return pixels


def _on_texts(entries: Entries) -> Callable[..., Any]:
    def call(texts: Any) -> Any:
        rows = entries["forward"](*joined_texts(texts))
        return rows[0] if isinstance(texts, ONE_TEXT) else rows

    return call


def _on_image(entries: Entries) -> Callable[..., Any]:
    return lambda image: entries["forward"](pixels_of(image))


def _detecting(entries: Entries) -> Callable[..., Any]:
    def call(image: Any, threshold: float = 0.5) -> Any:
        if not isinstance(threshold, numbers.Real) or not 0 <= float(threshold) <= 1:
            raise InputError(f"threshold is {threshold!r}; give a score from 0 to 1")
        return entries["forward"](pixels_of(image), np.array(threshold, np.float32))

    return call


CALLERS: Mapping[str, Callable[[Entries], Callable[..., Any]]] = {
    "embed": _on_texts,
    "classify_text": _on_texts,
    "classify_image": _on_image,
    "detect": _detecting,
}
"""By the task that a convention names. Files hold these names."""
