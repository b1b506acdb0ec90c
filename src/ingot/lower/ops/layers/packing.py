"""Packs and pads sequences by masks, so that the sizes of a packed sequence come from data.

These stand in for PyTorch's functions during a trace, since its own shape rules for them are wrong
or missing. Row `starts[t] + b` of the packed data is step `t` of sequence `b`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot.lower.ops.rule_helpers import assert_all, assume, sym_max

_CHANGED = "batch_sizes must start with the batch size"


class PackedBatches:
    """Remembers the batch size of each packed sequence, which PyTorch reads from its data."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, int]] = []
        self._firsts: list[tuple[Tensor, int]] = []

    def pack(self, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        data, batch_sizes = _pack(input, lengths, batch_first)
        self._batches.append((batch_sizes, input.shape[0 if batch_first else 1]))
        return data, batch_sizes

    def pad(
        self,
        data: Tensor,
        batch_sizes: Tensor,
        batch_first: bool,
        padding_value: float,
        total_length: int,
    ) -> tuple[Tensor, Tensor]:
        batch: Any = _find(self._batches, batch_sizes)
        batch = batch_sizes[0].item() if batch is None else batch
        return _pad(data, batch_sizes, batch, batch_first, padding_value, total_length)

    def note_selection(self, result: Tensor, source: Tensor, *places: object) -> None:
        """Remembers the value of `batch_sizes[0]`, so that it need not be a size from data."""
        batch = _find(self._batches, source)
        if batch is None or not all(type(x) is int and x == 0 for x in places):
            return
        self._firsts.append((result, batch))
        # This lets `int()` take it. For a dynamic size, the tracer would add that it is not 1.
        if isinstance(batch, int):
            assume(result.item() == batch, _CHANGED)

    def as_size(self, value: Any) -> Any:
        """The batch size in place of a `batch_sizes[0]`. Anything else stays as it is."""
        if (batch := _find(self._firsts, value)) is None:
            return value
        assert_all(value == batch, _CHANGED)
        return batch


def _find(known: Sequence[tuple[Tensor, int]], tensor: object) -> int | None:
    return next((batch for each, batch in known if each is tensor), None)


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Returns the packed data, and the number of sequences at each step."""
    steps = padded.transpose(0, 1) if batch_first else padded
    most, batch = steps.shape[:2]
    assume(lengths.ndim == 1, "the lengths must have one axis")
    assume(lengths.shape[0] == batch, "there must be one length for each sequence")
    assert_all(lengths > 0, "the length of a packed sequence must be greater than 0")
    assert_all(lengths <= most, "the length of a packed sequence is more than its input has steps")
    earlier = lengths.index_select(0, (torch.arange(batch) - 1).clamp(min=0))
    assert_all(
        lengths <= earlier,
        "the lengths must be sorted in decreasing order; or pass enforce_sorted=False",
    )
    is_present = torch.arange(most)[:, None] < lengths
    counts = is_present.sum(1)
    data, batch_sizes = steps[is_present], counts[counts > 0]
    for size in (data.shape[0], batch_sizes.shape[0]):
        assume(size >= 1, "a packed sequence cannot be empty")
    assume(batch_sizes.shape[0] <= most, "a packed sequence is no longer than its input")
    return data, batch_sizes


def _pad(
    data: Tensor, batch_sizes: Tensor, batch: int, batch_first: bool, padding: float, length: int
) -> tuple[Tensor, Tensor]:
    """Returns `batch` sequences padded to `length` steps, and their lengths."""
    counts = torch.cat([batch_sizes, batch_sizes.new_zeros(length - batch_sizes.shape[0])])
    steps, sequences = torch.arange(counts.shape[0]), torch.arange(batch)
    earlier = counts.index_select(0, (steps - 1).clamp(min=0))
    assert_all((counts <= earlier) & (counts >= 0), "batch_sizes must be in decreasing order")
    assert_all(counts.max() == batch, _CHANGED)
    is_present = sequences < counts[:, None]
    rows = torch.where(is_present, (counts.cumsum(0) - counts)[:, None] + sequences, 0)
    is_padding = ~is_present[(..., *[None] * (data.ndim - 1))]
    padded = torch.where(is_padding, data.new_full((), padding), data[rows])
    return padded.transpose(0, 1) if batch_first else padded, is_present.sum(0)


def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """PyTorch's rule would assume that the longest sequence is the same one on each call."""
    assume(padding_side in ("left", "right"), "padding_side must be left or right")
    first, longest = sequences[0], sequences[0].shape[0]
    for sequence in sequences[1:]:
        longest = sym_max(longest, sequence.shape[0])

    def padded(sequence: Tensor) -> Tensor:
        steps, length = torch.arange(longest), sequence.shape[0]
        places = steps if padding_side == "right" else steps - (longest - length)
        filler = first.new_full((1, *first.shape[1:]), padding_value)
        rows = torch.where((places >= 0) & (places < length), places + 1, 0)
        return torch.cat([filler, sequence.to(first.dtype)]).index_select(0, rows)

    return torch.stack(list(map(padded, sequences)), 0 if batch_first else 1)
