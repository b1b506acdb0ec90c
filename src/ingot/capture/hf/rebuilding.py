"""Handles a text model that replaces its own layers when it is called, as BigBird does."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ingot.capture.hf.loading import Loaded


def settle(
    loaded: Loaded, call: Callable[[Any, Mapping[str, Tensor]], object], examples: Any, most: int
) -> int | None:
    """Calls such a model on the examples, so that it rebuilds itself before it is traced.

    Returns the longest text for which a fresh model ends up with the same layers, or None if the
    model does not rebuild itself.
    """

    def call_on(module: Any, length: int) -> Any:
        texts = {name: x[:1, torch.arange(length) % x.shape[1]] for name, x in examples.items()}
        with torch.no_grad():
            call(module, texts)
        return module

    def layers_after(length: int) -> list[type]:
        return _layers(call_on(loaded.scratch_copy(), length))

    if not all(isinstance(x, Tensor) and x.ndim == 2 and x.numel() for x in examples.values()):
        return None
    given = next(iter(examples.values())).shape[1]
    if given > most or (rebuilt := layers_after(given)) == _layers(loaded.module):
        return None
    lengths = range(most + 1)
    beyond = bisect.bisect_left(lengths, True, lo=given, key=lambda x: layers_after(x) != rebuilt)
    call_on(loaded.module, given)
    return beyond - 1


def _layers(module: Any) -> list[type]:
    return [type(x) for x in module.modules()]
