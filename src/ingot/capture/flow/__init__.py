"""Stages Python's branches and loops on traced values, so that they become part of the graph."""
