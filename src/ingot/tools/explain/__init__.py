"""`ingot.explain`: what the compiler makes of a model."""
