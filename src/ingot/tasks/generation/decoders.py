"""Runs a model of `transformers` on several sequences, with their keys and values in buffers."""

import abc
import importlib
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ingot.capture.hf import decoding, inputs
from ingot.capture.hf.cache import (
    CacheView,
    KeysAndValues,
    adds_mask,
    cache_name,
    cached_layers,
    last_logits_only,
)
from ingot.capture.hf.decoding import PROBE_TOKENS
from ingot.capture.hf.loading import Loaded, has_decoder
from ingot.errors import IngotError
from ingot.lower.diagnostics import first_line
from ingot.tasks.program import unfit
from ingot.tasks.sizes import size_from
from ingot.tasks.tokenizer.public import padded

_USUAL_SOURCE = 512
"""In tokens, for an encoder or its decoder if the model has no limit of its own."""
CHUNK = 256
"""A step reads up to this many tokens of a prompt, which bounds its memory and its time."""


class PromptTokens(NamedTuple):
    """The tokens of all the prompts, end to end."""

    ids: Tensor
    counts: Tensor
    pad_id: int

    @property
    def starts(self) -> Tensor:
        return self.counts.cumsum(0) - self.counts


class Decoder(nn.Module, abc.ABC):
    """Each of `slots` rows holds a sequence, whose position p is in cell p of the cache."""

    def __init__(self, model: Any, layers: list[Any], slots: int, capacity: int) -> None:
        super().__init__()
        self.model, self.slots, self.capacity = model, slots, capacity
        self.context = capacity  # The most tokens of a prompt.
        self.cache, self.cache_name = KeysAndValues(layers, slots, capacity), cache_name(model)
        self.adds_mask = adds_mask(model)

    @abc.abstractmethod
    def forward(self, ids: Tensor, positions: Tensor, used: int) -> Tensor:
        """Takes [rows, count], all before cell `used`, and gives the logits after each row."""

    @abc.abstractmethod
    def start(self, prompts: PromptTokens, sources: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The first tokens of each slot, whose prompt is among `sources`, and their count."""

    @abc.abstractmethod
    def still_cached(self, unchanged: Tensor) -> Tensor:
        """How many keys of each row hold after `start`, if its first tokens are `unchanged`."""

    @abc.abstractmethod
    def next_read(self, cached: Tensor, ends: Tensor, rows: Tensor) -> tuple[Tensor, int]:
        """Up to where the next call reads each row, and how many tokens it takes of each."""

    def _mask(self, is_visible: Tensor) -> Tensor:
        mask = torch.where(is_visible, 0, torch.finfo().min) if self.adds_mask else is_visible
        return mask[:, None]


class CausalDecoder(Decoder):
    def __init__(self, model: Any, layers: list[Any], slots: int, capacity: int) -> None:
        super().__init__(model, layers, slots, capacity)
        self.windows = [getattr(layer, "sliding_window", None) for layer in layers]
        kinds = getattr(model.config, "layer_types", None) or [""] * len(layers)
        self.kinds = dict(zip(kinds, self.windows, strict=False))
        self.last_only = last_logits_only(model)

    def forward(self, ids: Tensor, positions: Tensor, used: int) -> Tensor:
        ages = positions[..., None] - torch.arange(used)
        masks = {
            kind: self._mask((ages >= 0) & (ages < (window or self.capacity)))
            for kind, window in self.kinds.items()
        }
        logits: Tensor = self.model(
            input_ids=ids,
            attention_mask=masks if len(masks) > 1 else next(iter(masks.values())),
            position_ids=positions,
            use_cache=True,
            return_dict=True,
            **{self.cache_name: CacheView(self.cache, positions, used)},
            **self.last_only,
        ).logits
        return logits[:, -1]

    def start(self, prompts: PromptTokens, sources: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        starts, lengths = prompts.starts[sources], prompts.counts[sources]
        return padded(prompts.ids, starts, lengths, self.capacity + 1, 0).input_ids, lengths

    def still_cached(self, unchanged: Tensor) -> Tensor:
        return unchanged

    def next_read(self, cached: Tensor, ends: Tensor, rows: Tensor) -> tuple[Tensor, int]:
        ends = ends.minimum(cached + CHUNK)
        return ends, size_from((ends - cached)[rows].max().clamp(min=1), 1, CHUNK)


class SourceDecoder(Decoder):
    """The decoder of a model that has an encoder too. All rows are at the same position."""

    def __init__(self, model: Any, usual: Any, slots: int, capacity: int, longest: int) -> None:
        cache = usual[cache_name(model)]
        super().__init__(model, cache.self_attention_cache.layers, slots, capacity)
        self.source = KeysAndValues(cache.cross_attention_cache.layers, slots, longest)
        self.source_lengths = nn.Buffer(torch.zeros(slots, dtype=torch.int64))
        self.context, self.width = longest, usual.encoder_last_hidden_state.shape[-1]
        self.outputs = importlib.import_module("transformers.modeling_outputs").BaseModelOutput
        both = importlib.import_module("transformers.cache_utils").EncoderDecoderCache
        no_special_layers = dict.fromkeys(("is_sliding", "is_linear", "is_dummy"), ())
        self.both: Any = type(both.__name__, (both,), no_special_layers)
        config = model.generation_config
        firsts = (config.decoder_start_token_id, config.bos_token_id, 0)
        self.first_token = next(x for x in firsts if x is not None)

    def start(self, prompts: PromptTokens, sources: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        longest = size_from(prompts.counts.max(), 1, self.context)
        batch = padded(prompts.ids, prompts.starts, prompts.counts, longest, prompts.pad_id)
        self.read(*batch, sources[torch.arange(size_from(rows, 1, self.slots))])
        tokens = torch.full((self.slots, self.capacity + 1), self.first_token)
        return tokens, torch.ones_like(sources)

    def still_cached(self, unchanged: Tensor) -> Tensor:
        """None, since they depend on the source."""
        return torch.zeros_like(unchanged)

    def next_read(self, cached: Tensor, ends: Tensor, rows: Tensor) -> tuple[Tensor, int]:
        return ends.minimum(cached + 1)[rows].max().expand(self.slots), 1

    def read(self, source: Tensor, mask: Tensor, sources: Tensor) -> None:
        """Runs the encoder. Each row of the decoder then attends to its row among `sources`."""
        is_visible = self._mask(mask[:, None] > 0)
        states = self.model.get_encoder()(source, attention_mask=is_visible)[0]
        # No method gives just the keys and values. The rest of this call is dead code.
        recorded, first = _Recorder(), torch.zeros(states.shape[0], 1, dtype=torch.int64)
        own_mask = self._mask(first[..., None] == 0)
        self._decode(
            first, own_mask, states, is_visible, self._joined(_Recorder(), recorded, False)
        )
        cells = torch.arange(states.shape[1]).expand(sources.shape[0], -1)
        for layer, (keys, values) in recorded.layers.items():
            CacheView(self.source, cells, 1).update(keys[sources], values[sources], layer)
        self.source_lengths[torch.arange(sources.shape[0])] = mask.sum(1)[sources]

    def forward(self, ids: Tensor, positions: Tensor, used: int) -> Tensor:
        rows = ids.shape[0]
        lengths = self.source_lengths[torch.arange(rows)].clamp(min=1)
        longest = size_from(lengths.max(), 1, self.context)
        layers = (self.source.part(at, rows, longest) for at in range(self.source.layers))
        source = SimpleNamespace(layers=[SimpleNamespace(keys=x, values=y) for x, y in layers])
        return self._decode(
            ids,
            self._mask(positions[..., None] >= torch.arange(used)),
            torch.zeros(rows, longest, self.width),
            self._mask(torch.arange(longest) < lengths[:, None, None]),
            self._joined(CacheView(self.cache, positions, used), source, True),
        )

    def _joined(self, own: Any, source: Any, has_source: bool) -> Any:
        """The layers test for this class, whose constructor would test for others."""
        both = self.both.__new__(self.both)
        both.self_attention_cache, both.cross_attention_cache = own, source
        both.is_updated = dict.fromkeys(range(self.source.layers), has_source)
        return both

    def _decode(
        self, ids: Tensor, mask: Tensor, states: Tensor, seen: Tensor, cache: Any
    ) -> Tensor:
        logits: Tensor = self.model(
            decoder_input_ids=ids,
            decoder_attention_mask=mask,
            encoder_outputs=self.outputs(states),
            attention_mask=seen,
            use_cache=True,
            return_dict=True,
            **{self.cache_name: cache},
        ).logits
        return logits[:, -1]


class _Recorder:
    """An empty cache, which keeps what it is given."""

    def __init__(self) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return 1

    def get_seq_length(self, *_: Any) -> int:
        return 0

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        return self.layers.setdefault(layer, (keys, values))


@torch.no_grad()
def decoder_for(loaded: Loaded, slots: int, features: Tensor | None = None) -> Any:
    """It is refused unless it reproduces the model's own logits, on rows of different lengths.

    An encoder that takes no text needs an example of its `features`, whose size is then fixed.
    """
    try:
        make = _with_source if has_decoder(loaded.module) else _causal
        decoder, found, expected = (
            make(loaded, slots) if features is None else _with_features(loaded, slots, features)
        )
    except IngotError as error:
        raise unfit(loaded, f"cannot generate, since {error}") from None
    except Exception as error:  # A model may reject the cache with any exception.
        reason = f"needs more of a cache than keys and values ({first_line(error)})"
        raise unfit(loaded, reason) from None
    if not decoding.is_close(found, expected):
        raise unfit(loaded, "does not give its usual logits with a cache of keys and values")
    for buffer in set(decoder.buffers()) - set(loaded.module.buffers()):
        buffer.zero_()
    return decoder


def _probe(model: Any, count: int) -> Tensor:
    return torch.arange(3, 3 + 2 * count).view(2, -1) % int(model.config.vocab_size)


def _causal(loaded: Loaded, slots: int) -> tuple[Decoder, Tensor, Tensor]:
    model, short = loaded.module, _probe(loaded.module, PROBE_TOKENS)[:1]
    layers = cached_layers(model, model(input_ids=short, use_cache=True))
    wanted = min(inputs.most_tokens(model) or decoding.USUAL_CAPACITY, decoding.USUAL_CAPACITY)
    capacity = decoding.longest_with_stable_keys(loaded, short, wanted)
    decoder = CausalDecoder(model, layers, slots, capacity)
    count = max([PROBE_TOKENS, *(x + 2 for x in decoder.windows if x and x + 2 <= capacity)])
    tokens, ends = _probe(model, count), torch.tensor([[count], [count - 2]])
    for positions in ((ends - count + torch.arange(-1, count - 1)).clamp(min=0), ends - 1):
        found = decoder(tokens.gather(1, positions), positions, count)
    usual = model(input_ids=tokens).logits
    return decoder, found, torch.stack([usual[0, -1], usual[1, -3]])


def _with_source(loaded: Loaded, slots: int) -> tuple[Decoder, Tensor, Tensor]:
    model, tokens = loaded.module, _probe(loaded.module, PROBE_TOKENS)
    mask = (torch.arange(PROBE_TOKENS) < torch.tensor([[PROBE_TOKENS], [3]])).long()
    usual = model(input_ids=tokens, attention_mask=mask, decoder_input_ids=tokens, use_cache=True)
    longest = min(inputs.most_tokens(model) or _USUAL_SOURCE, decoding.USUAL_CAPACITY)
    decoder = SourceDecoder(model, usual, slots, min(longest, _USUAL_SOURCE), longest)
    decoder.read(tokens, mask, torch.arange(2))
    return decoder, _stepped(decoder, tokens), usual.logits[:, -1]


def _with_features(loaded: Loaded, slots: int, features: Tensor) -> tuple[Decoder, Tensor, Tensor]:
    model, tokens = loaded.module, _probe(loaded.module, PROBE_TOKENS)[:1]
    usual = model(features, decoder_input_ids=tokens, use_cache=True)
    length = usual.encoder_last_hidden_state.shape[1]
    decoder = SourceDecoder(model, usual, slots, model.config.max_target_positions, length)
    decoder.read(features, torch.ones(1, length, dtype=torch.int64), torch.arange(1))
    return decoder, _stepped(decoder, tokens), usual.logits[:, -1]


def _stepped(decoder: Decoder, tokens: Tensor) -> Tensor:
    for at, column in enumerate(tokens.T[..., None]):
        logits: Tensor = decoder(column, torch.full_like(column, at), at + 1)
    return logits
