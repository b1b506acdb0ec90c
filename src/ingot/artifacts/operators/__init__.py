"""Choosing the operators of a runtime."""
