"""Rules for elementwise functions."""

from ingot.decompose.registry import Category

RULES = Category(
    "pointwise",
    curated="""
        addcdiv addcmul clamp clamp_max clamp_min deg2rad fmax fmin frac heaviside isinf isnan
        isneginf isposinf lerp logaddexp logaddexp2 logical_and logical_not logical_or logical_xor
        nan_to_num rad2deg reciprocal rsub sgn sinc special_entr special_xlog1py xlogy
    """,
)
