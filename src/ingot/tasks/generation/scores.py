"""What `transformers` does to the scores of the next token, and how it draws one."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ingot.tasks.generation.settings import Settings, as_ids
from ingot.tasks.sizes import size_from


class ScoreRules(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.generation_config
        self.vocabulary = model.get_output_embeddings().weight.shape[0]
        bad = [x for x in config.bad_words_ids or () if x[0] not in as_ids(config.eos_token_id)]
        self.never = self._set(torch.cat([as_ids(bad), as_ids(config.suppress_tokens)]))
        self.not_first = self._set(as_ids(config.begin_suppress_tokens))
        self.second = self._set(as_ids(config.forced_bos_token_id))
        self.last = self._set(as_ids(config.forced_eos_token_id))

    def _set(self, ids: Tensor) -> Any:
        return nn.Buffer(torch.isin(torch.arange(self.vocabulary), ids)) if len(ids) else None

    def forward(
        self,
        scores: Tensor,
        tokens: Tensor,
        lengths: Tensor,
        prompts: Tensor,
        stops: Tensor,
        settings: Settings,
    ) -> Tensor:
        """`lengths` and `prompts` are columns, and `stops` has a flag for each token."""
        is_there = torch.arange(tokens.shape[1]) < lengths
        if settings.repetition_penalty != 1:
            penalty = settings.repetition_penalty.float()
            lowered = torch.where(scores < 0, scores * penalty, scores / penalty)
            scores = torch.where(self._among(tokens, is_there), lowered, scores)
        if settings.no_repeat_ngram_size > 0:
            repeats = _would_repeat(tokens, lengths, settings.no_repeat_ngram_size.long())
            scores = scores.masked_fill(self._among(tokens, repeats & is_there), -math.inf)
        scores = scores.masked_fill(stops & (lengths < settings.shortest(prompts)), -math.inf)
        for forced, length in ((self.second, 1), (self.last, settings.longest(prompts) - 1)):
            if forced is not None:
                scores = torch.where(lengths == length, torch.where(forced, 0, -math.inf), scores)
        if self.never is not None:
            scores = scores.masked_fill(self.never, -math.inf)
        if self.not_first is not None:
            first = prompts + (prompts == 1) * (self.second is not None)
            scores = scores.masked_fill(self.not_first & (lengths == first), -math.inf)
        return scores

    def _among(self, tokens: Tensor, is_chosen: Tensor) -> Tensor:
        """A flag for each token of the vocabulary."""
        flags = torch.zeros(tokens.shape[0], self.vocabulary + 1, dtype=torch.bool)
        return flags.scatter(1, torch.where(is_chosen, tokens, self.vocabulary), True)[:, :-1]


def _would_repeat(tokens: Tensor, lengths: Tensor, size: Tensor) -> Tensor:
    """Whether each token follows the same `size` - 1 tokens that its row now ends with."""
    places = torch.arange(tokens.shape[1])
    back = 1 + torch.arange(size_from((size - 1).clamp(0, tokens.shape[1]), 0, tokens.shape[1]))
    earlier = tokens[:, (places[:, None] - back).clamp(min=0)]
    latest = tokens.gather(1, (lengths - back).clamp(min=0))
    return (earlier == latest[:, None]).all(2) & (places >= size - 1)


def sample(scores: Tensor, settings: Settings) -> Tensor:
    vocabulary = scores.shape[1]
    count = torch.where(settings.top_k > 0, settings.top_k, vocabulary).clamp(max=vocabulary)
    best, tokens = scores.topk(size_from(count.long(), 1, vocabulary))
    odds = (best.double() / settings.temperature).softmax(1)
    before = odds.cumsum(1) - odds
    is_kept = ((before < settings.top_p) | (before == 0)) & (odds >= settings.min_p * odds[:, :1])
    totals = (odds * is_kept).cumsum(1)
    point = torch.rand(scores.shape[0], 1, dtype=torch.float64) * totals.amax(1, keepdim=True)
    return tokens.gather(1, (totals < point).sum(1, keepdim=True))[:, 0]
