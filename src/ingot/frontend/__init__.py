"""From PyTorch to the Graph: capture, import and the lowerings of ATen operators."""
