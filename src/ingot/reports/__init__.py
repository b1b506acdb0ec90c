"""Reports, as data and as text. They hold only names and numbers, and need no PyTorch."""
