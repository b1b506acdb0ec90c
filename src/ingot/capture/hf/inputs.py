"""Makes example inputs for a model of `transformers`, as its tokenizer or processor gives them."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ingot.capture.hf.loading import Loaded, reported
from ingot.capture.hf.repository import Repository

_BATCH, _TOKENS, _FRAMES = 2, 12, 100
_USUAL_SIDE = 224
_SECOND_OF_SPEECH = 16000
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
GIVE_INPUTS = "give example_inputs, or --input NAME=SHAPE:DTYPE for each"
_TEXT = ("input_ids", "attention_mask", "token_type_ids")
SEQUENCES = (*_TEXT, "input_values", "input_features")


def candidates(loaded: Loaded) -> Iterator[dict[str, Tensor]]:
    """Yields example inputs, likeliest first. A config alone leaves their shapes in doubt."""
    module, name = loaded.module, loaded.module.main_input_name
    if name == "input_ids":
        ones = torch.ones(_BATCH, min(_TOKENS, most_tokens(module) or _TOKENS), dtype=torch.int64)
        tensors = ones.cumsum(1) % module.config.vocab_size, ones, torch.zeros_like(ones)
        given = _given_by_tokenizer(loaded)
        yield {key: x for key, x in zip(_TEXT, tensors, strict=True) if key in given}
        return
    # A processor can fail in any way, as for want of a package. Its saved settings then serve.
    with contextlib.suppress(Exception):
        yield _given_by_processor(loaded.repository, name)
    settings, generator = _processor_settings(loaded), torch.Generator().manual_seed(0)
    is_image = name == "pixel_values"
    for shape in _image_shapes(module.config, settings) if is_image else _sound_shapes(module):
        inputs = {name: torch.randn(_BATCH, *shape, generator=generator)}
        if settings.get("return_attention_mask") and has_length(module):
            inputs["attention_mask"] = torch.ones(_BATCH, shape[0], dtype=torch.int64)
        yield inputs


def _given_by_tokenizer(loaded: Loaded) -> list[str]:
    """The names of the tokenizer's outputs. Without a tokenizer, the config decides."""
    repository, module = loaded.repository, loaded.module
    with reported(repository, "the tokenizer of ", f"check the network, or {GIVE_INPUTS}"):
        if repository.has_any(*_TOKENIZER_FILES):
            return list(repository.load(repository.transformers.AutoTokenizer).model_input_names)
    has_types = getattr(module.config, "type_vocab_size", 0) > 1 and not loaded.is_causal
    takes = inspect.signature(module.forward).parameters
    return [name for name in _TEXT if name in takes and (has_types or name != "token_type_ids")]


def _given_by_processor(repository: Repository, name: str) -> dict[str, Tensor]:
    noise, transformers = np.random.default_rng(0), repository.transformers
    if name == "pixel_values":
        images = noise.integers(256, size=(_BATCH, _USUAL_SIDE, _USUAL_SIDE, 3), dtype=np.uint8)
        made = repository.load(transformers.AutoImageProcessor)([*images], return_tensors="pt")
    else:
        extractor = repository.load(transformers.AutoFeatureExtractor)
        rate = extractor.sampling_rate
        sounds = noise.standard_normal((_BATCH, rate), np.float32) / 8
        made = extractor([*sounds], sampling_rate=rate, return_tensors="pt")
    return {key: x for key, x in made.items() if isinstance(x, Tensor)}


def _processor_settings(loaded: Loaded) -> dict[str, Any]:
    repository, transformers = loaded.repository, loaded.repository.transformers
    with reported(repository, "the processor of ", f"check the network, or {GIVE_INPUTS}"):
        if not repository.has_any(*_PROCESSOR_FILES):
            return {}
        if loaded.module.main_input_name == "pixel_values":
            read = transformers.ImageProcessingMixin.get_image_processor_dict
        else:
            read = transformers.FeatureExtractionMixin.get_feature_extractor_dict
        return dict(read(repository.place, revision=repository.revision)[0])


def as_function(module: Any, names: Collection[str]) -> Callable[..., Any]:
    """Wraps a module in a function of exactly these inputs, so that they have a fixed order."""
    takes = inspect.signature(module.forward).parameters
    settings = {"return_dict": True} | ({"use_cache": False} if "use_cache" in takes else {})
    takes_any = any(x.kind is x.VAR_KEYWORD for x in takes.values())
    # A tokenizer may give an input for which its model has no parameter.
    passed = [name for name in names if takes_any or name in takes]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD

    def forward(**given: Any) -> Any:
        return module(**(settings | {name: given[name] for name in passed}))

    forward.__signature__ = inspect.Signature([inspect.Parameter(x, kind) for x in names])  # type: ignore[attr-defined]
    return forward


def most_tokens(module: Any) -> int | None:
    most = getattr(module.config, "max_position_embeddings", None)
    if module.main_input_name != "input_ids" or not isinstance(most, int) or most < 1:
        return None
    for name, table in module.named_modules():
        # As in RoBERTa, positions then start just past the padding index.
        if "position" in name and isinstance(table, nn.Embedding) and table.padding_idx is not None:
            return min(most, table.num_embeddings - table.padding_idx - 1)
    return most


def has_length(module: Any) -> bool:
    """Whether the length may vary. A spectrogram model needs all of its frames or patches."""
    return module.main_input_name in SEQUENCES and not hasattr(module.config, "num_mel_bins")


def _image_shapes(config: Any, settings: Mapping[str, Any]) -> Iterator[tuple[int, ...]]:
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    frames = (config.num_frames,) if hasattr(config, "num_frames") else ()
    for size in filter(None, (crop, settings.get("size"), getattr(config, "image_size", None))):
        if isinstance(size, Mapping):
            side = size.get("shortest_edge", _USUAL_SIDE)
            size = size.get("height", side), size.get("width", side)
        sides = (size, size) if isinstance(size, int) else tuple(size)
        yield *frames, getattr(config, "num_channels", 3), *sides
    yield *frames, getattr(config, "num_channels", 3), _USUAL_SIDE, _USUAL_SIDE


def _sound_shapes(module: Any) -> Iterator[tuple[int, ...]]:
    config = module.config
    if module.main_input_name not in ("input_values", "input_features"):
        return
    if bins := getattr(config, "num_mel_bins", None):
        if positions := getattr(config, "max_source_positions", None):
            yield bins, 2 * positions
        yield getattr(config, "max_length", None) or _FRAMES, bins
    for setting in ("feature_projection_input_dim", "input_feat_per_channel"):
        if hasattr(config, setting):
            yield _FRAMES, getattr(config, setting)
    yield (_SECOND_OF_SPEECH,)
