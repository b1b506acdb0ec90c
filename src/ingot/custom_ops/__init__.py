"""Custom operators and classes: their schemas, their C, and their registration with PyTorch."""
