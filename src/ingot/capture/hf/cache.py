"""Keys and values in buffers, which become state, behind the methods of a `transformers` cache."""

import importlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ingot.errors import UnsupportedError


class KeysAndValues(nn.Module):
    """For each layer, [rows, heads, capacity, width] of both. `layers` are a cache's own."""

    def __init__(self, layers: Sequence[Any], rows: int, capacity: int) -> None:
        super().__init__()
        self.layers = len(layers)
        for number, layer in enumerate(layers):
            for name, seen in (("keys", layer.keys), ("values", layer.values)):
                _, heads, _, width = seen.shape
                self.register_buffer(
                    f"{name}{number}", seen.new_zeros(rows, heads, capacity, width)
                )

    def of(self, layer: int) -> tuple[Tensor, Tensor]:
        return getattr(self, f"keys{layer}"), getattr(self, f"values{layer}")

    def part(self, layer: int, rows: int, cells: int) -> tuple[Tensor, Tensor]:
        keys, values = (x.narrow(0, 0, rows).narrow(2, 0, cells) for x in self.of(layer))
        return keys, values

    def move(self, sources: Tensor, targets: Tensor, cells: int) -> None:
        """Copies the first cells of some rows to others."""
        used = torch.arange(cells)
        for buffer in (x for layer in range(self.layers) for x in self.of(layer)):
            buffer[targets[:, None], :, used] = buffer[sources[:, None], :, used]


class CacheView:
    """What a model's layers call, as they run on the tokens at `positions`, [rows, count].

    They get the first `used` cells of those rows.
    """

    def __init__(self, cache: KeysAndValues, positions: Tensor, used: int) -> None:
        self._cache, self._positions, self._used = cache, positions, used

    def __len__(self) -> int:
        return self._cache.layers

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._positions[0, 0]

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        rows = self._positions.shape[0]
        for buffer, new in zip(self._cache.of(layer), (keys, values), strict=True):
            buffer[torch.arange(rows)[:, None], :, self._positions] = new.transpose(1, 2)
        return self._cache.part(layer, rows, self._used)


def cache_name(module: Any) -> str:
    """The name of the cache argument, which depends on the version of `transformers`."""
    takes = inspect.signature(module.forward).parameters
    return "cache" if "cache" in takes else "past_key_values"


def adds_mask(module: Any) -> bool:
    """Only SDPA takes a boolean mask. Other implementations add theirs to the scores."""
    return getattr(module.config, "_attn_implementation", None) != "sdpa"


def last_logits_only(module: Any) -> dict[str, int]:
    """The arguments that spare a causal model the logits of all but its last token, if any."""
    takes = inspect.signature(module.forward).parameters
    return {"logits_to_keep": 1} if "logits_to_keep" in takes else {}


def cached_layers(module: Any, result: Any) -> list[Any]:
    """The layers of the cache in a causal model's result."""
    if (cache := result.get(cache_name(module))) is None:
        raise UnsupportedError("it keeps no cache of keys and values")
    kinds = importlib.import_module("transformers.cache_utils")
    for layer in cache.layers:
        if type(layer) not in (kinds.DynamicLayer, kinds.DynamicSlidingWindowLayer):
            raise UnsupportedError(f"a layer keeps a {type(layer).__name__}, not keys and values")
    return list(cache.layers)
