"""Operators that rearrange elements: views, concatenation and padding."""
