"""The entry points of the task `transcribe`. The caller starts, and steps through the windows."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from ingot.capture.hf.loading import Loaded, reported
from ingot.tasks.generation.decoders import SourceDecoder, decoder_for
from ingot.tasks.generation.search import Search, zero_state
from ingot.tasks.generation.settings import UNSET, Settings, as_ids, defaults_of
from ingot.tasks.program import TaskEntry, TaskProgram, require_weights, unfit
from ingot.tasks.sizes import size_from
from ingot.tasks.texts import tokenizer_of
from ingot.tasks.tokenizer.public import Tokenizer
from ingot.tasks.transcription.features import LogMel
from ingot.tasks.transcription.prompts import UNKNOWN, Prompts
from ingot.tasks.transcription.timestamps import TimestampRules, segments_of

_USUAL_SLOTS = 5
_RARE = ("do_sample", "repetition_penalty", "no_repeat_ngram_size")
_FALLBACKS = (
    *("logprob_threshold", "compression_ratio_threshold", "no_speech_threshold"),
    *("condition_on_prev_tokens", "do_sample"),
)


class Transcriber(nn.Module):
    """The next window begins at the frame `seek`. The last one had `total` segments."""

    def __init__(
        self, decoder: SourceDecoder, tokenizer: Tokenizer, extractor: Any, usual: Settings
    ) -> None:
        super().__init__()
        config = decoder.model.generation_config
        unused = [x for x in _RARE if getattr(usual, x) == Settings._field_defaults[x]]
        self.search = Search(decoder, TimestampRules(decoder.model), unused)
        self.features, self.prompts = LogMel(extractor), Prompts(decoder.model, self.search.width)
        self.read = decoder.read
        self.context, self.tokenizer, self.rate = (
            decoder.context,
            tokenizer,
            extractor.sampling_rate,
        )
        self.zero_time, self.end = config.no_timestamps_token_id + 1, config.eos_token_id
        self.stride = self.features.window // decoder.context  # Frames in a step of time.
        self.usual = nn.Buffer(torch.stack(usual))
        self.always_times = bool(getattr(config, "return_timestamps", False))
        self.seek, self.language, self.rows, self.total = (zero_state() for _ in range(4))
        self.tokens, self.owners = (zero_state(self.search.width) for _ in range(2))
        self.times = zero_state((2, self.search.width))
        self.is_chosen, self.has_times = (zero_state((), torch.bool) for _ in range(2))
        self.loudest = zero_state((), torch.float32)

    def defaults(self) -> dict[str, Tensor]:
        beams = Settings(*self.usual.unbind()).num_beams.long()
        return {"sample_rate": torch.tensor(self.rate), "num_beams": beams}

    def start(
        self, samples: Tensor, language: Tensor, timestamps: Tensor, num_beams: Tensor
    ) -> None:
        """Without times, a recording that is longer than a window could not be followed."""
        if not samples.isfinite().all():
            raise ValueError("a sample is not finite")
        if (num_beams < 1) | (num_beams > self.search.slots):
            raise ValueError(f"num_beams is from 1 to {self.search.slots}")
        self.language.copy_(self.prompts.language(language))
        self.is_chosen.copy_(language.any())
        is_long = self.features.frames(samples) > self.features.window
        self.has_times.copy_(timestamps | is_long | self.always_times)
        self.rows.copy_(num_beams)
        self.seek.zero_()
        self.loudest.copy_(self.features.loudest(samples))

    def step(self, samples: Tensor) -> dict[str, Tensor]:
        """Transcribes the next window of the samples that `start` got."""
        frames = self.features.frames(samples)
        if (self.rows == 0) | (self.seek >= frames):
            raise ValueError("there is nothing left to transcribe; call start")
        self._listen(samples)
        self._decode()
        self._cut((frames - self.seek).clamp(max=self.features.window))
        return {"segments": self.total, "is_over": self.seek >= frames}

    def _listen(self, samples: Tensor) -> None:
        search, usual = self.search, Settings(*self.usual.unbind())
        tokens, length = self.prompts(self.is_chosen, self.has_times)
        longest = torch.where(usual.max_length == UNSET, torch.inf, usual.max_length + length[0])
        settings = usual._replace(
            num_beams=self.rows.double(), max_length=longest.clamp(max=search.decoder.capacity)
        )
        search.begin(tokens, length.expand(search.slots), self.rows, as_ids(self.end), settings)
        self.read(
            self.features(samples, self.seek, self.loudest),
            torch.ones(1, self.context, dtype=torch.int64),
            torch.zeros(size_from(self.rows, 1, search.slots), dtype=torch.int64),
        )

    def _decode(self) -> None:
        """The first step reads just the first token, after which the model names the language."""
        while self.search.is_running.any():
            self.search.step()
            if self.prompts.is_multilingual:
                guess = self.prompts.likeliest(self.search.logits[0])
                self.language.copy_(torch.where(self.language == UNKNOWN, guess, self.language))
                self.search.tokens[:, 1] = self.language

    def _cut(self, span: Tensor) -> None:
        """Finds the segments of a window of `span` frames, and moves past them."""
        tokens, count = self.search.result(torch.tensor(0))
        count = ((tokens != self.end) & (torch.arange(len(tokens)) < count)).sum()
        found = segments_of(tokens - self.zero_time, count, span // self.stride)
        self.tokens.copy_(tokens)
        self.owners.copy_(found.owners)
        self.total.copy_(found.total)
        self.times.copy_(self.seek + torch.stack([found.starts, found.ends]) * self.stride)
        heard = found.ends[found.total[None] - 1][0].clamp(min=1) * self.stride
        self.seek.add_(torch.where(found.is_cut, heard, span))

    def segment(self, number: Tensor) -> dict[str, Tensor]:
        """One of the last window's segments, with its times in seconds."""
        if (number < 0) | (number >= self.total):
            raise ValueError("the last window has no such segment")
        start, end = (self.times[:, number[None]][:, 0] * self.features.hop).double() / self.rate
        text = self.tokenizer.decode(torch.where(self.owners == number, self.tokens, self.end))
        return {"start": start, "end": end, "text": text}


