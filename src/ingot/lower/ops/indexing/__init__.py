"""Operators that read or write at positions that are data."""
