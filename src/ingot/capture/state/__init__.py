"""Finds the state that a model keeps between calls, and gives it storage."""
