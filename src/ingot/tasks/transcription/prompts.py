"""The tokens that Whisper starts from, as its own `generate` chooses them."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

UNKNOWN = -1
"""In place of a language's token, until the model has named it."""
_NAME_BYTES = 24


class _PromptSeenError(Exception):
    """Ends `generate` at its first token."""


def _prompt(model: Any, language: str | None) -> list[int]:
    def look(ids: Tensor, _: Tensor) -> Tensor:
        raise _PromptSeenError(ids[0].tolist())

    states = torch.zeros(1, model.config.max_source_positions, model.config.d_model)
    outputs = importlib.import_module("transformers.modeling_outputs").BaseModelOutput(states)
    logging = importlib.import_module("transformers.utils.logging")
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Its advice is for those who call `generate` themselves.
    try:
        model.generate(
            encoder_outputs=outputs,
            language=language,
            return_timestamps=True,
            logits_processor=[look],
        )
    except _PromptSeenError as seen:
        return list(seen.args[0])
    finally:
        logging.set_verbosity(verbosity)
    raise AssertionError("generate took no step")


def _padded(name: Tensor) -> Tensor:
    return functional.pad(name, (0, _NAME_BYTES))[torch.arange(_NAME_BYTES)]


class Prompts(nn.Module):
    """A multilingual model has its language in the second token."""

    def __init__(self, model: Any, width: int) -> None:
        super().__init__()
        config = model.generation_config
        tokens = {x.strip("<|>"): at for x, at in getattr(config, "lang_to_id", {}).items()}
        self.is_multilingual = bool(tokens) and getattr(config, "is_multilingual", True)
        usual = _prompt(model, None)
        chosen = _prompt(model, f"<|{next(iter(tokens))}|>") if self.is_multilingual else usual
        self.lengths = nn.Buffer(torch.tensor([len(usual), len(chosen)]))
        rows = [x + [config.no_timestamps_token_id] * (width - len(x)) for x in (usual, chosen)]
        self.tokens = nn.Buffer(torch.tensor(rows))

        forced = dict(getattr(config, "forced_decoder_ids", None) or ()).get(1)
        is_fixed = getattr(config, "language", None) or (forced and forced in usual[1:2])
        tokens = tokens if self.is_multilingual else {"en": 0}
        self.candidates = nn.Buffer(torch.tensor(sorted(tokens.values())))
        whisper = importlib.import_module("transformers.models.whisper.tokenization_whisper")
        tokens |= {
            x: tokens[code] for x, code in whisper.TO_LANGUAGE_CODE.items() if code in tokens
        }
        tokens[""] = usual[1] if is_fixed and self.is_multilingual else UNKNOWN
        names = (torch.tensor([*x.encode()], dtype=torch.uint8) for x in tokens)
        self.names = nn.Buffer(torch.stack(list(map(_padded, names))))
        self.languages = nn.Buffer(torch.tensor(list(tokens.values())))

    def language(self, name: Tensor) -> Tensor:
        """The token for a code or an English name. An empty one leaves it to the model."""
        is_named = (self.names == _padded(name)).all(1)
        if not is_named.any():
            raise ValueError("the model knows no such language; give a code such as en, or none")
        return (self.languages * is_named).sum()

    def likeliest(self, logits: Tensor) -> Tensor:
        return self.candidates[logits[self.candidates].argmax(0, keepdim=True)][0]

    def forward(self, is_chosen: Tensor, has_times: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and their count. The one after the usual prompt turns the times off."""
        row = is_chosen.long()[None]
        return self.tokens[row], self.lengths[row] + ~has_times