def transcribe(loaded: Loaded) -> TaskProgram:
    model, repository = loaded.module, loaded.repository
    if type(model).__name__ != "WhisperForConditionalGeneration":
        raise unfit(loaded, "is not of Whisper's kind, which the task 'transcribe' needs")
    require_weights(loaded, model)
    if not hasattr(model.generation_config, "no_timestamps_token_id"):
        raise unfit(loaded, "has no no_timestamps_token_id in its generation_config")
    for name in _FALLBACKS:
        if getattr(model.generation_config, name, None) not in (None, False):
            raise unfit(loaded, f"has {name} in its generation_config")
    with reported(repository, "the feature extractor of "):
        extractor = repository.load(repository.transformers.AutoFeatureExtractor)
    samples, usual = torch.arange(extractor.sampling_rate).square().sin() / 8, defaults_of(loaded)
    features = _checked_features(loaded, extractor, samples)
    decoder = decoder_for(loaded, max(_USUAL_SLOTS, int(usual.num_beams)), features)
    transcriber = Transcriber(decoder, Tokenizer(tokenizer_of(loaded)), extractor, usual).eval()

    length, language = {0: Dim("samples", min=1)}, Tokenizer.join(["en"])[0]
    entries = {
        "defaults": TaskEntry(transcriber.defaults),
        "start": TaskEntry(
            transcriber.start,
            (samples, language, torch.tensor(True), torch.tensor(1)),
            (length, {0: Dim("bytes", min=0)}, None, None),
        ),
        "step": TaskEntry(transcriber.step, (samples,), (length,)),
        "segment": TaskEntry(transcriber.segment, (torch.tensor(0),)),
    }
    return TaskProgram("transcribe", entries, writer=loaded)


def _checked_features(loaded: Loaded, extractor: Any, samples: Tensor) -> Tensor:
    rate, made = extractor.sampling_rate, LogMel(extractor)
    given = extractor(samples.numpy(), sampling_rate=rate, return_tensors="pt")
    expected: Tensor = given["input_features"]
    found = made(samples, torch.tensor(0), made.loudest(samples))
    if extractor.dither or not torch.allclose(found, expected, atol=1e-4):
        raise unfit(loaded, "has a feature extractor that does more than Whisper's")
    return expected
