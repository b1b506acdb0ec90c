"""Drives the entry points of the task `generate`."""

import numbers
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ingot.errors import InputError, did_you_mean
from ingot.runtime.texts import joined_texts

ROLES = ("system", "user", "assistant")
"""In the order of their numbers."""
NEVER = 2
"""`early_stopping="never"`, beside 0 and 1."""
_STOPS = "eos_token_id"


class Generation:
    """A model's state holds one generation at a time. A stream ends if another has begun."""

    def __init__(
        self, entries: Mapping[str, Callable[..., Any]], reset: Callable[[], None]
    ) -> None:
        self._entries, self._reset = entries, reset
        self._lock, self._latest = threading.RLock(), object()

    def __call__(self, prompts: Any, **given: Any) -> Any:
        with self._lock:
            settings, rows = self._settings(given)
            if _is_one_prompt(prompts):
                return self._texts(prompts, 1, settings)[0]
            if not isinstance(prompts, Sequence):
                raise InputError(
                    f"expected a str, messages or a list, not a {type(prompts).__name__}"
                )
            are_texts = all(isinstance(x, str | bytes) for x in prompts)
            if not are_texts or settings["num_beams"] > 1:
                return [self(prompt, **given) for prompt in prompts]
            batches = (prompts[at : at + rows] for at in range(0, len(prompts), rows))
            return [text for x in batches for text in self._texts(x, len(x), settings)]

    def stream(self, prompt: Any, **given: Any) -> Iterator[str]:
        if not _is_one_prompt(prompt):
            raise InputError("stream takes one str, or one list of messages")
        with self._lock:
            self._start(prompt, self._settings(given)[0])
            return self._pieces(self._latest)

    def _pieces(self, own: object) -> Iterator[str]:
        sent, is_over = 0, False
        while not is_over:
            with self._lock:
                if self._latest is not own:
                    raise InputError("the model has begun another text; stream from a copy of it")
                is_over, text = self._run("step")["is_over"], self._text(0)
            if len(text) > sent:
                yield text[sent:]
            sent = len(text)

    def _texts(self, prompts: Any, count: int, settings: Mapping[str, Any]) -> list[str]:
        self._start(prompts, settings)
        while not self._run("step")["is_over"]:
            pass
        return list(map(self._text, range(count)))

    def _start(self, prompts: Any, settings: Mapping[str, Any]) -> None:
        self._latest = object()
        if not _are_messages(prompts):
            self._run("start", *joined_texts(prompts), *settings.values())
            return
        if "start_chat" not in self._entries:
            raise InputError("the model has no chat template; give it a str")
        for at, message in enumerate(prompts):
            is_plain = isinstance(message, Mapping) and message.keys() == {"role", "content"}
            if not is_plain or message["role"] not in ROLES:
                raise InputError(
                    f"message {at} needs just a content and a role: {', '.join(ROLES)}"
                )
        roles = np.array([ROLES.index(x["role"]) for x in prompts], np.int64)
        texts = joined_texts([x["content"] for x in prompts])
        self._run("start_chat", *texts, roles, *settings.values())

    def _text(self, row: int) -> str:
        return np.asarray(self._run("text", np.array(row, np.int64))["text"]).tobytes().decode()

    def _run(self, entry: str, *arguments: Any) -> Any:
        try:
            return self._entries[entry](*arguments)
        except BaseException:  # Ctrl-C too. The state is only a cache, so nothing is lost.
            self._reset()
            raise

    def _settings(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """The last arguments of `start`, and the most sequences at once."""
        settings = {name: np.asarray(x) for name, x in self._run("defaults").items()}
        rows = int(settings.pop("rows"))
        for name, value in given.items():
            if name not in settings:
                hint, known = did_you_mean(name, list(settings)), ", ".join(settings)
                raise InputError(f"unknown setting '{name}'{hint}; there are {known}")
            if value is not None:
                settings[name] = _converted(name, value)
        return settings, rows


def _converted(name: str, value: Any) -> Any:
    if name == _STOPS:
        ids = np.asarray(value).reshape(-1)
        if ids.size and ids.dtype.kind not in "iu":
            raise InputError(f"{name} is {value!r}; give a token's id, or a list of them")
        return ids.astype(np.int64)
    value = NEVER if name == "early_stopping" and value == "never" else value
    if not isinstance(value, numbers.Real | np.bool_):
        raise InputError(f"{name} is {value!r}; give a number")
    return np.array(value, np.float64)


def _are_messages(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(x, Mapping) for x in given)


def _is_one_prompt(given: Any) -> bool:
    return isinstance(given, str | bytes) or _are_messages(given)
