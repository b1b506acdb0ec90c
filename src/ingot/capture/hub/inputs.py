"""Makes example inputs for a model of `transformers` from its config."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ingot.capture.hub.loading import Loaded

_USUAL_SIDE = 224
_SECOND_OF_SPEECH = 16000
SEQUENCES = ("input_ids", "input_values", "input_features", "attention_mask", "token_type_ids")


def candidates(loaded: Loaded) -> Iterator[dict[str, Tensor]]:
    """Configs do not say how an input is laid out, so there may be several to try."""
    module, config = loaded.module, loaded.module.config
    name, takes = module.main_input_name, inspect.signature(module.forward).parameters
    if name == "input_ids":
        ones = torch.ones(2, min(12, most_tokens(module) or 12), dtype=torch.int64)
        inputs = {name: ones.cumsum(1) % config.vocab_size, "attention_mask": ones}
        if getattr(config, "type_vocab_size", 0) > 1 and not loaded.is_causal:
            inputs["token_type_ids"] = torch.zeros_like(ones)
        yield {key: inputs[key] for key in inputs if key in takes}
        return
    generator = torch.Generator().manual_seed(0)
    for shape in _image_shapes(loaded) if name == "pixel_values" else _sound_shapes(name, config):
        inputs = {name: torch.randn(2, *shape, generator=generator)}
        if loaded.preprocessor.get("return_attention_mask") and has_length(module):
            inputs["attention_mask"] = torch.ones(2, shape[0], dtype=torch.int64)
        yield {key: inputs[key] for key in inputs if key in takes}


def most_tokens(module: Any) -> int | None:
    most = getattr(module.config, "max_position_embeddings", None)
    if module.main_input_name != "input_ids" or not isinstance(most, int) or most < 1:
        return None
    for name, table in module.named_modules():
        # Positions are then counted from just past the padding's.
        if "position" in name and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            return min(most, table.num_embeddings - table.padding_idx - 1)
    return most


def has_length(module: Any) -> bool:
    """A model of spectrograms has a position for each patch or frame, and wants them all."""
    return module.main_input_name in SEQUENCES and not hasattr(module.config, "num_mel_bins")


def _image_shapes(loaded: Loaded) -> Iterator[tuple[int, ...]]:
    config, settings = loaded.module.config, loaded.preprocessor
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    frames = (config.num_frames,) if hasattr(config, "num_frames") else ()
    for size in filter(None, (crop, settings.get("size"), getattr(config, "image_size", None))):
        if isinstance(size, Mapping):
            side = size.get("shortest_edge", _USUAL_SIDE)
            size = size.get("height", side), size.get("width", side)
        sides = (size, size) if isinstance(size, int) else tuple(size)
        yield *frames, getattr(config, "num_channels", 3), *sides
    yield *frames, getattr(config, "num_channels", 3), _USUAL_SIDE, _USUAL_SIDE


def _sound_shapes(name: str, config: Any) -> Iterator[tuple[int, ...]]:
    if name not in ("input_values", "input_features"):
        return
    if bins := getattr(config, "num_mel_bins", None):
        if positions := getattr(config, "max_source_positions", None):
            yield bins, 2 * positions
        yield getattr(config, "max_length", None) or 100, bins
    for setting in ("feature_projection_input_dim", "input_feat_per_channel"):
        if hasattr(config, setting):
            yield 100, getattr(config, setting)
    yield (_SECOND_OF_SPEECH,)
