"""The operators of torchvision. They are known by name, so that package is never imported."""
