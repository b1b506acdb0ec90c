"""Extends sequences of tokens, a step at a time: greedily, by sampling or with beams."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ingot.tasks.generation.beams import Beams
from ingot.tasks.generation.decoders import Decoder
from ingot.tasks.generation.scores import ScoreRules, sample
from ingot.tasks.generation.settings import Settings
from ingot.tasks.sizes import size_from


def zero_state(shape: Any = (), dtype: torch.dtype = torch.int64) -> Any:
    """State that starts as zeros takes no room in the file."""
    return nn.Buffer(torch.zeros(shape, dtype=dtype))


class Search(nn.Module):
    """Each row that `is_used` is a sequence, of which `cached` tokens have their keys."""

    def __init__(self, decoder: Decoder, rules: ScoreRules, unused: Sequence[str] = ()) -> None:
        """The `unused` settings keep their usual values, so that their code is left out."""
        super().__init__()
        self.unused = {name: Settings._field_defaults[name] for name in unused}
        slots, vocabulary = decoder.slots, rules.vocabulary
        self.decoder, self.rules = decoder, rules
        self.slots, self.width = slots, decoder.capacity + 1
        self.beams = Beams(slots, self.width)
        self.renormalizes = bool(decoder.model.generation_config.renormalize_logits)
        self.settings = zero_state(len(Settings._fields), torch.float64)
        self.stops = zero_state(vocabulary, torch.bool)
        self.tokens = zero_state((slots, self.width))
        self.is_used, self.is_running = (zero_state(slots, torch.bool) for _ in range(2))
        self.lengths, self.prompts, self.cached = (zero_state(slots) for _ in range(3))
        self.logits = zero_state((slots, vocabulary), torch.float32)

    def begin(
        self, tokens: Tensor, lengths: Tensor, rows: Tensor, stops: Tensor, settings: Settings
    ) -> None:
        """Takes a prompt for each slot, of which the first `rows` count."""
        if (settings.longest(lengths) <= lengths).any():
            raise ValueError("a prompt is as long as max_length; give max_new_tokens")
        is_used = torch.arange(self.slots) < rows
        # The keys of a conversation so far may still be there. The last token gives the logits.
        shared = ((tokens != self.tokens).cumsum(1) == 0).sum(1).minimum(self.cached)
        self.cached.copy_(self.decoder.still_cached(shared.minimum(lengths - 1) * is_used))
        self.tokens.copy_(torch.where(is_used[:, None], tokens, self.tokens))
        self.lengths.copy_(lengths)
        self.prompts.copy_(lengths)
        self.is_used.copy_(is_used)
        self.is_running.copy_(is_used)
        self.settings.copy_(torch.stack(settings))
        self.stops.copy_((torch.arange(self.rules.vocabulary)[:, None] == stops).any(1))
        self.beams.start()

    def step(self) -> None:
        """Adds a token to each sequence once the prompts are read, and runs the model on the rest.

        The model comes last, since a trace starts again at the first branch of each function.
        """
        slots, capacity = torch.arange(self.slots), self.decoder.capacity
        rows = torch.arange(size_from(self.is_used.sum().clamp(min=1), 1, self.slots))
        parents = slots
        if self.is_running.any() & (self.cached >= self.lengths.clamp(max=capacity))[rows].all():
            parents = self._extend(rows, Settings(*self.settings.unbind())._replace(**self.unused))
        if ((self.lengths > capacity) & self.is_running).any():
            raise ValueError(
                f"the text has grown past {capacity} tokens, which is all there is room for"
            )
        moved = (parents != slots).nonzero()[:, 0]
        self.decoder.cache.move(parents[moved], moved, size_from(self.cached.max(), 0, capacity))
        self._read(rows)  # Even after the last token, since calibration cannot see into a branch.

    def _read(self, rows: Tensor) -> None:
        """A row with fewer tokens to read than the others reads some earlier ones again."""
        capacity = self.decoder.capacity
        ends, count = self.decoder.next_read(self.cached, self.lengths.clamp(1, capacity), rows)
        positions = (ends[rows, None] - count + torch.arange(count)).clamp(min=0)
        used = size_from(ends[rows].max(), 1, capacity)
        self.logits[rows] = self.decoder(self.tokens[rows[:, None], positions], positions, used)
        self.cached.copy_(ends * self.is_used)

    def _extend(self, rows: Tensor, settings: Settings) -> Tensor:
        """Returns the row that each sequence goes on from."""
        slots, scores = torch.arange(self.slots), self.logits[rows]
        has_beams = settings.num_beams > 1
        lengths, prompts = self.lengths[rows, None], self.prompts[rows, None]
        scores = scores.log_softmax(1) if has_beams else scores
        scores = self.rules(scores, self.tokens[rows], lengths, prompts, self.stops, settings)
        if has_beams:
            scores = scores.log_softmax(1) if self.renormalizes else scores
            parents, chosen, is_over = self.beams.advance(
                scores, self.tokens, self.lengths[0], self.prompts[0], self.stops, settings
            )
            parents, ends = torch.where(self.is_used, parents, slots), is_over.expand(self.slots)
        else:
            chosen = sample(scores, settings) if settings.do_sample != 0 else scores.argmax(1)
            parents, chosen = slots, chosen[slots * self.is_used]
            ends = self.stops[chosen] | (self.lengths + 1 >= settings.longest(self.prompts))
        is_next = (torch.arange(self.width) == self.lengths[:, None]) & self.is_running[:, None]
        self.tokens.copy_(torch.where(is_next, chosen[:, None], self.tokens[parents]))
        self.lengths.add_(self.is_running)
        self.is_running.logical_and_(~ends)
        return parents

    def result(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """A sequence's new tokens, padded, and their count. Beams have none until the end."""
        row, has_beams = row[None], Settings(*self.settings.unbind()).num_beams > 1
        prompt, is_done = self.prompts[row][0], ~self.is_running[row][0]
        tokens = torch.where(has_beams, self.beams.best, self.tokens[row][0])
        length = torch.where(has_beams, self.beams.best_length * is_done, self.lengths[row][0])
        places = (prompt + torch.arange(self.width)).clamp(max=self.width - 1)
        return tokens[places], (length - prompt).clamp(min=0)
