"""The settings of a generation, with the names and defaults of a `generation_config`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ingot.capture.hf.loading import Loaded
from ingot.runtime.generation import NEVER
from ingot.tasks.program import unfit

UNSET = -1
_USUAL_NEW_TOKENS = 20
_FIXED = ("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")
"""These are compiled in."""
_NEUTRAL = {
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
}
_HARMLESS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "bad_words_ids"),
    *("use_cache", "cache_implementation", "transformers_version", "renormalize_logits"),
)


class Settings(NamedTuple):
    """Each is a float64 without axes. The values here are those of `transformers`."""

    max_new_tokens: Any = UNSET
    max_length: Any = UNSET
    min_new_tokens: Any = UNSET
    min_length: Any = 0
    do_sample: Any = 0
    temperature: Any = 1
    top_k: Any = 50
    top_p: Any = 1
    min_p: Any = 0
    repetition_penalty: Any = 1
    no_repeat_ngram_size: Any = 0
    num_beams: Any = 1
    length_penalty: Any = 1
    early_stopping: Any = 0

    def longest(self, prompts: Tensor) -> Tensor:
        """The length at which each sequence ends."""
        whole = torch.where(self.max_length == UNSET, prompts + _USUAL_NEW_TOKENS, self.max_length)
        return torch.where(self.max_new_tokens == UNSET, whole, prompts + self.max_new_tokens)

    def shortest(self, prompts: Tensor) -> Tensor:
        is_unset = self.min_new_tokens == UNSET
        return torch.where(is_unset, self.min_length, prompts + self.min_new_tokens)

    def check(self, slots: int) -> None:
        counts = torch.stack([self.top_k, self.no_repeat_ngram_size, self.min_length])
        if not ((counts >= 0) & (counts == counts.floor())).all():
            raise ValueError("top_k, no_repeat_ngram_size and min_length are whole numbers from 0")
        limits = torch.stack([self.max_new_tokens, self.max_length])
        if not (((limits >= 1) | (limits == UNSET)).all() & (self.min_new_tokens >= UNSET)):
            raise ValueError(
                "max_new_tokens and max_length are 1 or more, and min_new_tokens 0 or more"
            )
        if not ((self.temperature > 0) | (self.do_sample == 0)):
            raise ValueError(
                "temperature must be above 0; for the likeliest text, set do_sample off"
            )
        shares = torch.stack([self.top_p, self.min_p])
        if not ((shares >= 0) & (shares <= 1)).all():
            raise ValueError("top_p and min_p are from 0 to 1")
        if not ((self.repetition_penalty > 0) & self.length_penalty.isfinite()):
            raise ValueError("repetition_penalty must be above 0, and length_penalty finite")
        if not (self.num_beams == torch.arange(1, slots + 1)).any():
            raise ValueError(f"num_beams is from 1 to {slots}")
        if (self.num_beams > 1) & (self.do_sample != 0):
            raise ValueError("beams cannot be sampled; set do_sample off, or num_beams to 1")


def defaults_of(loaded: Loaded) -> Settings:
    config = loaded.module.generation_config
    given = {name: x for name, x in config.to_diff_dict().items() if x is not None}
    for name, value in given.items():
        is_known = name in (*Settings._fields, *_FIXED, *_HARMLESS)
        is_inert = name.startswith(("_", "output_", "return_")) or not hasattr(type(config)(), name)
        if value and value != _NEUTRAL.get(name) and not is_known and not is_inert:
            raise unfit(loaded, f"has {name} in its generation_config")
    if any(len(words) > 1 for words in config.bad_words_ids or ()):
        raise unfit(loaded, "has bad_words_ids of several tokens in its generation_config")
    values = Settings._field_defaults | given
    numbers = (NEVER if values[x] == "never" else float(values[x]) for x in Settings._fields)
    return Settings(*(torch.tensor(x, dtype=torch.float64) for x in numbers))


def as_ids(given: Any) -> Tensor:
    """Takes None, one id or a list of them."""
    return torch.tensor([] if given is None else given, dtype=torch.int64).reshape(-1)
