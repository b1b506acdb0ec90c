"""Operators along an axis: reductions, scans, sorts and histograms."""
