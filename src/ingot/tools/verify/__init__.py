"""`ingot.verify`: whether a compiled model agrees with eager PyTorch."""
