"""Operators that make tensors: factories, copies and random numbers."""
