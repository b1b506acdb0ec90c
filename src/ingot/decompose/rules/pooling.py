"""Rules for pooling."""

from ingot.decompose.registry import Category

RULES = Category(
    "pooling",
    curated="""
        _adaptive_avg_pool2d max_unpool2d max_unpool3d
    """,
)
