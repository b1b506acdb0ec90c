"""Handles a text model that replaces its own layers when it is called, as BigBird does."""

import bisect
from typing import Any

import torch
from torch import Tensor

from ingot.capture.hf.inputs import as_function
from ingot.capture.hf.loading import Loaded


def settle(loaded: Loaded, examples: Any, max_tokens: int) -> int | None:
    """Calls such a model on the examples, so that it rebuilds itself before it is traced.

    Returns the longest text for which a fresh model ends up with the same layers; None if the model
    does not rebuild itself, or does so alike for all longer texts.
    """

    def call_on(module: Any, length: int) -> Any:
        texts = {name: x[:1, torch.arange(length) % x.shape[1]] for name, x in examples.items()}
        with torch.no_grad():
            as_function(module, texts)(**texts)
        return module

    def layers_after(length: int) -> list[type]:
        return _layers(call_on(loaded.scratch_copy(), length))

    if not all(isinstance(x, Tensor) and x.ndim == 2 and x.numel() for x in examples.values()):
        return None
    given = next(iter(examples.values())).shape[1]
    try:
        if given > max_tokens or (rebuilt := layers_after(given)) == _layers(loaded.module):
            return None
        beyond = bisect.bisect_left(
            range(max_tokens + 1), True, lo=given, key=lambda x: layers_after(x) != rebuilt
        )
        call_on(loaded.module, given)
    except (IndexError, ValueError, RuntimeError):  # The trace fails too, and explains why.
        return None
    return beyond - 1 if beyond <= max_tokens else None


def _layers(module: Any) -> list[type]:
    return [type(x) for x in module.modules()]
