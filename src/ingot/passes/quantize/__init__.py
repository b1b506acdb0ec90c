"""Passes that move layers to a lower precision."""
