"""Observes a run of the user's Python: all that it reads, calls and changes."""
