"""Rules for padding."""

from ingot.lower.policy.registry import Category

RULES = Category(
    "padding",
    curated="""
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d
    """,
)
