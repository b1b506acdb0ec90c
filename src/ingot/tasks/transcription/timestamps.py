"""Whisper's tokens for times: which may come next, and how they cut a window into segments."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ingot.tasks.generation.scores import ScoreRules
from ingot.tasks.generation.settings import Settings


class TimestampRules(ScoreRules):
    """Times come in pairs around text, and never go back, unless the prompt turns them off."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config = model.generation_config
        self.off, self.end = config.no_timestamps_token_id, config.eos_token_id
        latest = getattr(config, "max_initial_timestamp_index", None)
        self.latest_start = self.vocabulary if latest is None else self.off + 1 + latest

    def forward(
        self,
        scores: Tensor,
        tokens: Tensor,
        lengths: Tensor,
        prompts: Tensor,
        stops: Tensor,
        settings: Settings,
    ) -> Tensor:
        scores = super().forward(scores, tokens, lengths, prompts, stops, settings)
        places, ids = torch.arange(tokens.shape[1]), torch.arange(self.vocabulary)
        # The prompt has no times, and the times of a sequence only rise.
        times = torch.where((tokens > self.off) & (places < lengths), tokens, 0)
        last, before = (times.gather(1, (lengths - back).clamp(min=0)) > 0 for back in (1, 2))
        opens = last & (before | (lengths == prompts + 1))
        closes, is_time = last & ~opens, ids > self.off
        earliest = times.amax(1, keepdim=True) + ~closes
        is_banned = (
            (ids == self.off)
            | (is_time & (opens | (ids < earliest)))
            | (closes & (ids < self.end))
            | ((lengths == prompts) & (~is_time | (ids > self.latest_start)))
        )
        timed = scores.masked_fill(is_banned, -math.inf)
        words, moments = timed[:, : self.off + 1], timed[:, self.off + 1 :]
        is_due = moments.logsumexp(1, keepdim=True) > words.amax(1, keepdim=True)
        timed = timed.masked_fill(is_due & ~is_time, -math.inf)
        return torch.where(tokens.gather(1, prompts - 1) == self.off, scores, timed)


class Segments(NamedTuple):
    """Times count the steps of the time tokens, from the start of the window."""

    total: Tensor
    owners: Tensor
    """The segment of each token of text, and -1 for other tokens."""
    starts: Tensor
    ends: Tensor
    is_cut: Tensor
    """Whether speech goes on past the last segment, so that the next window starts there."""


def segments_of(times: Tensor, count: Tensor, whole: Tensor) -> Segments:
    """`times` are `count` tokens less that of time 0, and padding. The window ends at `whole`."""
    places = torch.arange(len(times))
    is_there = places < count
    is_time = (times >= 0) & is_there
    follows_time = is_time.roll(1) & (places > 0)
    numbers = (is_time & follows_time).cumsum(0)
    pairs = numbers[-1]
    is_closed = (is_time & ~follows_time & (places == count - 1)).any()
    members = (numbers == places[:, None]) & is_there
    firsts, lasts = members.int().argmax(1), (members * places).amax(1)
    latest = times[(is_time * places).amax(0, keepdim=True)] * is_time.any()
    return Segments(
        total=torch.where(pairs > 0, pairs + is_closed, 1),
        owners=torch.where(is_there & ~is_time, numbers, -1),
        starts=times[firsts].clamp(min=0) * (pairs > 0),
        ends=torch.where(pairs > 0, times[lasts], torch.where(latest > 0, latest, whole)),
        is_cut=(pairs > 0) & ~is_closed,
    )
