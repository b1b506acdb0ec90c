"""The entry points of the task `generate`. The caller starts, and then steps until it is over."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from ingot.capture.hf.loading import Loaded, has_decoder
from ingot.errors import InputError
from ingot.options import CallSequence
from ingot.tasks.generation.chat import ChatTemplate, work_out
from ingot.tasks.generation.decoders import CHUNK, Decoder, PromptTokens, decoder_for
from ingot.tasks.generation.scores import ScoreRules
from ingot.tasks.generation.search import Search
from ingot.tasks.generation.settings import Settings, as_ids, defaults_of
from ingot.tasks.program import TaskEntry, TaskProgram, require_weights, unfit
from ingot.tasks.sizes import size_from
from ingot.tasks.texts import compiled, tokenizer_of
from ingot.tasks.tokenizer.public import Tokenizer

_USUAL_SLOTS = 4
_CALIBRATED_TOKENS = 32


class Generator(nn.Module):
    def __init__(
        self, decoder: Decoder, tokenizer: Tokenizer, chat: ChatTemplate | None, defaults: Settings
    ) -> None:
        super().__init__()
        config = decoder.model.generation_config
        self.search = Search(decoder, ScoreRules(decoder.model))
        self.tokenizer, self.chat, self.slots = tokenizer, chat, decoder.slots
        self.usual = nn.Buffer(torch.stack(defaults))
        self.usual_stops = nn.Buffer(as_ids(config.eos_token_id))

    def defaults(self) -> dict[str, Any]:
        """The last arguments of `start`, and how many sequences or beams can run at once."""
        settings = Settings(*self.usual.unbind())._asdict()
        return {"eos_token_id": self.usual_stops, **settings, "rows": torch.tensor(self.slots)}

    def start(self, text: Tensor, lengths: Tensor, stops: Tensor, settings: Settings) -> None:
        self._begin(*self.tokenizer.encode_joined(text, lengths), stops, settings)

    def start_chat(
        self, text: Tensor, lengths: Tensor, roles: Tensor, stops: Tensor, settings: Settings
    ) -> None:
        assert self.chat is not None
        prompt, plain = self.chat(text, lengths, roles)
        whole = torch.full((1,), prompt.shape[0])
        ids, counts = self.tokenizer.encode_joined(prompt, whole, template=False, plain=plain)
        self._begin(ids, counts, stops, settings)

    def _begin(self, ids: Tensor, counts: Tensor, stops: Tensor, settings: Settings) -> None:
        settings.check(self.slots)
        decoder = self.search.decoder
        limit, slots = decoder.context, torch.arange(self.slots)
        if (counts > limit).any():
            raise ValueError(
                f"a prompt has more than {limit} tokens, which is all there is room for"
            )
        if (counts == 0).any():
            raise ValueError("a prompt has no tokens")
        if (settings.num_beams > 1) & (len(counts) > 1):
            raise ValueError("a search with beams takes one prompt at a time")
        rows, sources = (settings.num_beams * len(counts)).long(), slots.clamp(max=len(counts) - 1)
        tokens, lengths = decoder.start(
            PromptTokens(ids, counts, self.tokenizer.pad_id), sources, rows
        )
        self.search.begin(tokens, lengths, rows, stops, settings)

    def step(self) -> dict[str, Tensor]:
        self.search.step()
        return {"is_over": ~self.search.is_running.any()}

    def text(self, row: Tensor) -> dict[str, Tensor]:
        """A sequence's new text so far, in whole characters."""
        (tokens, count), is_running = self.search.result(row), self.search.is_running[row[None]][0]
        new = tokens.narrow(0, 0, size_from(count, 0, self.search.width))
        decode = self.tokenizer.decode
        return {"text": decode(new, partial=True) if is_running else decode(new)}


def _flat(start: Callable[..., None], *names: str) -> Callable[..., None]:
    """Gives each setting an input of its own, so that C and JavaScript see it by its name."""

    def flat(*arguments: Tensor) -> None:
        start(*arguments[: len(names)], Settings(*arguments[len(names) :]))

    kind = inspect.Parameter.POSITIONAL_ONLY
    parameters = [inspect.Parameter(name, kind) for name in (*names, *Settings._fields)]
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return flat


def generate(loaded: Loaded) -> TaskProgram:
    model = loaded.module
    is_textual = model.main_input_name == "input_ids" and model.can_generate()
    if not is_textual or not (loaded.is_causal or has_decoder(model)):
        raise unfit(loaded, "is no causal or encoder-decoder model of text")
    require_weights(loaded, model)
    defaults, original = defaults_of(loaded), tokenizer_of(loaded)
    decoder = decoder_for(loaded, max(_USUAL_SLOTS, int(defaults.num_beams)))
    # One more token is kept, which shows that a prompt is too long.
    tokenizer = compiled(loaded, original, decoder.context + 1, decodes=True)
    has_chat = original.chat_template and not has_decoder(model)
    chat = work_out(original, loaded.repository.source) if has_chat else None
    generator = Generator(decoder, tokenizer, chat, defaults).eval()

    texts, stops = Tokenizer.join(["Say hello.", "Hello there!"]), torch.tensor([0, 1])
    one, fixed = torch.ones((), dtype=torch.float64), (None,) * len(defaults)
    example = defaults._replace(num_beams=one, max_new_tokens=4 * one)
    size, few = {0: Dim("bytes", min=0)}, {0: Dim("stops", min=0)}
    prompts, messages = {0: Dim("prompts", min=1, max=decoder.slots)}, {0: Dim("messages", min=1)}
    entries = {
        "defaults": TaskEntry(generator.defaults),
        "start": TaskEntry(
            _flat(generator.start, "text", "lengths", "eos_token_id"),
            (*texts, stops, *example),
            (size, prompts, few, *fixed),
        ),
        "step": TaskEntry(generator.step),
        "text": TaskEntry(generator.text, (torch.tensor(0),)),
    }
    if chat:
        entries["start_chat"] = TaskEntry(
            _flat(generator.start_chat, "text", "lengths", "roles", "eos_token_id"),
            (*Tokenizer.join(["Hi.", "Hello!", "Bye."]), torch.tensor([1, 2, 1]), stops, *example),
            (size, messages, messages, few, *fixed),
        )

    def calls_for(text: Any) -> CallSequence:
        """A causal model only reads the text. Another must write, to use its decoder."""
        if not isinstance(text, str):
            raise InputError(f"a sample for 'generate' is a text, not a {type(text).__name__}")
        new = _CALIBRATED_TOKENS if has_decoder(model) else 1
        settings = example._replace(max_new_tokens=new * one, min_new_tokens=0 * one)
        start = {"start": (*Tokenizer.join([text]), as_ids(None), *settings)}
        steps = new if has_decoder(model) else math.ceil(len(original(text).input_ids) / CHUNK)
        return CallSequence([start, *[{"step": ()}] * steps])

    return TaskProgram("generate", entries, calls_for=calls_for, writer=loaded)
