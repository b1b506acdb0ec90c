"""Sentence embeddings, by the modules that a model of `sentence-transformers` lists."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ingot.capture.hf import inputs
from ingot.capture.hf.loading import Loaded, has_decoder, reported
from ingot.tasks.program import TaskProgram, require_weights, unfit
from ingot.tasks.texts import USUAL_CONTEXT, TextBatches, compiled, tokenizer_of
from ingot.tasks.tokenizer import characters
from ingot.tasks.tokenizer.public import Tokenizer
from ingot.tasks.tokenizer.steps import parts_of

_HARMLESS = ("max_seq_length", "do_lower_case", "unpad_inputs")
_USUAL_SETTINGS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1)


def _last(states: Tensor, mask: Tensor) -> Tensor:
    return _weighted_mean(states, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True)))


_POOLINGS: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: torch.where(mask > 0, states, -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, mask * mask.cumsum(1)),
    "lasttoken": _last,
}
"""Each takes [texts, tokens, width], and a mask [texts, tokens, 1] with padding on the right."""
_OLDER_NAMES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "weightedmean": "weightedmean_tokens",
}


class _Normalize(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return functional.normalize(rows, dim=1)


class _FirstColumns(nn.Module):
    def __init__(self, count: int | None) -> None:
        super().__init__()
        self.count = count

    def forward(self, rows: Tensor) -> Tensor:
        return rows[:, : self.count]


class _Embedder(nn.Module):
    def __init__(self, encoder: nn.Module, poolings: list[str], head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.poolings, self.head = encoder, poolings, head
        self.encode = inputs.as_function(encoder, ("input_ids", "attention_mask"))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encode(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask[..., None].to(states.dtype)
        rows: Tensor = self.head(torch.cat([_POOLINGS[x](states, mask) for x in self.poolings], 1))
        return rows


def embed(loaded: Loaded) -> TaskProgram:
    encoder = (
        loaded.module.get_encoder() if has_decoder(loaded.module) else loaded.module.base_model
    )
    if encoder.main_input_name != "input_ids":
        raise unfit(loaded, "takes no text, which the task 'embed' needs")
    require_weights(loaded, encoder)
    with reported(loaded.repository, "the modules of "):
        poolings, head = _modules(loaded)
        settings = _optional(loaded, "sentence_bert_config.json")
        overall = _optional(loaded, "config_sentence_transformers.json")
    if (overall.get("prompts") or {}).get(overall.get("default_prompt_name")):
        raise unfit(loaded, "has a default prompt")
    for name, value in settings.items():
        if name not in _HARMLESS and value and value != _USUAL_SETTINGS.get(name):
            raise unfit(loaded, f"has the setting {name} for sentence-transformers")
    head.append(_FirstColumns(overall.get("truncate_dim")))
    original = tokenizer_of(loaded)
    if settings.get("do_lower_case"):
        _add_lowercase(original.backend_tokenizer)
    limits = (
        settings.get("max_seq_length") or original.model_max_length,
        inputs.most_tokens(encoder),
    )
    context = min((x for x in limits if x and x < 2**31), default=USUAL_CONTEXT)
    tokenizer = compiled(loaded, original, context)
    batches = TextBatches(tokenizer, _Embedder(encoder, poolings, head), context).eval()
    return TaskProgram("embed", {"forward": batches.entry()}, Tokenizer.join)


def _add_lowercase(tokenizer: Any) -> None:
    present = parts_of(json.loads(tokenizer.to_str())["normalizer"], "normalizers")
    if not any(part["type"] == "Lowercase" for part in present):
        kinds = characters.hf_package().normalizers
        rest = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = kinds.Sequence([kinds.Lowercase(), *rest])


def _optional(loaded: Loaded, file: str) -> Any:
    return loaded.repository.json(file) if loaded.repository.has_any(file) else {}


def _modules(loaded: Loaded) -> tuple[list[str], nn.Sequential]:
    """The kinds of pooling, and what follows that."""
    listed = _optional(loaded, "modules.json")
    if not listed:
        config = loaded.module.config
        is_causal = (config.architectures or [""])[0].endswith("ForCausalLM")
        is_causal &= getattr(config, "is_causal", True)
        return ["lasttoken" if is_causal else "mean"], nn.Sequential()
    kinds = [x["type"].rpartition(".")[2] for x in listed]
    is_own = all(x["type"].startswith("sentence_transformers.") for x in listed)
    if kinds[:2] != ["Transformer", "Pooling"] or listed[0]["path"] or not is_own:
        raise unfit(loaded, f"has the modules {', '.join(x['type'] for x in listed)}")
    pooling = loaded.repository.json(f"{listed[1]['path']}/config.json")
    named = pooling.get("pooling_mode") or [
        x for x in _POOLINGS if pooling.get(f"pooling_mode_{_OLDER_NAMES.get(x, x)}")
    ]
    poolings = [named] if isinstance(named, str) else list(named)
    if not poolings or not set(poolings) <= _POOLINGS.keys():
        raise unfit(loaded, f"has the pooling {named}")
    layers = (
        _layer(loaded, kind, x["path"]) for kind, x in zip(kinds[2:], listed[2:], strict=True)
    )
    return poolings, nn.Sequential(*layers)


def _layer(loaded: Loaded, kind: str, folder: str) -> nn.Module:
    if kind in ("Normalize", "Dropout"):
        return _Normalize() if kind == "Normalize" else nn.Identity()
    if kind not in ("Dense", "LayerNorm"):
        raise unfit(loaded, f"has a module {kind}")
    settings = loaded.repository.json(f"{folder}/config.json")
    weights = {name.partition(".")[2]: x for name, x in _weights(loaded, folder).items()}
    if kind == "LayerNorm":
        norm = nn.LayerNorm(settings["dimension"])
        norm.load_state_dict(weights)
        return norm
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    linear.load_state_dict(weights)
    path = settings["activation_function"]
    known = {"in_features", "out_features", "bias", "activation_function"}
    others = [
        x for x in settings.keys() - known if settings[x] not in (False, "sentence_embedding")
    ]
    if others or not path.startswith("torch.nn."):
        raise unfit(loaded, f"has a Dense module with {others[0] if others else path}")
    return nn.Sequential(linear, getattr(nn, path.rpartition(".")[2])())


def _weights(loaded: Loaded, folder: str) -> Mapping[str, Tensor]:
    repository, file = loaded.repository, f"{folder}/model.safetensors"
    path = repository.path(file if repository.has_any(file) else f"{folder}/pytorch_model.bin")
    weights: Mapping[str, Tensor] = repository.transformers.modeling_utils.load_state_dict(
        str(path)
    )
    return weights
