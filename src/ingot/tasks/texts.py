"""Runs a model that gives one row for a text on any number of texts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from ingot.capture.hf.loading import Loaded, reported
from ingot.tasks.program import TaskEntry, unfit
from ingot.tasks.sizes import size_from
from ingot.tasks.tokenizer.public import Tokenizer, Tokens, padded

USUAL_CONTEXT = 512
"""In tokens, for a model that has no limit of its own."""
_BATCH_TOKENS, _MOST_ROWS = 512, 32
"""A batch of about this many tokens keeps a product busy, and its activations in the cache."""
_SAMPLES = ("A short text.", "A longer one, whose batch has to be padded for the others.", "Hi")


class TextBatches(nn.Module):
    """Texts of about the same length share a batch, so that little of it is padding."""

    def __init__(self, tokenizer: Tokenizer, network: nn.Module, context: int) -> None:
        """A text of more than `context` tokens is an error, unless the tokenizer cuts it."""
        super().__init__()
        self.tokenizer, self.network, self.context = tokenizer, network, context
        with torch.no_grad():
            alone = torch.cat([network(*tokenizer(*tokenizer.join([x]))) for x in _SAMPLES])
        self.width = alone.shape[1]
        self.most_rows = _MOST_ROWS if _ignores_padding(network, tokenizer, alone) else 1

    def forward(self, text: Tensor, lengths: Tensor) -> Tensor:
        ids, counts = self.tokenizer.encode_joined(text, lengths)
        if (counts > self.context).any():
            raise ValueError(f"a text has more than {self.context} tokens; cut it up")
        if (counts == 0).any():
            raise ValueError("a text has no tokens")
        starts, order = counts.cumsum(0) - counts, counts.argsort(descending=True, stable=True)
        rows, done = torch.zeros(len(counts), self.width), torch.zeros((), dtype=torch.int64)
        while done < len(counts):
            longest = counts[order[done[None]]][0]
            taken = torch.minimum(
                (_BATCH_TOKENS // longest).clamp(1, self.most_rows), len(counts) - done
            )
            chosen = order[done + torch.arange(size_from(taken, 1, self.most_rows))]
            length = size_from(longest, 1, self.context)
            batch = padded(ids, starts[chosen], counts[chosen], length, self.tokenizer.pad_id)
            rows[chosen] = self.network(*batch)
            done = done + taken
        return rows

    def entry(self) -> TaskEntry:
        sizes = {0: Dim("bytes", min=0)}, {0: Dim("texts", min=0)}
        return TaskEntry(self, Tokenizer.join(_SAMPLES), sizes)


def _ignores_padding(network: Callable[..., Tensor], tokenizer: Tokenizer, alone: Tensor) -> bool:
    batch: Tokens = tokenizer(*tokenizer.join(_SAMPLES))
    try:
        with torch.no_grad():
            together = network(*batch)
    except ValueError:  # As a causal classifier without a token for padding raises.
        return False
    return bool((together - alone).abs().max() <= 2e-5 * alone.abs().max())


def tokenizer_of(loaded: Loaded) -> Any:
    repository = loaded.repository
    with reported(repository, "the tokenizer of "):
        return repository.load(repository.transformers.AutoTokenizer)


def compiled(loaded: Loaded, original: Any, max_length: int, decodes: bool = False) -> Tokenizer:
    """The class of `original` may do more in Python than its file says, so the two are compared."""
    tokenizer = Tokenizer(original, max_length=max_length, decodes=decodes)
    for text in (
        *_SAMPLES,
        f" Ünïcode , is n't  {' and'.join(original.all_special_tokens[:4])} 漢字\n",
    ):
        expected = original(text, truncation=True, max_length=max_length)
        if any(expected.get("token_type_ids", ())):
            raise unfit(loaded, "has a tokenizer that gives a single text several token types")
        ids = tokenizer.encode(text)
        spelled = tokenizer.decode(ids).numpy().tobytes().decode() if decodes else None
        is_misspelled = decodes and spelled != original.decode(ids, skip_special_tokens=True)
        if ids.tolist() != expected["input_ids"] or is_misspelled:
            raise unfit(
                loaded, f"has a {type(original).__name__}, which does more than its file says"
            )
    return tokenizer
