"""A differential fuzzer for capture: random Python around a few tensor operators."""
