"""TorchScript modules and functions as sources."""
