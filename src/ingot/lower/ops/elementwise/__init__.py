"""Operators that compute each element independently."""
