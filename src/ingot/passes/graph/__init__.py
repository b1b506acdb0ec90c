"""Passes that rewrite a Graph: they simplify it, fold constants and choose layouts."""
