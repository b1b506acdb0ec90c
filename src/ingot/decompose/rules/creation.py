"""Rules for tensors made from numbers."""

from ingot.decompose.registry import Category

RULES = Category(
    "creation",
    curated="""
        arange empty_like empty_strided eye fill full hann_window linspace logspace new_empty
        new_empty_strided new_full new_ones new_zeros ones ones_like tril_indices triu_indices zero
        zeros zeros_like
    """,
)
