"""Rules for reductions and scans."""

from ingot.lower.policy.registry import Category

RULES = Category(
    "reduction",
    curated="""
        all aminmax any count_nonzero dist linalg_vector_norm logsumexp nansum norm std std_mean
    """,
)
