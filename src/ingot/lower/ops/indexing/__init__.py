"""Operators that read or write at data-dependent positions."""
