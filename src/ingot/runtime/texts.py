"""Texts as a model takes and gives them: the UTF-8 of them all, and the length of each."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ingot.errors import InputError
from ingot.ir.dtypes import Array

ONE_TEXT = (str, bytes, bytearray)


def joined_texts(texts: Any) -> tuple[Array, Array]:
    """Takes one text or several."""
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping):
        raise InputError(f"expected a str or a list of them, not a {type(texts).__name__}")
    each = [texts] if isinstance(texts, ONE_TEXT) else texts
    encoded = [_utf8(text, at) for at, text in enumerate(each)]
    return np.frombuffer(b"".join(encoded), np.uint8), np.array([*map(len, encoded)], np.int64)


def _utf8(text: Any, position: int) -> bytes:
    if not isinstance(text, ONE_TEXT):
        raise InputError(f"text {position} is a {type(text).__name__}, expected a str")
    # A lone surrogate goes through, so that the model reports it like any other bad UTF-8.
    return text.encode(errors="surrogatepass") if isinstance(text, str) else bytes(text)


def split_texts(text: Any, lengths: Any) -> list[str]:
    parts = np.split(np.asarray(text), np.cumsum(np.asarray(lengths)))[:-1]
    return [part.tobytes().decode() for part in parts]
