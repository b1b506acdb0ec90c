"""Rules for special functions."""

from ingot.lower.policy.registry import Category

RULES = Category("special", curated="mvlgamma special_log_ndtr")
