"""Rules that rearrange elements."""

from ingot.decompose.registry import Category

RULES = Category(
    "shape",
    curated="""
        _chunk_cat _unsafe_view alias_copy block_diag channel_shuffle col2im diag_embed
        diagonal_copy expand_copy im2col narrow_copy permute_copy pixel_shuffle pixel_unshuffle roll
        rot90 split split_with_sizes_copy squeeze_copy stack t t_copy transpose_copy unbind
        unbind_copy unfold_copy unsafe_split unsafe_split_with_sizes unsqueeze_copy view_copy
    """,
)
