"""Rules for special functions."""

from ingot.decompose.registry import Category

RULES = Category("special", curated="mvlgamma special_log_ndtr")
