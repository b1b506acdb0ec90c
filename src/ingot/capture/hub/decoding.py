"""Gives a causal language model a cache of keys and values that is state."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

USUAL_CAPACITY = 2048
"""Tokens. Each session holds the whole cache, and some models allow a hundred times as many."""


class _Cache(nn.Module):
    def __init__(self, layers: list[Any], capacity: int) -> None:
        super().__init__()
        for number, layer in enumerate(layers):
            for name, seen in (("keys", layer.keys), ("values", layer.values)):
                _, heads, _, width = seen.shape
                self.register_buffer(f"{name}{number}", seen.new_zeros(1, heads, capacity, width))
        self.cached = nn.Buffer(torch.zeros((), dtype=torch.int64))


class _Writer:
    """What a model's layers ask of a cache."""

    def __init__(self, cache: _Cache, positions: Tensor) -> None:
        self._cache, self._positions = cache, positions

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._positions[0]

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return (
            getattr(self._cache, f"keys{layer}").index_copy_(2, self._positions, keys),
            getattr(self._cache, f"values{layer}").index_copy_(2, self._positions, values),
        )


def stepper(module: Any, capacity: int) -> Callable[[Tensor], dict[str, Tensor]] | None:
    """A function that appends tokens to the text and gives the logits for the next one.

    None unless the model has plain attention throughout, and gives its usual logits this way.
    """
    tokens = torch.arange(1, min(capacity, 6) + 1)[None] % module.config.vocab_size
    try:
        with torch.no_grad():
            usual = module(input_ids=tokens, use_cache=True)
            layers = usual[_cache_name(module)].layers
            if not all(_keeps_everything(layer, capacity) for layer in layers):
                return None
            step = _step(module, _Cache(layers, capacity), capacity)
            found = [step(part)["logits"] for part in (tokens[:, :-1], tokens[:, -1:])]
    except Exception:  # It asks more of a cache or a mask than these offer.
        return None
    expected = usual.logits[:, -2:]
    if not (torch.cat(found, 1) - expected).abs().max() <= 1e-4 * expected.abs().max():
        return None
    return _step(module, _Cache(layers, capacity), capacity)


def _cache_name(module: Any) -> str:
    """It depends on the version of transformers."""
    takes = inspect.signature(module.forward).parameters
    return "cache" if "cache" in takes else "past_key_values"


def _keeps_everything(layer: Any, capacity: int) -> bool:
    kinds = importlib.import_module("transformers.cache_utils")
    if type(layer) is kinds.DynamicSlidingWindowLayer:
        return bool(layer.sliding_window >= capacity)
    return type(layer) is kinds.DynamicLayer


def _step(module: Any, cache: _Cache, capacity: int) -> Callable[[Tensor], dict[str, Tensor]]:
    takes = inspect.signature(module.forward).parameters
    cache_name = _cache_name(module)
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
    # Only PyTorch's attention takes a mask of truth values. Others add theirs to the scores.
    adds_mask = getattr(module.config, "_attn_implementation", None) != "sdpa"

    def step(input_ids: Tensor) -> dict[str, Tensor]:
        positions = cache.cached + torch.arange(input_ids.shape[1])
        mask = (torch.arange(capacity) <= positions[:, None])[None, None]
        logits = module(
            input_ids=input_ids,
            attention_mask=torch.where(mask, 0, torch.finfo().min) if adds_mask else mask,
            position_ids=positions[None],
            use_cache=True,
            return_dict=True,
            **{cache_name: _Writer(cache, positions)},
            **last_only,
        ).logits
        cache.cached.add_(input_ids.shape[1])
        return {"logits": logits[:, -1:]}

    return step
