"""Drives the entry points of the task `transcribe`."""

import numbers
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import numpy as np

from ingot.errors import InputError
from ingot.runtime.tasks import Entries
from ingot.runtime.texts import joined_texts


class TimedText(TypedDict):
    """Its times are in seconds."""

    start: float
    end: float
    text: str


class Transcription:
    """A model's state holds one recording at a time."""

    def __init__(self, entries: Entries, reset: Callable[[], None]) -> None:
        self._entries, self._reset, self._lock = entries, reset, threading.Lock()

    @property
    def sample_rate(self) -> int:
        return int(self._entries["defaults"]()["sample_rate"])

    def __call__(
        self,
        samples: Any,
        language: str | None = None,
        timestamps: bool = False,
        *,
        num_beams: int | None = None,
    ) -> str | list[TimedText]:
        if not isinstance(language, str | None):
            raise InputError(f"language is {language!r}; give a code such as 'en', or None")
        if not isinstance(timestamps, bool | np.bool_):
            raise InputError(f"timestamps is {timestamps!r}; give True or False")
        if not isinstance(num_beams, numbers.Integral | None):
            raise InputError(f"num_beams is {num_beams!r}; give a whole number")
        samples, name = self._checked(samples), joined_texts((language or "").strip().lower())[0]
        with self._lock:
            beams = self._entries["defaults"]()["num_beams"] if num_beams is None else num_beams
            try:
                self._entries["start"](samples, name, np.array(timestamps), np.array(int(beams)))
                segments = list(self._segments(samples))
            except BaseException:  # Ctrl-C too. The state is only a cache, so nothing is lost.
                self._reset()
                raise
        return segments if timestamps else "".join(x["text"] for x in segments)

    def _segments(self, samples: Any) -> Iterator[TimedText]:
        window = {"is_over": False, "segments": 0}
        while not window["is_over"]:
            window = self._entries["step"](samples)
            for number in range(int(window["segments"])):
                found = self._entries["segment"](np.array(number))
                text = np.asarray(found["text"]).tobytes().decode()
                yield {"start": float(found["start"]), "end": float(found["end"]), "text": text}

    def _checked(self, given: Any) -> Any:
        samples = np.asarray(given)
        if samples.dtype.kind != "f" or samples.ndim != 1 or not samples.size:
            kind = f"{samples.dtype}{list(samples.shape)}"
            raise InputError(
                f"expected one channel of float samples from -1 to 1 at {self.sample_rate} Hz, "
                f"not {'a str' if isinstance(given, str) else kind}"
            )
        return np.ascontiguousarray(samples, np.float32)
