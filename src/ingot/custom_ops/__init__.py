"""Custom operators and classes: their schemas, their C, and their place in PyTorch."""
