"""Loads a model of `transformers` by its name or folder, and never runs code that comes with it."""

import contextlib
import importlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ingot.capture.file_kinds import HUB
from ingot.errors import FormatError, IngotError, UnsupportedError
from ingot.frontend.diagnostics import first_line

REMEDY = "load it yourself, and give Ingot the module and example inputs, as in file.py:function"
_PRETRAINING = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
"""Whoever names such a checkpoint wants the encoder beneath its head."""
_SPEECH = ("input_values", "input_features")


@dataclass(frozen=True)
class Loaded:
    module: Any
    is_causal: bool
    preprocessor: dict[str, Any]
    """The settings of its image processor or feature extractor, if it has one."""
    missing: dict[int, str]
    """The weights that the checkpoint lacks, by their addresses. They hold random numbers."""


def load(name: str) -> Loaded:
    try:
        transformers: Any = importlib.import_module("transformers")
    except ImportError:
        raise IngotError(f"{HUB}{name} needs the hf extra; pip install transformers") from None
    place = os.path.expanduser(name)
    with _reported(name), _without_bars(transformers):
        config = _config(transformers, place)
        kind, is_causal = _class_for(transformers, name, config)
        # A config may also name code from the hub as its attention.
        module, report = kind.from_pretrained(
            place,
            dtype=torch.float32,
            trust_remote_code=False,
            attn_implementation=None,
            output_loading_info=True,
        )
        is_text = module.main_input_name == "input_ids"
        preprocessor = {} if is_text else _preprocessor(transformers, place)
    missing = {
        x.data_ptr(): key for key, x in module.state_dict().items() if key in report["missing_keys"]
    }
    if any(key.startswith("pooler.") for key in missing.values()):
        module.pooler = None
    if config.is_encoder_decoder and module.main_input_name in _SPEECH:
        module = module.get_encoder()
    return Loaded(module.eval(), is_causal, preprocessor, missing)


def _config(transformers: Any, place: str) -> Any:
    if os.path.isdir(place) and not os.path.isfile(os.path.join(place, "config.json")):
        raise FormatError(f"{place} has no config.json; write the folder with save_pretrained")
    return transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)


def _class_for(transformers: Any, name: str, config: Any) -> tuple[Any, bool]:
    """The class that the weights were saved from, and whether it is a causal language model."""
    saved = next(iter(config.architectures or ()), "")
    kind = getattr(transformers, saved, None) if saved.isidentifier() else None
    if kind is None and getattr(config, "auto_map", None):
        raise _unsupported(name, "has code of its own, which Ingot does not run")
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if not is_model or saved.endswith(_PRETRAINING):
        kind = transformers.AutoModel
    if getattr(config, "quantization_config", None):
        raise _unsupported(name, "has quantized weights; take the original, with --precision int8")
    if getattr(config, "text_config", None):
        raise _unsupported(name, f"({saved or config.model_type}) takes several kinds of input")
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return kind, type(config) in causal and causal[type(config)] is kind


def _unsupported(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{HUB}{name} {reason}" + ("" if ";" in reason else f"; {REMEDY}"))


def _preprocessor(transformers: Any, place: str) -> dict[str, Any]:
    try:
        file = transformers.utils.cached_file(place, "preprocessor_config.json")
    except OSError:
        return {}
    return dict(json.loads(Path(file).read_bytes())) if file else {}


@contextlib.contextmanager
def _without_bars(transformers: Any) -> Iterator[None]:
    """They would garble Ingot's own progress line, and fill logs."""
    logging = transformers.utils.logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _reported(name: str) -> Iterator[None]:
    try:
        yield
    except IngotError:
        raise
    except Exception as error:  # The hub, the parsers and the models each have their own.
        if "trust_remote_code" in str(error):
            raise _unsupported(name, "has code of its own, which Ingot does not run") from None
        advice = (
            ""
            if os.path.isdir(os.path.expanduser(name))
            else "; it is no folder here, so check the name and the network, "
            "and for a private or gated model log in with `hf auth login`"
        )
        cause = first_line(error).rstrip(".")
        raise FormatError(f"cannot load {HUB}{name} ({cause}){advice}") from None
