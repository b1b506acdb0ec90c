"""Beam search for one prompt, as `transformers` does it. Each beam is a row."""

import math

import torch
from torch import Tensor, nn

from ingot.runtime.generation import NEVER
from ingot.tasks.generation.settings import Settings


class Beams(nn.Module):
    def __init__(self, slots: int, width: int) -> None:
        super().__init__()
        self.slots = slots
        self.running = nn.Buffer(torch.zeros(slots))
        self.finished = nn.Buffer(torch.zeros(slots))  # The best scores, in order.
        self.best = nn.Buffer(torch.zeros(width, dtype=torch.int64))
        self.best_length = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def start(self) -> None:
        """All rows hold the prompt, so only one of them may count."""
        self.running.copy_(torch.where(torch.arange(self.slots) == 0, 0, -math.inf))
        self.finished.fill_(-math.inf)

    def advance(
        self,
        scores: Tensor,
        tokens: Tensor,
        length: Tensor,
        prompt: Tensor,
        stops: Tensor,
        settings: Settings,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives each beam's parent row and next token, and whether the search is over."""
        vocabulary, slots = scores.shape[1], torch.arange(self.slots)
        totals = scores[slots.clamp(max=scores.shape[0] - 1)] + self.running[:, None]
        is_beam, longest = slots < settings.num_beams, settings.longest(prompt)
        is_last, penalty = length + 1 >= longest, settings.length_penalty

        best, places = totals.flatten().topk(self.slots)
        ends = (stops[places % vocabulary] | is_last) & is_beam
        ended = torch.where(ends, best / ((length + 1 - prompt) ** penalty).float(), -math.inf)
        winner, is_best = places[ended.argmax(0, keepdim=True)], ended.max() > self.finished[0]
        is_next = torch.arange(tokens.shape[1]) == length
        sequence = torch.where(is_next, winner % vocabulary, tokens[winner // vocabulary][0])
        self.best.copy_(torch.where(is_best, sequence, self.best))
        self.best_length.copy_(torch.where(is_best, length + 1, self.best_length))
        self.finished.copy_(torch.cat([self.finished, ended]).topk(self.slots).values)

        best, places = totals.masked_fill(stops, -math.inf).flatten().topk(self.slots)
        self.running.copy_(torch.where(is_beam, best, -math.inf))
        worst = torch.where(is_beam, self.finished, math.inf).min()
        hopes_for_longest = (settings.early_stopping == NEVER) & (penalty > 0)
        hope = best[0] / (torch.where(hopes_for_longest, longest, length + 1) - prompt) ** penalty
        is_enough = (settings.early_stopping == 1) & (worst > -math.inf)
        return (
            places // vocabulary,
            places % vocabulary,
            is_last | is_enough | (hope.float() <= worst),
        )
