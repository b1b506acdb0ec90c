"""Gives a causal language model a fixed-size KV cache, which becomes state."""

import bisect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ingot.capture.hf.cache import (
    CacheView,
    KeysAndValues,
    adds_mask,
    cache_name,
    cached_layers,
    last_logits_only,
)
from ingot.capture.hf.loading import Loaded
from ingot.errors import IngotError, UnsupportedError
from ingot.lower.diagnostics import first_line

Step: TypeAlias = Callable[[Tensor], dict[str, Tensor]]

PROBE_TOKENS = 6
USUAL_CAPACITY = 2048
"""In tokens. Each session holds the whole cache, and some models allow a hundred times more."""


class _Cache(KeysAndValues):
    def __init__(self, layers: list[Any], capacity: int) -> None:
        super().__init__(layers, 1, capacity)
        self.cached = nn.Buffer(torch.zeros((), dtype=torch.int64))


def make_step(loaded: Loaded, wanted: int) -> tuple[Step, int]:
    """Returns a function that appends tokens and gives the next logits, and its capacity.

    The capacity may be less than `wanted`. The model must use plain attention throughout, and
    reproduce its usual logits with the cache.
    """
    module = loaded.module
    tokens = torch.arange(1, min(wanted, PROBE_TOKENS) + 1)[None] % module.config.vocab_size
    try:
        with torch.no_grad():
            usual = loaded.scratch_copy()(input_ids=tokens, use_cache=True)
            layers = cached_layers(module, usual)
            for layer in layers:
                _require_whole_cache(layer, wanted)
            capacity = longest_with_stable_keys(loaded, tokens, wanted)
            step = _step(loaded.scratch_copy(), _Cache(layers, capacity), capacity)
            found = [step(part)["logits"] for part in (tokens[:, :-1], tokens[:, -1:])]
    except IngotError:
        raise
    except Exception as error:  # A model may reject the cache with any exception.
        raise UnsupportedError(
            f"it needs more of a cache than keys and values ({first_line(error)})"
        ) from None
    if not is_close(torch.cat(found, 1), usual.logits[:, -2:]):
        raise UnsupportedError("a cache of keys and values does not give its usual logits")
    return _step(module, _Cache(layers, capacity), capacity), capacity


def longest_with_stable_keys(loaded: Loaded, tokens: Tensor, wanted: int) -> int:
    """The longest text for which earlier tokens' keys do not depend on the text's length.

    With LongRoPE they do. A short text whose last token has a far position shows that cheaply.
    """
    count = tokens.shape[1]

    def early_keys(length: int) -> Tensor:
        positions = torch.tensor([[*range(count - 1), length - 1]])
        given = {"position_ids": positions, "attention_mask": torch.ones_like(tokens)}
        result = loaded.scratch_copy()(input_ids=tokens, use_cache=True, **given)
        return torch.cat(
            [x.keys[:, :, :-1].flatten() for x in cached_layers(loaded.module, result)]
        )

    usual = early_keys(count)

    def differs(length: int) -> bool:
        return not is_close(early_keys(length), usual)

    if not differs(wanted):
        return wanted
    return bisect.bisect_left(range(wanted), True, lo=count, key=differs) - 1


def is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= 1e-4 * expected.abs().max())


def _require_whole_cache(layer: Any, capacity: int) -> None:
    if (getattr(layer, "sliding_window", None) or capacity) < capacity:
        raise UnsupportedError(
            f"its sliding window of {layer.sliding_window} tokens is shorter than the cache of "
            f"{capacity}; shorten that with --dynamic input_ids:1=1..{layer.sliding_window}"
        )


def _step(module: Any, cache: _Cache, capacity: int) -> Step:
    last_only, is_added = last_logits_only(module), adds_mask(module)

    def step(input_ids: Tensor) -> dict[str, Tensor]:
        positions = cache.cached + torch.arange(input_ids.shape[1])
        mask = (torch.arange(capacity) <= positions[:, None])[None, None]
        logits = module(
            input_ids=input_ids,
            attention_mask=torch.where(mask, 0, torch.finfo().min) if is_added else mask,
            position_ids=positions[None],
            use_cache=True,
            return_dict=True,
            **{cache_name(module): CacheView(cache, positions[None], capacity)},
            **last_only,
        ).logits
        cache.cached.add_(input_ids.shape[1])
        return {"logits": logits[:, -1:]}

    return step
