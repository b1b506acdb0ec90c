"""Transformations from a Program to a Plan. `ingot.pipeline` lists them in order."""
