"""Passes that lower the precision of weights."""
