"""Rules that rearrange elements."""

import torch
from torch import Tensor

from ingot.lower.lowering import DeclinedError
from ingot.lower.ops.rule_helpers import check
from ingot.lower.policy.registry import Category

aten = torch.ops.aten
RULES = Category(
    "shape",
    curated="""
        _chunk_cat _unsafe_view alias_copy block_diag channel_shuffle col2im diag_embed
        diagonal_copy expand_copy im2col narrow_copy permute_copy pixel_shuffle pixel_unshuffle roll
        rot90 split split_with_sizes_copy squeeze_copy stack t t_copy transpose_copy unbind
        unbind_copy unfold_copy unsafe_split unsafe_split_with_sizes unsqueeze_copy view_copy
    """,
)


@RULES.rule(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    """Each position holds the number of runs that have ended by then."""
    if output_size is None:
        raise DeclinedError("the size of its result depends on the data; pass output_size")
    fits = (repeats >= 0).all() & (repeats.sum() == output_size)
    check(fits, "the repeats must not be negative, and must add up to output_size")
    ends = repeats.cumsum(0).clamp(0, output_size)
    ended = repeats.new_zeros(output_size + 1).scatter_add(0, ends, torch.ones_like(repeats))
    return ended[:output_size].cumsum(0, dtype=repeats.dtype)


@RULES.rule(aten.nonzero_static.default)
def nonzero_static(source: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not source.ndim or not source.numel():
        return source.new_full((size, source.ndim), fill_value, dtype=torch.int64)
    found = source.reshape(-1).bool()
    # Zeros, and whatever comes too late, land in one spare place at the end.
    places = torch.where(found, found.cumsum(0) - 1, size).clamp(max=size)
    positions = torch.arange(found.shape[0], device=source.device)
    flat = positions.new_full((size + 1,), -1).scatter(0, places, positions)[:size]
    rest, columns = flat, list[Tensor]()
    for extent in reversed(source.shape):
        columns.insert(0, rest % extent)
        rest = rest // extent
    return torch.stack(columns, -1).masked_fill((flat < 0).unsqueeze(-1), fill_value)
