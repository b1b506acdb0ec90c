"""Rules for the norms."""

from ingot.lower.policy.registry import Category

RULES = Category(
    "normalization",
    curated="""
        _batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm
        _native_batch_norm_legit _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training _weight_norm_interface native_group_norm
        native_layer_norm renorm
    """,
)
