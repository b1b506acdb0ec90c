"""Captures the models of `torch.ao.quantization`, as float operators with fake quantization."""
